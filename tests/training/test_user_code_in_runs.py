"""A run keeps its finished steps when users' code hangs or its terminal closes, and a verifier may only measure."""

import json
import os
import pty
import signal
import subprocess
import sys
import time

import pytest
import tiny
from resuming import assert_resumes, checkpoint_steps, on_call

import offleash
from offleash import OffleashError
from offleash.engine.learner import Learner
from offleash.errors import Terminated
from offleash.kit import LogLikelihood, Stage, Term

REWARD = """
import os, pathlib, time

def has_digit(completions, trainer_state):
    if trainer_state.global_step == 2 and "HOW" in os.environ:
        pathlib.Path(os.environ["BEGUN"]).touch()
        eval(os.environ["HOW"])
    return [float(any(each.isdigit() for each in text)) for text in completions]
"""


@pytest.fixture
def started(options, tmp_path):
    """Start the run in a process of its own, and return that once its third step evaluates the expression."""
    (tmp_path / "r.py").write_text(REWARD)
    options["verifier"] = f"{tmp_path}/r.py:has_digit"
    flags = [str(each) for name, value in options.items() for each in (f"--{name.replace('_', '-')}", value)]

    def start(how, *more, **streams):
        variables = os.environ | {"HOW": how, "BEGUN": str(tmp_path / "begun")}
        command = [sys.executable, "-m", "offleash", "train", "dapo", *flags, *more]
        process = subprocess.Popen(command, env=variables, text=True, **streams)
        while not (tmp_path / "begun").exists():
            assert process.poll() is None
            time.sleep(0.1)
        return process

    return start


@pytest.mark.slow
def test_a_c_call_that_holds_the_gil_is_named_and_the_run_resumes(options, started):
    flags = ("--function-timeout", "3", "--save-every", "1")
    process = started("sum(range(10**14))", *flags, stderr=subprocess.PIPE)
    assert 'r.py", line 7 in has_digit' in process.communicate()[1]
    assert (process.returncode, checkpoint_steps(options)) == (1, [1, 2])
    assert_resumes(options)


@pytest.mark.slow
def test_closing_the_terminal_saves(options, started):
    terminal, screen = pty.openpty()
    process = started("time.sleep(600)", stdout=screen, stderr=screen)
    os.close(screen)
    os.close(terminal)
    process.send_signal(signal.SIGHUP)
    assert (process.wait(), checkpoint_steps(options)) == (129, [2])


def test_a_repeated_sighup_waits_for_the_step_and_nohup_ignores_it(options):
    def twice():
        signal.raise_signal(signal.SIGHUP)
        signal.raise_signal(signal.SIGHUP)

    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with on_call(Learner, "step", 1, twice), pytest.raises(Terminated):
            offleash.train("dapo", **options)
        assert checkpoint_steps(options) == [1]
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        with on_call(Learner, "step", 1, twice):
            assert offleash.train("dapo", **options).steps == 3
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_a_reward_that_hangs_loses_no_step_and_the_limit_may_change(options):
    hangs = [True]

    def has_digit(completions, trainer_state):
        time.sleep(600 * (hangs[0] and trainer_state.global_step == 2))
        return tiny.has_digit(completions)

    options["verifier"] = has_digit
    with pytest.raises(OffleashError, match="has_digit did not return within 1 seconds"):
        offleash.train("dapo", **options, function_timeout=1)
    assert checkpoint_steps(options) == [2]
    hangs[0] = False
    assert_resumes(options)


def test_eval_and_grade_have_the_limit_too(options, cli, tmp_path):
    (tmp_path / "r.py").write_text("import time\ndef f(completions):\n    time.sleep(600)\n")
    samples = tiny.write_rows(tmp_path / "samples.jsonl", [{"answer": "1", "completion": "1"}])
    flags = ["--verifier", f"{tmp_path}/r.py:f", "--function-timeout", 0.3, "--out", tmp_path / "out.jsonl"]
    evaluate = ["eval", "--model", options["model"], "--data", options["data"], "--max-new-tokens", 6]
    for command in (["grade", samples], evaluate):
        status, _, err = cli(*command, *flags)
        assert status == 2 and "The function f did not return" in err


def size(completions):
    return [len(text) for text in completions]


@pytest.mark.parametrize("weight", [0, 0.5])
def test_the_verifiers_weight_changes_the_reward_and_not_what_is_correct(options, capsys, weight):
    result = offleash.train("dapo", **options | {"steps": 1}, reward=size, verifier_weight=weight)
    rows = tiny.rows(result.run / "rollouts.jsonl")
    assert {row["correct"] for row in rows} == {True, False}
    for row in rows:
        others = len(row["completion"]) + row["scores"]["overlong"]
        assert row["reward"] == pytest.approx(weight * row["correct"] + others)
    formula = (
        "0.5 × has_digit + size + overlong," if weight else "size + overlong, and has_digit only measures"
    )
    assert f"Reward: {formula}" in capsys.readouterr().err


def test_a_flat_reward_is_blamed_where_the_verifier_only_measures(options, capsys):
    flat = {"reward": lambda completions: [1] * len(completions), "verifier_weight": 0, "steps": 1}
    assert offleash.train("dr-grpo", **options | flat).metrics[0]["optimiser_steps"] == 0
    assert "raise --verifier-weight" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("recipe", "reward", "message"),
    [
        ("dapo", [], "nothing to learn from"),
        ("grpo", ["length=0"], "nothing to learn from"),
        ("grpo", ["length", "overthinking"], "overthinking scales"),
        ("sdpo", [], "uses no reward"),
    ],
)
def test_a_weight_of_0_that_leaves_nothing_is_refused(options, recipe, reward, message):
    with pytest.raises(OffleashError, match=message):
        offleash.train(recipe, **options, reward=reward, verifier_weight=0)


def test_a_run_whose_kl_was_added_to_each_token_is_not_resumed(options):
    def mine(settings):
        return Stage("mine", lambda groups: [Term(r, LogLikelihood(), 1, 1) for g in groups for r in g])

    offleash.train(mine, **options | {"steps": 1}, kl=0.5)
    log = offleash.train(mine, **options | {"steps": 2}, kl=0.5).run / "rollouts.jsonl"
    rows = tiny.rows(log)
    for row in rows:
        row["terms"][-1]["weight"] = 0.5
    log.write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = log.with_name("config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"changes": []}))
    with pytest.raises(OffleashError, match="--kl was added to each token"):
        offleash.train(mine, **options, kl=0.5)


@pytest.mark.slow
def test_a_users_thread_pool_that_hangs_does_not_keep_the_process(tmp_path):
    (tmp_path / "r.py").write_text(
        "import concurrent.futures, time\n"
        "def f(completions):\n"
        "    with concurrent.futures.ThreadPoolExecutor() as pool:\n"
        "        return list(pool.map(time.sleep, [600]))\n"
    )
    samples = tiny.write_rows(tmp_path / "samples.jsonl", [{"answer": "1", "completion": "1"}])
    flags = ["--verifier", f"{tmp_path}/r.py:f", "--function-timeout", "0.5", "--out", tmp_path / "out.jsonl"]
    done = subprocess.run([sys.executable, "-m", "offleash", "grade", samples, *flags], capture_output=True)
    assert done.returncode == 2 and b"The function f did not return" in done.stderr
