"""Each row of the table of changes in docs/files.md. test_regrading.py and test_upgrading.py have those of upgrades."""

import json
import re
import shutil
from pathlib import Path

import pytest
import tiny
from resuming import contents

import offleash
from offleash import OffleashError

MANUAL = (Path(__file__).parents[2] / "docs/files.md").read_text()
GOES_ON = {
    "steps": 3,
    "epochs": 0.5,
    "early_stopping_patience": 5,
    "log_completions_every": 1,
    "save_every": 1,
    "keep_checkpoints": 1,
    "eval_every": 2,
    "log_to": ["tensorboard"],
    "activation_checkpointing": True,
    "function_timeout": 99,
    "env_workers": 2,
    "unsafe_no_sandbox": True,
    "server_timeout": 9,
    "server_retries": 1,
    "judge_timeout": 9,
    "judge_retries": 1,
    "sandbox_seconds": 9,
    "sandbox_gb": 2,
}
ROUNDS = {"device": "cpu:0", "precision": "bfloat16", "sharded": True, "batch_tokens": 16, "cache_gb": 0.5}


def flags_where(outcome):
    [row] = [line for line in MANUAL.splitlines() if line.endswith(f"| {outcome} |")]
    return {name.replace("-", "_") for name in re.findall(r"`--([\w-]+)`", row.split(" | ")[0])}


def stop(_):
    raise KeyboardInterrupt


@pytest.fixture
def options(options):
    return options | {"steps": 2, "eval_every": 1}


def begun(options, recipe="grpo"):
    with pytest.raises(KeyboardInterrupt):
        offleash.train(recipe, **options, callbacks=[stop])
    return options["out"]


def said(capsys):
    return " ".join(capsys.readouterr().err.split())


def test_these_tests_have_every_flag_of_the_table():
    assert flags_where("The run continues") <= {*GOES_ON, "cosine_every"}
    assert flags_where("The run continues, and notes that floating-point rounding will differ") == {*ROUNDS}


@pytest.mark.parametrize("name", GOES_ON)
def test_the_run_continues(options, capsys, name):
    unbroken = offleash.train("grpo", **options | {"steps": 3, "out": options["out"].with_name("unbroken")})
    begun(options)
    changes = {"steps": None if name == "epochs" else 3, name: GOES_ON[name]}
    resumed = offleash.train("grpo", **options | changes)
    assert [row["completion"] for row in tiny.rows(resumed.run / "rollouts.jsonl")] == [
        row["completion"] for row in tiny.rows(unbroken.run / "rollouts.jsonl")
    ]
    assert "Changed since" not in said(capsys)


def test_patience_that_is_added_later_stops_the_run_and_picks_its_model(options):
    options |= {"verifier": lambda completions, **_: [0.0] * len(completions), "steps": 9}
    begun(options)
    result = offleash.train("grpo", **options, early_stopping_patience=2)
    assert (result.steps, result.kept_step) == (2, 0)


def test_a_teachers_cosine_may_be_measured_at_other_steps(options):
    begun(options, "jolt")
    assert offleash.train("jolt", **options, cosine_every=1).steps == 2


def test_files_may_move_and_a_rewards_code_may_change(options, tmp_path):
    reward = tmp_path / "reward.py"
    reward.write_text("def paid(completions):\n    return [1.0] * len(completions)")
    begun(options | {"reward": f"{reward}:paid"})
    moved = tmp_path / "moved"
    shutil.copytree(options["model"], moved)
    (moved / "reward.py").write_text(reward.read_text().replace("1.0", "2.0"))
    elsewhere = {"model": moved, "data": options["data"].rename(moved / "data.jsonl")}
    result = offleash.train("grpo", **options | elsewhere, reward=f"{moved}/reward.py:paid")
    assert [row["rewards/paid/mean"] for row in result.metrics] == [1, 2]


@pytest.mark.parametrize("name", [*ROUNDS, "processes", "threads", "versions"])
def test_the_run_notes_that_rounding_will_differ(options, capsys, name):
    file = begun(options) / "config.json"
    if name not in ROUNDS:
        file.write_text(json.dumps(json.loads(file.read_text()) | {name: {} if name == "versions" else 99}))
    assert offleash.train("grpo", **options | ({name: ROUNDS[name]} if name in ROUNDS else {})).steps == 2
    assert re.search(f"began: (--)?{name.replace('_', '-')}. It will differ by rounding", said(capsys))


@pytest.mark.parametrize("changes", [{"vllm": True}, {"server": ["http://127.0.0.1:9"], "overlap": True}])
def test_the_run_notes_that_other_tokens_will_be_sampled(options, capsys, changes):
    file = begun(options) / "config.json"
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config | {"settings": config["settings"] | changes}))
    assert offleash.train("grpo", **options).steps == 2
    assert "It will differ in its random draws" in said(capsys)


@pytest.mark.parametrize(
    ("recipe", "first", "then", "message"),
    [
        ("grpo", {}, {"group_size": 5}, "--group-size was 4 and is now 5"),
        ("grpo", {}, {"metric_for_best_model": "pass@1"}, "--metric-for-best-model was None"),
        ("grpo", {}, {"data": tiny.HINTED["data"]}, "in the training set, the problems have changed"),
        ("grpo", {}, {"model": lambda folder: tiny.save(folder / "other", seed=1)}, "other weights"),
        ("swift", tiny.needs_of("swift", None), {"markers": ["b"]}, "--markers was"),
        (
            "varl",
            {"discriminator": "policy", "demonstrations": tiny.HINTED["data"]},
            {"demonstrations": tiny.HINTED["data"][1:]},
            "the --demonstrations have changed",
        ),
        (
            "opd",
            {"teacher": lambda folder: tiny.save(folder / "teacher", seed=1)},
            {"teacher": lambda folder: tiny.save(folder / "teacher", seed=2)},
            "another teacher",
        ),
        (
            "grpo",
            {"eval_data": {"data": [{"prompt": "Q", "answer": "1"}]}},
            {"eval_data": {"data": [{"prompt": "Q", "answer": "1"}], "instruction": "Go."}},
            "in the set-1 set, instruction was None and is now 'Go.'",
        ),
    ],
)
def test_the_run_is_refused_and_the_message_names_the_change(options, tmp_path, recipe, first, then, message):
    def made(changes):
        return {name: value(tmp_path) if callable(value) else value for name, value in changes.items()}

    options |= made(first) | {"steps": 8}
    before = contents(begun(options, recipe))
    with pytest.raises(OffleashError, match=message):
        offleash.train(recipe, **options | made(then))
    assert contents(options["out"]) == before
