"""These tests compare two ranks under torchrun with a single process."""

import json
import os
import signal
import socket
import subprocess
import sys
from itertools import cycle

import families
import job
import numpy as np
import pytest
import tiny
import torch
from resuming import checkpoint_steps
from safetensors.torch import load_file
from standin import StandIn

import offleash

pytestmark = pytest.mark.slow

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
HERE = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
LAYOUTS = {"data-parallel": {}, "sharded": {"sharded": True}}
VARIANTS = {
    **{recipe: (recipe, {}) for recipe in tiny.TRAINING_RECIPES},
    "lora": ("grpo", {"lora_rank": 2, "minibatches": 2, "activation_checkpointing": True, "sketch": True}),
    "averaged": ("sft", {"average_weights": True, "eval_every": 2}),
    "episodes": (
        "jolt-plus",
        {"env": f"{tiny.__file__}:Echo", "max_new_tokens": 40, "cosine_every": 2, "steps": 2},
    ),
    "novelty": ("dapo", {"reward": "novelty:knn", "prompts_per_step": 1, "group_size": 3}),
    "hard problems": ("maxrl", tiny.HINTED | {"adaptive_sampling": True, "group_size": 2}),
}
# Recipes know nothing of where the weights lie, so they take the layouts in turn.
LAYOUTS_OF = {variant: list(LAYOUTS) for variant in VARIANTS} | {
    recipe: [layout] for recipe, layout in zip(tiny.TRAINING_RECIPES, cycle(LAYOUTS))
}
LAYOUTS_OF["sdpo"] = list(LAYOUTS)  # Its moving average is placed as the weights are.


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


@pytest.fixture(scope="module")
def usual(model_folder, tmp_path_factory):
    rows = [{"prompt": f"{n}+1", "answer": str(n + 1), "completion": f"={n + 1}"} for n in range(20)]
    return {
        "model": str(model_folder),
        "data": str(tiny.write_rows(tmp_path_factory.mktemp("data") / "problems.jsonl", rows)),
        "verifier": f"{tiny.__file__}:has_digit",
        "device": "cpu",
        "steps": 4,
        "prompts_per_step": 3,
        "group_size": 4,
        "max_new_tokens": 6,
        "lr": 1e-3,
        "eval_samples": 2,
    }


@pytest.fixture(scope="module")
def two(usual, lab_model, tmp_path_factory):
    """Return the folder in which a two-rank job has made every call, and each rank's results."""
    folder, calls = tmp_path_factory.mktemp("job"), {}

    def train(name, recipe, **options):
        calls[name] = "train", [recipe], {**usual, "out": str(folder / name), **options}

    with StandIn(usual["model"]) as server:
        for variant, (recipe, options) in VARIANTS.items():
            needs = tiny.needs_of(recipe, usual["model"])
            for layout in LAYOUTS_OF[variant]:
                train(f"{variant} {layout}", recipe, **options, **LAYOUTS[layout], **needs)
        for layout, flags in LAYOUTS.items():
            train(f"begun {layout}", "grpo", steps=2, **flags)
            offleash.train("grpo", **usual | {"steps": 2, "out": folder / f"ended {layout}"})
            train(f"ended {layout}", "grpo", **flags)
            train(f"served {layout}", "grpo", server=server.url, steps=2, **flags)
        for family in ("qwen3_5", "gemma4"):
            train(
                family,
                "grpo",
                model=str(families.save(folder / f"base {family}", family)),
                sharded=True,
                steps=2,
            )
        train("auto", "auto", lr=None, group_size=None, steps=8)
        train("mistake", "grpo", group_size=1)
        train("bfloat16", "grpo", precision="bfloat16", lora_rank=2, sharded=True, steps=2)
        lab = {"model": str(lab_model), "task": "lab:countdown", "limit": 5, "samples": 3, "device": "cpu"}
        calls["eval"] = "evaluate", [], {**lab, "out": str(folder / "samples.jsonl")}
        offleash.evaluate(**lab, out=folder / "samples-alone.jsonl")
        (folder / "calls.json").write_text(json.dumps(calls))
        command = [*TORCHRUN, *HERE, "--master-port", free_port(), job.__file__, folder]
        subprocess.run(command, check=True, timeout=400)
    return folder, [torch.load(folder / f"rank-{rank}.pt") for rank in range(2)]


