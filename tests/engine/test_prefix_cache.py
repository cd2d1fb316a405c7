"""An episode's KV cache is kept between its turns, and changes nothing but the work."""

import random
import weakref
from contextlib import nullcontext

import pytest
import tiny

import offleash
from offleash.engine.sampling import batch
from offleash.engine.sampling.base import Request, SamplingParams
from offleash.engine.sampling.fast import FastSampler
from offleash.engine.sampling.kv_cache import KVCache
from offleash.engine.sampling.prefix_cache import PrefixCache

STOP_IDS = range(30)


def play(sampler, turns=4, observation=8):
    """Return all completions of a few episodes, whose observations are shorter than `observation`."""
    generator, completions = random.Random(0), []
    prompts = [tiny.words(length, generator) for length in (1, 12, 5)]
    requests = [Request(prompt, seed, may_go_on=True) for prompt in prompts for seed in (1, 1, 2, 3)]
    for _ in range(turns):
        completions += (latest := list(sampler.sample(requests, SamplingParams(40))))
        histories = [(*each.request.prompt, *each.ids) for each in latest]
        requests = [
            Request(
                ids + tiny.words(generator.randrange(observation), generator),
                generator.randrange(99),
                40,
                len(ids),
                True,
            )
            for ids in histories
        ]
    return completions


def counting(policy):
    passes = []
    policy.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: passes.append(ids[0].numel())
    )
    return passes


@pytest.mark.parametrize("architecture", tiny.FAST)
@pytest.mark.parametrize(("cache_bytes", "decode_steps"), [(1e9, 1), (1e9, 16), (150_000, 1)])
def test_later_turns_have_the_models_own_probabilities(architecture, cache_bytes, decode_steps, monkeypatch):
    monkeypatch.setattr(batch, "DECODE_STEPS_ON_A_CPU", decode_steps)
    sampler, model = FastSampler(tiny.policy(architecture), STOP_IDS, cache_bytes), tiny.model(architecture)
    with sampler.fixed_weights():
        completions = play(sampler, 3)
    for each in completions:
        expected = tiny.ordinary_logprobs(model, each.request.prompt, each.ids)
        assert each.logprobs == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize("holds", [True, False])
def test_no_token_has_two_forward_passes_while_the_weights_are_fixed(holds):
    policy = tiny.policy()
    sampler, passes = FastSampler(policy, STOP_IDS, 1e9), counting(policy)
    with sampler.fixed_weights() if holds else nullcontext():
        completions = play(sampler)
    once = sum(len(each.request.prompt) + len(each.ids) - 1 for each in completions[-12:])
    assert (sum(passes) <= once) == holds


@pytest.mark.parametrize("observation", [8, 60])
def test_what_is_kept_fits_the_budget_beside_the_batch(observation):
    budget, sizes, policy = 150_000, [], tiny.policy()
    sampler, caches, make = FastSampler(policy, STOP_IDS, budget), weakref.WeakSet(), KVCache.__init__

    def measure(*_):
        contexts = (*sampler._prefixes._ended.values(), *sampler._prefixes._reserved.values())
        if kept := sum(states.nbytes for context in contexts for states in context.values()):
            sizes.append(kept + tiny.bytes_in(*caches))

    policy.model.get_input_embeddings().register_forward_pre_hook(measure)
    with pytest.MonkeyPatch.context() as patch, sampler.fixed_weights():
        patch.setattr(KVCache, "__init__", lambda self, *given: make(self, *given) or caches.add(self))
        play(sampler, 8 if observation == 8 else 3, observation)
    assert 0.7 * budget < max(sizes) <= budget


def test_training_keeps_the_cache_within_a_step_and_never_across_an_update(options, monkeypatch):
    restored, restore = [], PrefixCache.restore
    monkeypatch.setattr(
        PrefixCache, "restore", lambda *given: restored.append(restore(*given)) or restored[-1]
    )
    result = offleash.train("grpo", **options | {"max_new_tokens": 200}, env=tiny.Echo, no_eval=True)
    assert any(restored) and all(row["optimiser_steps"] for row in result.metrics)
    assert max(row["sampling/sampling_logp_difference/mean"] for row in result.metrics[:2]) < 1e-4
