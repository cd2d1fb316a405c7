"""Decode steps of fixed shapes are recorded and replayed on the CPU, as a CUDA graph would replay them."""

import families
import pytest
import tape
import tiny
import torch
from stock import assert_samples_match

from offleash.engine.sampling import batch, layouts, selfcheck
from offleash.engine.sampling.base import Request, SamplingParams
from offleash.engine.sampling.fast import FastSampler
from offleash.engine.sampling.plain import PlainSampler
from offleash.engine.selfcheck import make_policy


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(batch, "DECODE_STEPS_ON_A_CPU", 4)
    monkeypatch.setattr(layouts, "SMALLEST_WIDTH_STEP", 8)
    monkeypatch.setattr("offleash.engine.kernels.matmul.prepacks_weights", lambda _: False)


@pytest.mark.parametrize("name", ["qwen3", "gemma2", "granite", "gemma4", "mistral3"])
@pytest.mark.parametrize("cache_bytes", [60_000, 1e8])
def test_replayed_steps_sample_from_the_stock_model(name, cache_bytes):
    make = families.model if name in families.TINY else tiny.model
    policy, _ = make_policy(make(name))
    assert_samples_match(policy, make(name), FastSampler(policy, range(8), cache_bytes, tape.capture))


def test_one_graph_serves_many_steps_while_rows_finish(monkeypatch):
    monkeypatch.setattr(layouts, "SMALLEST_WIDTH_STEP", 128)
    captures = []
    sampler = FastSampler(tiny.policy(), (), 1e8, lambda step: captures.append(1) or tape.capture(step))
    requests = [Request((9, 10 + seed // 4), seed, 5 + 7 * seed) for seed in range(8)]
    eager = FastSampler(tiny.policy(), (), 1e8).sample(requests, SamplingParams(60))
    assert [each.ids for each in sampler.sample(requests, SamplingParams(60))] == [each.ids for each in eager]
    assert len(captures) == 1


def test_the_self_check_passes_a_step_that_can_be_replayed():
    assert selfcheck.fast_sampler_obstacle(tiny.policy(), capture=tape.capture) is None


def test_the_self_check_catches_a_read_by_the_host():
    policy = tiny.policy()
    policy.model.model.norm.register_forward_hook(
        lambda _, __, states: states if states.isfinite().all() else None
    )
    assert "raised HostRead" in selfcheck.fast_sampler_obstacle(policy, capture=tape.capture)


def test_the_self_check_catches_a_value_that_a_graph_would_freeze():
    policy = tiny.policy()

    def through_python(_, arguments, keywords):
        if "position_ids" in keywords:
            keywords["position_ids"] = keywords["position_ids"].clamp(
                max=max(keywords["position_ids"][0].tolist())
            )
        return arguments, keywords

    policy.model.model.register_forward_pre_hook(through_python, with_kwargs=True)
    assert "other probabilities" in selfcheck.fast_sampler_obstacle(policy, capture=tape.capture)


def test_a_plain_model_samples_several_prompts_in_one_batch():
    policy, rows = make_policy(families.model("qwen3_5"))[0], []
    make, note = selfcheck.choose_sampler(policy, (), 1e8)
    policy.model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[:2]))
    list(make(policy).sample([Request((9,) * length, 0) for length in (1, 4, 7)], SamplingParams(2)))
    assert note is None and rows == [(3, 1), (3, 1)]


def test_a_model_that_padding_would_change_samples_one_prompt_at_a_time():
    def leaky():
        model = tiny.model("bloom")
        model.transformer.word_embeddings_layernorm.register_forward_hook(leak)
        return model

    def leak(_, inputs, states):
        """A stand-in for a recurrent layer that ignores the mask: what follows token 0 is changed."""
        is_pad = (inputs[0] == pad).all(-1, keepdim=True)
        return states * (1 + torch.nn.functional.pad(is_pad, (0, 0, 1, -1)) * torch.arange(32) / 8)

    pad = tiny.model("bloom").transformer.word_embeddings.weight[0]
    policy = make_policy(leaky())[0]
    make, note = selfcheck.choose_sampler(policy, (), 1e8)
    assert "one prompt at a time" in note and isinstance(make(policy), PlainSampler)
