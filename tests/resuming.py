"""Stopping a run at a chosen call, and comparing it with an unbroken one."""

import multiprocessing
import os
import signal
from contextlib import contextmanager
from importlib import import_module

import pytest
import tiny

import offleash

# Its children start with torch imported, and without this process's threads.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["offleash.commands.train", "transformers.models.llama.modeling_llama", "tiny"])
TIMINGS = ("step_time", "sampling_time", "tokens_per_second")


def contents(run):
    metrics = [
        {name: value for name, value in row.items() if name not in TIMINGS}
        for row in tiny.rows(run / "metrics.jsonl")
    ]
    # A test may stop a run with a faulty verifier, which then has a fingerprint of its own in the log.
    rollouts = [row | {"graded_by": None} for row in tiny.rows(run / "rollouts.jsonl")]
    files = [*run.glob("model/*.safetensors"), *run.glob("evals/*/*")]
    return metrics, rollouts, {file.relative_to(run): file.read_bytes() for file in files}


def stop_at(step):
    def callback(metrics):
        if metrics["step"] == step:
            raise offleash.StopTraining

    return callback


def assert_resumes(options, recipe="dapo"):
    unbroken = offleash.train(recipe, **options | {"out": options["out"].with_name("unbroken")})
    assert contents(offleash.train(recipe, **options).run) == contents(unbroken.run)


@contextmanager
def on_call(owner, name, number, action):
    original, calls = getattr(owner, name), []

    def counted(*arguments, **keywords):
        calls.append(1)
        if len(calls) == number:
            action()
        return original(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, counted)
        yield


def checkpoint_steps(options):
    return [int(folder.name[5:]) for folder in sorted((options["out"] / "checkpoints").glob("*"))]


def train_and_wait(recipe, options):
    """For a process that is to be killed, however late."""
    offleash.train(recipe, **options)
    signal.pause()


def kill_during(recipe, options, place, number):
    """Train in another process, which is killed just after that call of `module:function`."""
    child = FORKS.Process(target=_train_and_die, args=(recipe, options, place, number, dict(os.environ)))
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL


def _train_and_die(recipe, options, place, number, variables):
    os.environ.update(variables)
    module, name = place.split(":")
    original, calls = getattr(import_module(module), name), []

    def then_die(*arguments):
        calls.append(original(*arguments))
        if len(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return calls[-1]

    setattr(import_module(module), name, then_die)
    offleash.train(recipe, **options)
