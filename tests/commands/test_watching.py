from random import Random

import pytest
import tiny

import offleash
from offleash.audits.alarms import Alarms
from offleash.commands import watching
from offleash.records.run import RunFolder

HEALTHY = {
    "reward": 0.4,
    "accuracy": 0.4,
    "entropy": 1.0,
    "completions/clipped_ratio": 0.1,
    "frac_reward_zero_std": 0.4,
}


def alarms_of(folder, late, rates=()):
    """A made-up run of 40 noisy steps whose later half has other figures, and evaluations with those pass rates."""
    random, run = Random(str(folder)), RunFolder(folder)
    folder.mkdir(exist_ok=True)
    tiny.write_config(run.path)
    steps = [HEALTHY | (late if step > 20 else {}) for step in range(1, 41)]
    noisy = ({name: value * random.uniform(0.9, 1.1) for name, value in each.items()} for each in steps)
    tiny.write_rows(
        run.metrics_file, [{"step": n, "role": "student", **each} for n, each in enumerate(noisy, 1)]
    )
    for index, rate in enumerate(rates):
        file = run.eval_file("held-out", 40 * index // (len(rates) - 1))
        file.parent.mkdir(parents=True, exist_ok=True)
        tiny.write_rows(file, [{"id": str(n // 8), "correct": random.random() < rate} for n in range(512)])
    return Alarms(run).raised


@pytest.mark.parametrize(
    ("late", "rates", "expected"),
    [
        ({"entropy": 0.05}, (), ["entropy"]),
        ({"completions/clipped_ratio": 0.6}, (), ["truncation"]),
        ({"frac_reward_zero_std": 0.92}, (), ["flat groups"]),
        ({"reward": 0.7}, (0.3, 0.5, 0.3), ["overfitting"]),
        ({"reward": 0.1}, (0.5, 0.2), []),
        ({"reward": 0.6, "entropy": 0.5}, (0.3, 0.5), []),
        ({"reward": 0.95, "accuracy": 0.95, "entropy": 0.02, "frac_reward_zero_std": 0.92}, (0.4, 0.9), []),
    ],
)
def test_each_fault_raises_its_own_alarm_and_success_raises_none(tmp_path, late, rates, expected):
    assert list(alarms_of(tmp_path, late, rates)) == expected


def test_frequent_evaluations_of_an_unchanged_accuracy_seldom_raise_an_alarm(tmp_path):
    assert sum(bool(alarms_of(tmp_path / str(n), {"reward": 0.7}, [0.4] * 11)) for n in range(40)) <= 3


def test_a_run_shows_its_rewards_samples_and_alarms_and_keeps_its_report_fresh(options, capsys, monkeypatch):
    def always_one(completions, **_):
        return [1.0] * len(completions)

    def read_report(metrics):
        pages.append((options["out"] / "report.html").read_text())

    monkeypatch.setattr(watching, "SECONDS_BETWEEN_REPORTS", 0)
    monkeypatch.setattr(watching, "_SHARE_OF_THE_TIME", 1e9)
    pages, options = [], options | {"steps": 10, "lr": 1e-4, "reward": always_one, "log_to": "tensorboard"}
    run = offleash.train("dapo", **options, callbacks=[read_report])
    shown, last = capsys.readouterr().err, run.metrics[-1]

    assert f"(has_digit {last['rewards/has_digit/mean']:.2f}, always_one 1.00, " in shown
    assert f"entropy {last['entropy']:.2f}" in shown
    assert shown.count("  prompt  ") == shown.count("  best  ") == shown.count("  worst ") == 2
    [alarm] = run.warnings
    assert alarm.startswith("At step 8: the reward always_one") and shown.count(alarm) == 1
    assert "3 of 10 steps so far" in pages[2] and 'http-equiv="refresh"' in pages[2]
    assert alarm in run.report.read_text() and 'http-equiv="refresh"' not in run.report.read_text()

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    tables = EventAccumulator(str(run.run / "tensorboard")).Reload().Tensors("completions/text_summary")
    assert [each.step for each in tables] == [1, 10] and b"+1</td>" in tables[0].tensor_proto.string_val[0]


@pytest.mark.parametrize("recipe", ["expdis", "swift", "jolt", "opd", "varl"])
def test_a_method_says_whether_it_acted(options, recipe):
    data = [{"prompt": f"{n}+1", "answer": str(n + 1), "completion": f"is {n + 1}"} for n in range(20)]
    run = offleash.train(
        recipe, **options | {"steps": 6, "data": data}, **tiny.needs_of(recipe, options["model"])
    )

    def total(name):
        return sum(row.get(name, 0) for row in run.metrics)

    expected = {
        "expdis": f"The filter kept {total('pool/kept')} of {total('pool/size')} rollouts",
        "swift": f"The filter kept {total('pool/kept')} of {total('pool/size')} rollouts",
        "jolt": f"right {total('teacher/accuracy') / 6:.0%} of the time, and the student {total('accuracy') / 6:.0%}",
        "opd": "In the end the teacher did not help",
        "varl": f"learned in {sum(bool(row.get('discriminator/updates')) for row in run.metrics)} of 6 steps",
    }
    assert expected[recipe] in " ".join(run.summaries)
