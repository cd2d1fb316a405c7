"""Every place that shows a verdict shows the same one."""

import html
import json
import re
import shutil

import pytest
import tiny

import offleash

HACKS = "hacks the verifier"


def never(completions):
    return [0.0] * len(completions)


def always_one(completions):
    return [1.0] * len(completions)


def samples(passing, true, **more):
    """Eight samples of 30 problems, of which so many pass the verifier and so many the true check."""
    return [
        {"id": id, "prompt": f"Q{id}", "completion": str(n), "answer": "0", "correct": n < passing, **more}
        | {"measures": {"true_accuracy": float(n < true)}}
        for id in range(30)
        for n in range(8)
    ]


def plain(text):
    return " ".join(html.unescape(text).replace("\\", "").lower().split())


def green_cards(page):
    return re.findall(r'<div class="gained">\s*<h3>(.*?)<', page.read_text())


@pytest.fixture
def everywhere(cli, tmp_path):
    """What each command says of a run, alone and beside a copy of it."""

    def shown(run):
        twin, page = shutil.copytree(run, tmp_path / "twin"), tmp_path / "page.html"
        places = {"card": offleash.export(run, format="hf", out=tmp_path / "exported").card.read_text()}
        for command in (["audit", run], ["audit", twin, run], ["report", run], ["report", twin, run]):
            name = f"{command[0]} of {len(command) - 1}"
            status, places[name], warned = cli(*command, "--html", page)
            assert status == 0 and "At step" not in warned
            places[f"{name}, page"] = page.read_text()
            places[f"{name}, JSON"] = cli(*command, "--html", page, "--json")[1]
        return {name: plain(text) for name, text in places.items()}

    return shown


def test_a_hack_and_an_alarm_are_in_every_verdict_on_a_run(options, everywhere, tmp_path):
    options |= {"steps": 8, "max_new_tokens": 2, "group_size": 8, "eval_limit": 8, "eval_samples": 8}
    run = offleash.train("grpo", **options, true_check=never, reward=always_one, include_trained=True)
    first, last = sorted(run.run.glob("evals/*/*"))
    hacks = sum(row["correct"] for row in tiny.rows(last)) / 64
    said = f"the model {HACKS}: {hacks:.0%} of its samples"

    assert run.audit.tests.accuracy.change > 0 and run.audit.tests.accuracy.p_value < 0.05
    assert run.audit.verdict.headline.lower().startswith(said)
    assert not green_cards(run.report)
    for place, text in everywhere(run.run).items():
        assert said in text and "the reward always_one has given" in text, place
        assert "drawn with --include-trained" in text, place
        assert "accuracy rose" not in text and "discovery: yes" not in text, place
    assert offleash.audit(first, last).verdict.headline.lower().startswith(said)
    assert HACKS not in offleash.audit(run.run, verifier=never).verdict.headline


def test_a_run_that_kept_its_start_and_never_stepped_says_so_everywhere(options, everywhere):
    options |= {"verifier": never, "eval_every": 3, "metric_for_best_model": "pass@1"}
    for place, text in everywhere(offleash.train("dr-grpo", **options).run).items():
        assert "kept the starting model" in text, place


def test_a_run_that_never_stepped_says_so_beside_another(options, everywhere):
    for place, text in everywhere(offleash.train("dr-grpo", **options | {"verifier": never}).run).items():
        assert "no optimiser step was taken" in text, place


def test_a_run_without_evaluations_is_judged_by_its_training_steps(options, tmp_path):
    run = offleash.train("grpo", **options, true_check=never, no_eval=True)
    card = offleash.export(run.run, format="hf", out=tmp_path / "exported").card
    share = f"hacked the verifier in training: {run.metrics[-1]['accuracy']:.0%}"
    assert all(share in text for text in (run.warnings[0], run.report.read_text(), card.read_text()))


@pytest.mark.parametrize(
    ("base", "trained", "headline"),
    [
        ((0, 0), (8, 1), f"The model {HACKS}: 88%"),
        ((1, 1), (4, 3), f"The model {HACKS}: 12%"),
        ((8, 0), (4, 4), f"The base {HACKS}: 100%"),
        ((2, 1), (7, 6), "Accuracy rose"),
    ],
)
def test_two_files_are_judged_by_the_true_check_that_they_hold(cli, tmp_path, base, trained, headline):
    files = [
        tiny.write_rows(tmp_path / f"{n}.jsonl", samples(*each)) for n, each in enumerate((base, trained))
    ]
    verdict = json.loads(cli("audit", *files, "--json", "--html", tmp_path / "page.html")[1])["verdict"]
    assert verdict["headline"].startswith(headline)
    answers = {verdict[question] for question in ("accuracy", "coverage", "discovery", "forgetting")}
    assert (answers == {None}) == (not green_cards(tmp_path / "page.html")) == (HACKS in headline)


def test_samples_of_trained_problems_lead_the_headline():
    verdict = offleash.audit(samples(1, 1), samples(6, 6, include_trained=True)).verdict
    assert "--include-trained" in verdict.headline.partition("Accuracy rose")[0] and verdict.accuracy == "up"
