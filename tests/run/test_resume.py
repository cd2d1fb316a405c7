"""However a run is stopped, the same command ends with the weights and the logs of an unbroken one."""

import json
import math
import os
import resource
import signal

import pytest
import tiny
from resuming import assert_resumes, checkpoint_steps, contents, kill_during, on_call
from safetensors.torch import load, save_file

import offleash
from offleash import OffleashError
from offleash.engine.learner import Learner
from offleash.errors import Terminated
from offleash.training import checkpoints, evaluation


@pytest.fixture
def options(options):
    return options | {"steps": 8, "minibatches": 2, "schedule": "cosine", "eval_every": 2, "kl": 0.1}


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, Terminated)]
)
def test_a_signal_between_two_updates_waits_for_the_step_and_saves_it(options, number, raised, lora_rank):
    options["lora_rank"] = lora_rank
    with on_call(Learner, "step", 6, lambda: signal.raise_signal(number)), pytest.raises(raised):
        offleash.train("dapo", **options)
    assert checkpoint_steps(options) == [3]
    assert_resumes(options)


def test_a_second_signal_stops_at_once_and_saves_no_half_step(options):
    def twice():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    with on_call(Learner, "step", 8, twice), pytest.raises(KeyboardInterrupt):
        offleash.train("dapo", **options, save_every=2)
    assert checkpoint_steps(options) == [2]
    assert_resumes(options)


def test_a_signal_during_an_evaluation(options, monkeypatch):
    monkeypatch.setattr(evaluation, "_SECONDS_BETWEEN_WRITES", math.inf)  # One write for each evaluation.
    with (
        on_call(evaluation, "append_rows", 2, lambda: signal.raise_signal(signal.SIGINT)),
        pytest.raises(KeyboardInterrupt),
    ):
        offleash.train("dapo", **options)
    assert checkpoint_steps(options) == [2]
    assert_resumes(options)


def test_a_reward_that_raises_midway_loses_no_step(options):
    def has_digit(completions, trainer_state):
        assert trainer_state.global_step < 5
        return tiny.has_digit(completions)

    with pytest.raises(OffleashError, match="has_digit raised AssertionError"):
        offleash.train("dapo", **options | {"verifier": has_digit})
    assert checkpoint_steps(options) == [5]
    assert_resumes(options)


@pytest.mark.slow
def test_kill_9_in_the_middle_of_a_checkpoint(options):
    options |= {"save_every": 3}
    kill_during("dapo", options, "offleash.training.checkpoints:save_learner", 2)
    assert len(tiny.rows(options["out"] / "metrics.jsonl")) == 6
    assert_resumes(options)
    assert checkpoint_steps(options) == [6, 8]


@pytest.mark.parametrize("fills_in", ["the log", "a checkpoint"])
def test_a_full_disk(options, fills_in):
    """The kernel's limit on a file's size makes real writes fail halfway, as on a full disk."""
    options["save_every"] = 2
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill():
        size = (options["out"] / "rollouts.jsonl").stat().st_size
        resource.setrlimit(resource.RLIMIT_FSIZE, (size + 100 if fills_in == "the log" else 50_000, usual[1]))

    place = (Learner, "step", 7) if fills_in == "the log" else (checkpoints, "save_learner", 2)
    try:
        with on_call(*place, fill), pytest.raises(OffleashError, match=r"Could not write.*too large"):
            offleash.train("dapo", **options, quiet=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert checkpoint_steps(options) == [2]
    assert_resumes(options)


def test_more_steps_extend_a_run_and_a_finished_one_stays_as_it_is(options):
    options["schedule"] = "constant"
    short = contents(offleash.train("grpo", **options | {"steps": 4}).run)
    assert contents(offleash.train("grpo", **options | {"steps": 4}).run) == short
    assert_resumes(options, "grpo")


def test_what_changed_is_named_and_nothing_is_touched(options, tmp_path):
    run = offleash.train("grpo", **options).run
    before = contents(run), (run / "config.json").read_bytes()
    other_data = tiny.write_rows(tmp_path / "other.jsonl", tiny.rows(options["data"])[1:])
    for changes, message in [
        ({"lr": 0.5}, "--lr was 0.01 and is now 0.5"),
        ({"data": other_data}, "the training set, the problems have changed"),
        ({"model": tiny.save(tmp_path / "other", seed=1)}, "began from other weights"),
        ({"steps": 2}, "has taken 8 steps"),
        ({"out": tmp_path}, "is not a run"),
    ]:
        with pytest.raises(OffleashError, match=message):
            offleash.train("grpo", **options | changes)
    assert (contents(run), (run / "config.json").read_bytes()) == before


def test_a_newer_format_is_refused(options):
    config = offleash.train("grpo", **options | {"steps": 1}).run / "config.json"
    assert json.loads(config.read_text())["format_version"] == 2
    config.write_text('{"format_version": 3}')
    with pytest.raises(OffleashError, match="format version 3"):
        offleash.train("grpo", **options)


def test_a_checkpoint_without_checksums_that_was_cut_short_gives_way_to_the_one_before(options):
    options |= {"schedule": "constant", "save_every": 4}
    newest = offleash.train("dapo", **options).run / "checkpoints/step-000008"
    (newest / "checksums.json").unlink()
    os.truncate(newest / "weights.safetensors", 100)
    assert_resumes(options | {"steps": 10})


def test_a_checkpoint_without_checksums_that_lacks_a_weight_is_damaged(options):
    newest = offleash.train("dapo", **options).run / "checkpoints/step-000008"
    (newest / "checksums.json").unlink()
    weights = load((newest / "weights.safetensors").read_bytes())
    weights.popitem()
    save_file(weights, newest / "weights.safetensors")
    with pytest.raises(OffleashError, match="step-000008 is damaged"):
        offleash.train("dapo", **options | {"steps": 10})


def test_a_second_writer_is_refused(options):
    refused = []

    def intrude(metrics):
        with pytest.raises(OffleashError, match="Another process is writing"):
            offleash.train("grpo", **options)
        refused.append(metrics["step"])

    assert len(offleash.train("grpo", **options, callbacks=[intrude]).metrics) == len(refused) == 8
