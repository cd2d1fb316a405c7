"""`--vllm` starts a server, shares the device with it, and stops it whatever happens."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import families
import psutil
import pytest
import tiny
import torch
from resuming import checkpoint_steps, kill_during

import offleash
from offleash import OffleashError
from offleash.engine.learner import Learner
from offleash.loading import serving

pytestmark = pytest.mark.slow


@pytest.fixture
def options(options, tmp_path, monkeypatch):
    """Return options for `--vllm`, with the stand-in installed as `vllm`."""
    entry = tmp_path / "packages/vllm/entrypoints/launchers/api_server/entry.py"
    entry.parent.mkdir(parents=True)
    entry.write_text("import standin\nstandin.main()\n")
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join([str(tmp_path / "packages"), str(Path(tiny.__file__).parent)])
    )
    return options | {"vllm": True, "steps": 2, "prompts_per_step": 2, "max_new_tokens": 4}


def read_log(path):
    start, *calls = (json.loads(line) for line in path.read_text().splitlines() if line.startswith("{"))
    return start, [call["path"] for call in calls]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_all_end(pids):
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_it_is_started_sleeps_through_each_update_and_is_stopped(options, monkeypatch):
    monkeypatch.setenv("MASTER_PORT", "1")
    options |= {
        "lora_rank": 3,
        "temperature": 0.7,
        "vllm_option": {"max-num-seqs": 7, "enable_prefix_caching": False},
    }
    result = offleash.train("grpo", **options)
    assert all(row["sampling/sampling_logp_difference/max"] < 1e-4 for row in result.metrics)
    start, paths = read_log(result.run / "vllm.log")
    wanted = {"--max-lora-rank=8", "--generation-config=vllm", "--dtype=float32"}
    assert wanted | {"--max-num-seqs=7", "--no-enable-prefix-caching"} <= set(start["flags"])
    assert "MASTER_PORT" not in start["variables"]
    moves = [path for path in paths if path in ("/sleep?level=1", "/wake_up", "/v1/load_lora_adapter")]
    load = "/v1/load_lora_adapter"  # The first is of the trial weights.
    assert moves == [load, load, *["/sleep?level=1", "/wake_up", load] * 2]
    assert_all_end(start["pids"])


def socket_of(log):
    [flag] = (flag for flag in read_log(log)[0]["flags"] if flag.startswith(("--uds", "--host", "--port")))
    return Path(flag.removeprefix("--uds="))


def test_no_other_user_can_reach_it_or_the_weights_that_it_is_handed(options, tmp_path, monkeypatch):
    (long := tmp_path / ("scratch" * 16)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    log, seen = options["out"] / "vllm.log", []

    def look(metrics):
        [weight_sync] = options["out"].glob(".handover-*")
        ports = psutil.Process(read_log(log)[0]["pids"][0]).net_connections("inet")
        modes = [path.stat().st_mode & 0o777 for path in (socket_of(log).parent, weight_sync, log)]
        seen.append((socket_of(log).is_socket(), ports, modes))

    offleash.train("grpo", **options | {"steps": 1, "no_eval": True}, callbacks=[look])
    assert seen == [(True, [], [0o700, 0o700, 0o600])] and not socket_of(log).parent.exists()


def test_it_sleeps_through_a_step_that_comes_before_any_sampling(options):
    result = offleash.train("grpo", **options, sft_steps=1, no_eval=True)
    _, paths = read_log(result.run / "vllm.log")
    assert paths.index("/sleep?level=1") < paths.index("/wake_up") < paths.index("/v1/completions")


def test_it_sleeps_before_a_teachers_cosine_takes_its_gradients(options, monkeypatch):
    last, cosine = [], Learner.cosine

    def noting(*given):
        last.append(read_log(options["out"] / "vllm.log")[1][-1])
        return cosine(*given)

    monkeypatch.setattr(Learner, "cosine", noting)
    offleash.train("opsd", **options, cosine_every=1, no_eval=True)
    assert last and set(last) == {"/sleep?level=1"}


def test_any_number_of_stop_strings_work_and_its_own_programs_are_on_its_path(options):
    stops = list("abcdefghijklmnop")
    result = offleash.train("grpo", **options | {"max_new_tokens": 8}, stop=stops, no_eval=True)
    rows = tiny.rows(result.run / "rollouts.jsonl")
    assert not any(set(row["completion"][:-1]) & set(stops) for row in rows)
    assert any(row["outcome"] != "truncated" for row in rows)
    assert read_log(result.run / "vllm.log")[0]["path"].startswith(str(Path(sys.executable).parent))


def test_eval_starts_and_stops_one_too(options, tmp_path):
    asked = {name: options[name] for name in ("model", "data", "vllm", "max_new_tokens")}
    assert offleash.evaluate(**asked, limit=3, out=tmp_path / "samples.jsonl").samples == 3
    assert_all_end(read_log(tmp_path / "samples.vllm.log")[0]["pids"])


def test_it_does_not_outlive_a_run_that_is_killed(options):
    kill_during("grpo", options, "offleash.training.loop:append_rows", 2)
    assert_all_end(read_log(options["out"] / "vllm.log")[0]["pids"])
    assert not socket_of(options["out"] / "vllm.log").parent.exists()


def test_if_it_dies_the_run_stops_at_once_and_its_workers_go_too(options):
    def kill_it(metrics):
        pid = read_log(options["out"] / "vllm.log")[0]["pids"][0]
        psutil.Process(pid).kill()

    with pytest.raises(OffleashError, match="vLLM has stopped"):
        offleash.train("grpo", **options, callbacks=[kill_it])
    assert checkpoint_steps(options) == [1]
    assert_all_end(read_log(options["out"] / "vllm.log")[0]["pids"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"vllm_option": {"quantization": "none"}},
            r"vllm.log:\n  ValueError: Unknown quantization method: none",
        ),
        ({"vllm_option": {"quantization": "s3://me:sk-1@host/x"}}, r"method: s3://\*\*\*:\*\*\*@host"),
        ({"vllm_option": {"uds": "public.sock"}}, "sets vLLM's uds itself"),
        ({"server_timeout": 0.3}, "was not ready in 0.3 s"),
        ({"vllm_option": {"host": "0.0.0.0"}}, "sets vLLM's host itself"),
        ({"vllm_option": {"--api-key": "x"}}, "would be written down"),
        ({"vllm_python": "/no/python"}, "Cannot run /no/python"),
        ({"vllm_python": "false"}, "false has no vLLM"),
        ({"lora_rank": 513}, "up to rank 512"),
    ],
)
def test_why_it_cannot_start_is_said(options, changes, message):
    with pytest.raises(OffleashError, match=message):
        offleash.train("grpo", **options | changes)
    assert not any("vllm" in " ".join(child.cmdline()) for child in psutil.Process().children(recursive=True))


@pytest.mark.parametrize(
    ("processes", "index", "size", "expected"),
    [(1, 2, 1, ["6"]), (1, 0, 2, ["4,5"]), (4, 0, 1, ["4", "5", "6", "7"]), (4, 0, 2, ["4,5", "6,7"])],
)
def test_each_of_the_jobs_gpus_gets_a_server(processes, index, size, expected, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setattr(serving, "local_world_size", lambda: processes)
    groups = serving.gpu_groups(torch.device("cuda", index), size)
    assert [group["CUDA_VISIBLE_DEVICES"] for group in groups] == expected


def test_it_takes_what_the_trainer_leaves_of_a_gpu(monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * 2**30)
    )
    options = serving.device_options(None, torch.device("cuda"), 20)
    assert options["enable_sleep_mode"] and 0.6 < options["gpu_memory_utilization"] < 0.75
    with pytest.raises(OffleashError, match="leaves vLLM no room"):
        serving.device_options(None, torch.device("cuda"), 70)


def test_a_multimodal_model_is_served_with_its_tokenizer_and_a_tied_one_untied(
    options, tmp_path, monkeypatch
):
    started = []

    def record(_, flags, *__):
        started.append((flags, json.loads(Path(flags["model"], "config.json").read_text())))
        raise OffleashError("seen")

    monkeypatch.setattr("offleash.loading.serving.VllmProcess", record)
    monkeypatch.setattr("offleash.loading.serving.check_installed", lambda _: None)
    for model in (
        families.save(tmp_path / "a", "qwen3_5"),
        tiny.save(tmp_path / "b", tie_word_embeddings=True),
    ):
        with pytest.raises(OffleashError, match="seen"):
            offleash.train("grpo", **options | {"model": model, "out": model / "run"})
    (multimodal, _), (text, config) = started
    assert multimodal["language_model_only"] and not multimodal["skip_tokenizer_init"]
    assert text["skip_tokenizer_init"] and not config["tie_word_embeddings"]
