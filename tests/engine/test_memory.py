"""These tests compare the memory estimate with the tensors that a step really holds."""

import random

import families
import peaks
import pytest
import tiny
import torch

import offleash
from offleash import OffleashError
from offleash.engine import devices
from offleash.engine.devices import GB
from offleash.engine.distributed.placement import Replicas
from offleash.engine.kernels.attention import IMPLEMENTATION
from offleash.engine.learner import Learner
from offleash.engine.memory import Shape, Training, estimate, tokens_in_a_pass
from offleash.engine.models import ModelSource
from offleash.engine.policy import ChunkedPolicy, FastPolicy
from offleash.engine.selfcheck import make_policy
from offleash.engine.terms import LogLikelihood, Term
from offleash.engine.trainable import checkpoint_activations, make_trainable
from offleash.settings import OptimiserSettings

TOKENS = 600
SIZES = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 12}


@pytest.mark.parametrize(
    ("architecture", "precision", "lora_rank", "checkpointing"),
    [
        ("llama", torch.float32, 0, False),
        ("qwen3", torch.bfloat16, 0, False),
        ("qwen3", torch.bfloat16, 4, False),
        ("qwen3", torch.bfloat16, 0, True),
    ],
)
def test_it_matches_a_step(architecture, precision, lora_rank, checkpointing, monkeypatch):
    # One block's scores have a fixed bound, which only a tiny model would notice.
    monkeypatch.setattr("offleash.engine.kernels.attention._MOST_SCORES_BY_PRODUCTS", 0)
    model = tiny.model(architecture, **SIZES)
    training = Training(lora_rank, has_reference=True, tokens=TOKENS, checkpoints_activations=checkpointing)
    expected = estimate(Shape.of(model.config), precision, training, 0)
    settings = OptimiserSettings(lora_rank=lora_rank)
    policy, _ = make_policy(make_trainable(model, ModelSource("", None, None, ()), settings, 0))
    if checkpointing:
        checkpoint_activations(policy.language_model)
    learner = Learner(Replicas(policy, precision=precision), batch_tokens=TOKENS)
    terms = [Term(tiny.rollout(ids=tiny.words(TOKENS, random.Random(0))), LogLikelihood(), 1.0, 1)]
    learner.step(terms, 1e-3)
    with peaks.Peak() as update:
        learner.step(terms, 1e-3)
    moments = [each for state in learner.optimiser.state.values() for each in state.values() if each.ndim]
    held = [
        *policy.parameters(),
        *learner.trained.values(),
        *moments,
        *learner.frozen_copy().policy.parameters(),
    ]
    assert sum({each.data_ptr(): each.nbytes for each in held}.values()) == expected.resident * GB
    assert 0.7 < update.peak / (expected.update * GB) < 1.15


LONG_PROMPTS, LONG_REPLIES = (8192, 16, 256), (512, 2, 16_384)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "work", "lora_rank", "checkpointing"),
    [
        ("Qwen3-1.7B", LONG_PROMPTS, 0, False),
        ("Qwen3-1.7B", LONG_REPLIES, 0, False),
        ("Qwen3-1.7B", (8192, 4, 4096), 16, False),
        ("Qwen3-1.7B", LONG_PROMPTS, 16, True),
        ("Qwen3-1.7B", LONG_REPLIES, 16, True),
        ("Gemma 4", LONG_REPLIES, 16, True),
        ("Gemma 4", LONG_PROMPTS, 0, False),
        ("Ministral 3", LONG_PROMPTS, 16, False),
        ("gpt-oss-20b", LONG_REPLIES, 16, False),
        ("Qwen3-MoE", LONG_PROMPTS, 16, False),
        ("Qwen3.5", (512, 1, 1536), 16, False),
    ],
)
def test_it_is_within_15_per_cent_of_a_traced_step_of_a_real_size(name, work, lora_rank, checkpointing):
    config, (prompt_tokens, group, reply), generator = families.real_config(name), work, random.Random(0)
    shape, prompt = Shape.of(config), tiny.words(prompt_tokens, generator)
    tokens = tokens_in_a_pass(shape, 8192, 1, group, prompt_tokens, reply)
    training = Training(lora_rank, tokens=tokens, checkpoints_activations=checkpointing)
    expected = estimate(shape, torch.bfloat16, training, 0)

    path = (FastPolicy, IMPLEMENTATION) if shape.shares_prompts else (ChunkedPolicy, "sdpa")
    rollouts = [tiny.rollout(str(index), prompt, tiny.words(reply, generator)) for index in range(group)]
    with peaks.as_on_a_gpu():
        learner = peaks.meta_learner(config, *path, lora_rank, checkpointing, 8192)
        with peaks.MetaPeak() as update:
            learner.accumulate([Term(rollout, LogLikelihood(), 1.0, 1) for rollout in rollouts])
    traced = peaks.resident_bytes(learner) + update.peak
    print(f"traced {traced / GB:.1f} GB, of which the update {update.peak / GB:.1f}; estimated {expected}")
    assert expected.peak * GB == pytest.approx(traced, rel=0.15)


def test_a_gpus_cache_is_most_of_its_free_memory(monkeypatch):
    for name, value in {
        "mem_get_info": (30 * GB, 80 * GB),
        "memory_reserved": 45 * GB,
        "memory_allocated": 24 * GB,
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    assert devices.default_cache_bytes(torch.device("cuda")) == 35 * GB  # This is 70% of 30 + 45 − 24.
    assert devices.default_cache_bytes(torch.device("cuda"), taken=19 * GB) == 22 * GB


@pytest.mark.parametrize(
    ("place", "setting"),
    [
        ("offleash.engine.sampling.batch.choose", "while sampling. Give a lower --cache-gb"),
        ("offleash.engine.terms.Term.evaluate", "in the update. Lower --batch-tokens"),
        ("torch.optim.AdamW.step", "optimiser's state. Train with --lora-rank"),
    ],
)
def test_running_out_of_memory_names_the_setting_to_change(options, place, setting, monkeypatch):
    def run_out(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(place, run_out)
    with pytest.raises(OffleashError, match=setting):
        offleash.train("grpo", **options)


@pytest.mark.parametrize(("rate", "bytes_of_a_weight"), [(None, 4), (1e-3, 16)])
def test_other_models_on_the_device_are_counted(options, rate, bytes_of_a_weight):
    plain = offleash.train("grpo", **options | tiny.HINTED | {"hints": False}, kl=0, dry_run=True).memory
    both = offleash.train(
        "varl",
        **options | tiny.HINTED | {"hints": False},
        kl=0,
        discriminator="policy",
        discriminator_lr=rate,
        dry_run=True,
    )
    assert (both.memory.resident - plain.resident) * GB == bytes_of_a_weight * tiny.model().num_parameters()


def test_a_dry_run_gives_it(options, cli):
    result = offleash.train("grpo", **options, dry_run=True)
    weights = 4 * tiny.model().num_parameters() / GB
    assert (result.memory.weights, result.memory.optimiser, result.memory.reference) == (
        weights,
        2 * weights,
        weights,
    )
    assert result.memory.peak == pytest.approx(
        4 * weights + max(result.memory.update, result.memory.sampling)
    )
    _, printed, _ = cli("eval", "--model", options["model"], "--task", "arithmetic", "--dry-run")
    assert "GB a process, by calculation" in printed