def assert_alike(run, other):
    """Assert that the runs have the same rollouts, and the same weights but for rounding."""
    rollouts, others = (
        [(row["key"], row["completion"], len(row["terms"])) for row in tiny.rows(each / "rollouts.jsonl")]
        for each in (run, other)
    )
    assert rollouts == others
    for ours, theirs in zip(
        tiny.rows(run / "metrics.jsonl"), tiny.rows(other / "metrics.jsonl"), strict=True
    ):
        for name in (
            "loss",
            "grad_norm",
            "reward",
            "kl",
            "optimiser_steps",
            "teacher/cosine",
            "marker_probability",
        ):
            assert (ours.get(name) or 0) == pytest.approx(theirs.get(name) or 0, rel=2e-3, abs=2e-5), name
    if (run / "sketches.f32").exists():
        ours, theirs = (np.fromfile(each / "sketches.f32", "<f4") for each in (run, other))
        assert np.linalg.norm(ours - theirs) < 2e-3 * np.linalg.norm(ours)
    [ours], [theirs] = (map(load_file, each.glob("model/*.safetensors")) for each in (run, other))
    assert ours.keys() == theirs.keys()
    # AdamW magnifies the rounding of the few gradients that are nearly 0. A step moves a weight by 1e-3.
    assert torch.cat([(ours[name] - theirs[name]).abs().flatten() for name in ours]).mean() < 1e-6


@pytest.mark.parametrize("case", job.UPDATES)
def test_two_processes_take_the_update_of_one_on_the_same_rollouts(two, case):
    ours, theirs = two[1][0][0][case], job.alone(case)
    _, _, precision, sharded = job.UPDATES[case]
    rounding = 1e-4 if precision == torch.float32 else 3e-2
    assert (ours["gradient"] - theirs["gradient"]).norm() < rounding * theirs["gradient"].norm()
    assert (ours["for adam"] - theirs["for adam"]).norm() < 10 * rounding * theirs["for adam"].norm()
    for name in ("steps", "states", "one state"):
        torch.testing.assert_close(ours[name], theirs[name], rtol=10 * rounding, atol=rounding)
    assert [step["applied"] for step in ours["steps"]] == [True, True, False]
    assert torch.equal(*ours["weights"]) and not ours["reference"].any()
    assert (ours["weights"][0] - theirs["weights"][0]).abs().mean() < 1e-3 * rounding
    assert sum(ours["held"]) == theirs["held"][0] * (1 if sharded else 2)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_recipe_trains_on_two_as_on_one(two, usual, variant, tmp_path):
    recipe, options = VARIANTS[variant]
    alone = offleash.train(
        recipe, **usual | options, **tiny.needs_of(recipe, usual["model"]), out=tmp_path / "run"
    )
    assert any(row["optimiser_steps"] for row in alone.metrics)
    for layout in LAYOUTS_OF[variant]:
        assert two[1][0][1][f"{variant} {layout}"] == "TrainResult"
        assert_alike(two[0] / f"{variant} {layout}", alone.run)


def test_auto_probes_and_steers_on_two_as_on_one(two, usual, tmp_path):
    alone = offleash.train(**usual | {"lr": None, "group_size": None, "steps": 8}, out=tmp_path / "run")
    rates = [row["learning_rate"] for row in tiny.rows(two[0] / "auto" / "metrics.jsonl")]
    assert rates == pytest.approx([row["learning_rate"] for row in alone.metrics], rel=1e-2)
    assert len(set(rates)) > 2
    assert_alike(two[0] / "auto", alone.run)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_a_sharded_multimodal_model_trains_as_on_one_and_is_saved_whole(two, usual, family, tmp_path):
    alone = offleash.train(
        "grpo", **usual | {"model": two[0] / f"base {family}", "steps": 2}, out=tmp_path / "run"
    )
    assert_alike(two[0] / family, alone.run)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_checkpoint_resumes_on_another_number_of_processes(two, usual, layout, tmp_path, capsys):
    unbroken = offleash.train("grpo", **usual, out=tmp_path / "run").run
    assert_alike(offleash.train("grpo", **usual, out=two[0] / f"begun {layout}").run, unbroken)
    assert "processes. It will differ by rounding" in capsys.readouterr().err
    assert_alike(two[0] / f"ended {layout}", unbroken)


@pytest.mark.parametrize(
    ("name", "gap"), [("served data-parallel", 1e-4), ("served sharded", 1e-4), ("bfloat16", 0.05)]
)
def test_the_sampler_has_the_weights_that_two_processes_train(two, name, gap):
    metrics = tiny.rows(two[0] / name / "metrics.jsonl")
    assert [row["sampling/sampling_logp_difference/mean"] < gap for row in metrics] == [True, True]


