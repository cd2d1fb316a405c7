"""What a GPU would run, forced onto the CPU."""

import copy
import random
from types import SimpleNamespace

import families
import pytest
import tiny
import torch
from resuming import assert_resumes, contents, stop_at

import offleash
from offleash import OffleashError
from offleash.engine import devices, optimisers
from offleash.engine.distributed.placement import Replicas
from offleash.engine.learner import Learner
from offleash.engine.sampling import layouts, selfcheck
from offleash.engine.sampling.base import Request, SamplingParams
from offleash.engine.sampling.fast import FastSampler
from offleash.engine.selfcheck import make_policy
from offleash.engine.terms import LogLikelihood, Term
from offleash.training import loop


def rounding_its_scores(layer, query, key, value, mask):
    scores = ((query * layer.scale) @ key.mT).add_(mask)
    return scores.softmax(-1) @ value, scores.float().logsumexp(-1)


def in_precision(model, precision):
    policy, _ = make_policy(copy.deepcopy(model), precision)
    return Learner(Replicas(policy, precision=precision))


def test_a_qwen2_with_large_biases_samples_as_well_by_a_gpus_attention_as_by_the_cpus(monkeypatch):
    exact = families.qwen2_with_large_biases()
    policy = in_precision(exact, torch.bfloat16).policy
    requests = [Request(tiny.words(12, random.Random(seed)), seed) for seed in range(8)]

    def gap(attention):
        monkeypatch.setattr(layouts, "_attention", attention)
        completions = list(FastSampler(policy, (), 1e8).sample(requests, SamplingParams(20)))
        truth = torch.cat(
            [tiny.ordinary_logprobs(exact, each.request.prompt, each.ids) for each in completions]
        )
        return (torch.tensor([each.logprobs for each in completions]).flatten() - truth).abs().mean()

    on_the_cpu = gap(layouts._attention)
    assert gap(layouts._by_products) < 1.5 * on_the_cpu < gap(rounding_its_scores) / 2


@pytest.mark.parametrize(
    ("attention", "passes"), [(layouts._by_products, True), (rounding_its_scores, False)]
)
def test_the_samplers_check_does_not_share_its_formula(attention, passes, monkeypatch):
    policy = in_precision(families.qwen2_with_large_biases(), torch.bfloat16).policy
    monkeypatch.setattr(layouts, "_attention", attention)
    assert (selfcheck.fast_sampler_obstacle(policy) is None) == passes


def test_a_run_uses_neither_cudnns_attention_nor_tf32_and_puts_the_users_settings_back(options):
    def state(*_):
        return torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cuda.matmul.fp32_precision == "tf32"

    seen = []
    torch.set_float32_matmul_precision("high")
    try:
        offleash.train("grpo", **options, no_eval=True, callbacks=[lambda _: seen.append(state())])
        assert set(seen) == {(False, False)} and state() == (True, True)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("said", "message"),
    [
        ("CUDA error: out of memory\nMore.", "GPU cuda is full.*nvidia-smi"),
        ("CUDA error: no kernel image is available for execution on the device", "no kernels for the GPU"),
        ("The NVIDIA driver on your system is too old.", "driver on your system is too old"),
    ],
)
def test_a_gpu_that_cannot_be_used_says_why(said, message, monkeypatch):
    def failing(*_, **__):
        raise RuntimeError(said)

    monkeypatch.setattr(torch, "zeros", failing)
    with pytest.raises(OffleashError, match=message):
        devices.choose_device("cuda")


def test_a_run_and_a_dry_run_name_their_device_and_a_gpu_that_goes_unused(options, cli, capsys, monkeypatch):
    monkeypatch.setattr(devices, "_NVIDIA_DEVICE", options["data"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    named = "cpu (torch cannot use this machine's NVIDIA GPU), in float32"
    offleash.train("grpo", **options, no_eval=True)
    assert f"Training on {named}" in capsys.readouterr().err
    assert (
        named in cli("train", "grpo", "--model", options["model"], "--data", options["data"], "--dry-run")[1]
    )


def test_mps_drops_its_graphs_after_each_step_and_its_plain_error_gets_advice(options, monkeypatch):
    emptied = []
    monkeypatch.setattr(torch, "mps", SimpleNamespace(empty_cache=lambda: emptied.append(1)))
    devices.forget_shapes(torch.device("mps"))
    monkeypatch.undo()
    monkeypatch.setattr(loop, "forget_shapes", emptied.append)
    offleash.train("grpo", **options, no_eval=True)
    assert len(emptied) == 1 + options["steps"]

    def run_out(*_, **__):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 17 GB)")

    monkeypatch.setattr(Term, "evaluate", run_out)
    with pytest.raises(OffleashError, match="Lower --batch-tokens"):
        offleash.train("grpo", **options | {"steps": 5}, no_eval=True)


@pytest.mark.parametrize(
    ("capability", "architecture", "expected"),
    [((7, 5), "qwen3", "float16"), ((7, 5), "gemma2", "float32"), ((8, 0), "gemma2", "bfloat16")],
)
def test_a_gpu_without_bfloat16_takes_float16_unless_the_family_overflows(
    capability, architecture, expected, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    config = tiny.model(architecture, hidden_size=576).config
    assert devices.default_precision(torch.device("cuda"), config) == expected


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2"])
@pytest.mark.parametrize("weight", [1e-7, 1, 1e4], ids=["would underflow", "usual", "overflows"])
def test_in_float16_the_gradient_is_float32s_but_for_rounding(architecture, weight):
    generator = random.Random(0)
    rollouts = [tiny.rollout(str(n), tiny.words(5, generator), tiny.words(9, generator)) for n in range(3)]
    terms = [Term(each, LogLikelihood(), weight, each.length) for each in rollouts]
    moments = []
    for precision in (torch.float16, torch.float32):
        learner = in_precision(tiny.model(architecture), precision)
        learner.step(terms, 0.0)
        moments.append(torch.cat([each["exp_avg"].flatten() for each in learner.optimiser.state.values()]))
        if precision == torch.float16:
            assert (optimisers.loss_scale(learner.optimiser) < 2**14) == (weight > 1)
    assert (moments[0] - moments[1]).norm() < 0.03 * moments[1].norm()


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_run_in_float16_resumes_exactly_with_its_loss_scale(options, lora_rank, monkeypatch):
    monkeypatch.setattr(optimisers, "_FIRST_LOSS_SCALE", 2.0**24)
    monkeypatch.setattr(optimisers, "_STEPS_TO_DOUBLE_IT", 2)
    options |= {"precision": "fp16", "lora_rank": lora_rank, "steps": 5, "lr": 1e-3, "no_eval": True}
    stopped = offleash.train("grpo", **options, callbacks=[stop_at(3)])
    assert all(row["optimiser_steps"] for row in contents(stopped.run)[0])
    assert max(row["sampling/sampling_logp_difference/mean"] for row in stopped.metrics) < 0.01
    assert_resumes(options, "grpo")


@pytest.mark.parametrize(("seconds_to_save", "saves"), [(0, 6), (1e4, 2)])
def test_a_checkpoint_that_is_slow_to_write_is_written_less_often(
    options, seconds_to_save, saves, monkeypatch
):
    saved, save = [], loop.Loop._save

    def slowly(self, *given, **more):
        save(self, *given, **more)
        saved.append(self._state.step)
        self._save_seconds = seconds_to_save

    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(loop.Loop, "_save", slowly)
    offleash.train("grpo", **options | {"steps": 6}, no_eval=True)
    assert len(set(saved) - {0}) <= saves and (saves < 6 or len(set(saved)) >= 6)