def test_two_processes_evaluate_as_one(two):
    ours, theirs = (tiny.rows(two[0] / name) for name in ("samples.jsonl", "samples-alone.jsonl"))
    assert [row["completion"] for row in ours] == [row["completion"] for row in theirs]
    exact = [[row["success_probability"] for row in rows] for rows in (ours, theirs)]
    assert exact[0] == pytest.approx(exact[1], rel=1e-4)


def test_every_process_gets_the_result_or_the_error(two):
    first, second = (outcomes for _, outcomes in two[1])
    assert first == second and "--group-size of 2" in first["mistake"]


ACCIDENT = """
import os, signal
from pathlib import Path
import psutil

def has_digit(completions, trainer_state):
    if trainer_state.global_step == 3:
        {accident}
    return [float(any(character.isdigit() for character in text)) for text in completions]

def second():
    launcher = psutil.Process().parent()
    launchers = launcher.parent().children()
    [found] = [p for each in launchers for p in each.children() if p.environ().get("RANK") == "1"]
    return found
"""


def command_line(usual, tmp_path, accident):
    (tmp_path / "accident.py").write_text(ACCIDENT.format(accident=accident))
    options = usual | {"verifier": f"{tmp_path}/accident.py:has_digit", "steps": 5, "out": tmp_path / "run"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    return ["-m", "offleash", "train", "grpo", "--sharded", "--save-every=2", *flags]


def assert_goes_on_alone(usual, tmp_path, saved):
    assert checkpoint_steps({"out": tmp_path / "run"}) == saved
    (tmp_path / "accident.py").write_text(ACCIDENT.format(accident="pass"))
    options = usual | {"verifier": f"{tmp_path}/accident.py:has_digit", "steps": 5}
    resumed, unbroken = (
        offleash.train("grpo", **options, out=tmp_path / name).run for name in ("run", "other")
    )
    assert_alike(resumed, unbroken)


def test_a_dead_process_on_another_machine_ends_the_job_with_a_message(usual, tmp_path):
    """Use two launchers, as on two machines, so that torchrun cannot be what stops the survivor."""
    where = ["--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", free_port()]
    train = command_line(usual, tmp_path, "second().kill()")
    machines = [
        subprocess.Popen(
            [*TORCHRUN, *where, "--node-rank", str(rank), *train], stderr=subprocess.PIPE, text=True
        )
        for rank in range(2)
    ]
    try:
        errors = [machine.communicate(timeout=200)[1] for machine in machines]
    finally:
        for machine in machines:
            machine.terminate()
    assert all(machine.returncode for machine in machines)
    assert "offleash: Process 0 lost contact with another process" in errors[0]
    assert_goes_on_alone(usual, tmp_path, saved=[2])


def test_stopping_torchrun_saves_the_last_step(usual, tmp_path):
    accident = "os.kill(os.getppid(), signal.SIGTERM); signal.pause()"
    command = [*TORCHRUN, *HERE, "--master-port", free_port(), *command_line(usual, tmp_path, accident)]
    errors = subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=200).stderr
    assert errors.count("Stopped. The same command") == 1 and errors.count("step 3/5") == 1
    assert_goes_on_alone(usual, tmp_path, saved=[2, 3])


STUCK = """
import time
from offleash.engine.distributed import heartbeat
from offleash.engine.distributed.worker_group import in_worker_group
from offleash.errors import OffleashError

def fail_or_hang(workers):
    if workers.rank:
        raise OffleashError("out of memory")
    time.sleep(300)

heartbeat.SECONDS_OF_GRACE = 1
try:
    in_worker_group(lambda workers: workers.all(workers, fail_or_hang))
except OffleashError:
    time.sleep(300)
"""


def test_a_process_that_no_error_can_reach_is_ended_too():
    place = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    first, second = (
        subprocess.Popen(
            [sys.executable, "-c", STUCK],
            env={**os.environ, **place, "RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    )
    try:
        assert "Process 0 lost contact" in first.communicate(timeout=100)[1] and first.returncode == 2
    finally:
        for process in (first, second):
            process.send_signal(signal.SIGKILL)
            process.communicate()


@pytest.mark.parametrize(
    ("device", "message"), [("cuda:0", "cannot share cuda:0"), ("cuda", "99 processes and")]
)
def test_each_process_needs_a_gpu_of_its_own(device, message, monkeypatch):
    from offleash.engine.devices import choose_device

    for name, value in {
        "RANK": 0,
        "WORLD_SIZE": 99,
        "LOCAL_WORLD_SIZE": 99,
        "MASTER_ADDR": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(offleash.OffleashError, match=message):
        choose_device(device)
    with pytest.raises(offleash.OffleashError, match="without torchrun"):
        offleash.study({}, out="unused")
