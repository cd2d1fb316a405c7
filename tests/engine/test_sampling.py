import itertools
import random
from collections import Counter

import pytest
import tiny
import torch
from scipy import stats
from transformers import TopKLogitsWarper, TopPLogitsWarper

from offleash.engine.sampling import batch
from offleash.engine.sampling.base import Request, SamplingParams
from offleash.engine.sampling.choosing import choose
from offleash.engine.sampling.fast import FastSampler
from offleash.engine.sampling.plain import PlainSampler

PROMPT = (3, 1, 4)
SMALL = {"vocab_size": 6, "initializer_range": 0.15}


def sample(policy, requests, sampling, stop_ids=(), cache_bytes=1e9):
    return list(FastSampler(policy, stop_ids, cache_bytes).sample(requests, sampling))


@torch.no_grad()
def exact_probability(model, ids, sampling):
    probability = 1.0
    for place, token in enumerate(ids):
        logits = model(torch.tensor([PROMPT + ids[:place]])).logits[:, -1] / sampling.temperature
        logits = TopPLogitsWarper(sampling.top_p)(None, TopKLogitsWarper(sampling.top_k or 6)(None, logits))
        probability *= logits.softmax(-1)[0, token].item()
    return probability


@pytest.mark.parametrize(
    "sampling",
    [
        SamplingParams(2),
        SamplingParams(2, 1.7),
        SamplingParams(2, top_k=3),
        SamplingParams(2, 1.3, top_p=0.8, top_k=5),
    ],
)
def test_pairs_of_tokens_follow_the_models_distribution(sampling):
    count, model = 8000, tiny.model(**SMALL)
    seen = Counter(
        tuple(completion.ids)
        for completion in sample(
            tiny.policy(**SMALL), [Request(PROMPT, seed) for seed in range(count)], sampling
        )
    )
    exact = {
        ids: p
        for ids in itertools.product(range(6), repeat=2)
        if (p := exact_probability(model, ids, sampling))
    }
    assert set(seen) <= set(exact)
    expected = [count * p / sum(exact.values()) for p in exact.values()]
    assert stats.chisquare([seen[ids] for ids in exact], expected).pvalue > 0.001


def test_entropy_is_that_of_the_whole_vocabulary():
    [completion] = sample(tiny.policy(), [Request(PROMPT, 0)], SamplingParams(5, 0.8, top_k=2))
    logits = tiny.model()(torch.tensor([[*PROMPT, *completion.ids[:-1]]])).logits[0, -5:] / 0.8
    assert completion.total_entropy == pytest.approx(
        torch.distributions.Categorical(logits=logits).entropy().sum().item(), abs=1e-4
    )


def test_temperature_zero_is_greedy_over_a_cache_that_grows():
    [completion] = sample(tiny.policy(), [Request(PROMPT, 0)], SamplingParams(300, 0))
    assert (
        completion.ids
        == tiny.model()(torch.tensor([[*PROMPT, *completion.ids[:-1]]])).logits[0, 2:].argmax(-1).tolist()
    )


def uneven_requests():
    generator = random.Random(0)
    prompts = [tiny.words(generator.randint(1, 30), generator) for _ in range(12)]
    return [
        Request(prompt, generator.randrange(10**9))
        for prompt in prompts
        for _ in range(generator.randint(1, 6))
    ]


def test_a_completion_does_not_depend_on_its_batch_or_its_sampler():
    policy, requests, sampling = tiny.policy(), uneven_requests(), SamplingParams(20)
    alone = [sample(policy, [request], sampling, range(10))[0].ids for request in requests]
    for cache_bytes in (1, 40_000, 150_000, 1e9):
        assert [
            completion.ids for completion in sample(policy, requests, sampling, range(10), cache_bytes)
        ] == alone
    inheriting = tiny.policy("llama")
    inheriting.model.set_attn_implementation("eager")
    inheriting.model.generation_config.update(
        do_sample=True, top_k=1, repetition_penalty=9.0, min_new_tokens=9
    )
    assert [
        completion.ids for completion in PlainSampler(inheriting, range(10)).sample(requests, sampling)
    ] == alone


@pytest.mark.parametrize("cache_bytes", [60_000, 1e9])
def test_each_prompt_is_read_once_and_no_finished_row_is_run(cache_bytes):
    policy, requests, passes = tiny.policy(), uneven_requests(), []
    sampler = FastSampler(policy, range(10), cache_bytes)
    policy.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: passes.append(inputs[0].numel())
    )
    completions = list(sampler.sample(requests, SamplingParams(20)))
    prompts = {request.prompt for request in requests}
    beginnings = {prompt[:length] for prompt in prompts for length in range(1, len(prompt))}
    rows = {
        (completion.request.prompt, *completion.ids[:length])
        for completion in completions
        for length in range(len(completion.ids))
    }
    apart = sum(len(prompt) - 1 for prompt in prompts) + sum(
        len(completion.ids) for completion in completions
    )
    # Prompts and completions that are in the batch together share their prefixes.
    least = len(beginnings) + len(rows)
    assert least <= sum(passes) < apart
    if cache_bytes == 1e9:
        assert sum(passes) == least


def test_a_long_system_prompt_is_read_once():
    policy, passes = tiny.policy(), []
    sampler = FastSampler(policy, (), 1e9)
    policy.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: passes.append(ids[0].numel())
    )
    list(sampler.sample([Request((9,) * 1500 + (10 + n, 8), n) for n in range(5)], SamplingParams(1)))
    assert passes == [1500 + 5, 5]


BYTES_PER_TOKEN = 2 * 2 * 2 * 8 * 4  # That is layers × (key, value) × heads × width × 4 bytes.


def rows_in_each_pass(policy):
    rows = []
    policy.model.lm_head.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    return rows


def test_the_batch_is_refilled_within_its_budget():
    policy = tiny.policy()
    sampler, rows = FastSampler(policy, range(10), BYTES_PER_TOKEN * (4 * 30 + 10)), rows_in_each_pass(policy)
    completions = list(sampler.sample([Request(PROMPT, seed) for seed in range(60)], SamplingParams(30)))
    assert max(rows) == 4
    # The batch is full until the last completions, which may then go on for 30 tokens.
    assert len(rows) <= sum(len(completion.ids) for completion in completions) / 4 + 30


def test_a_generous_limit_costs_nothing():
    def passes(limit):
        policy = tiny.policy()
        rows, requests = rows_in_each_pass(policy), [Request(PROMPT, seed) for seed in range(60)]
        completions = sample(policy, requests, SamplingParams(limit), range(30), BYTES_PER_TOKEN * 2000)
        assert {each.stop for each in completions} == {"end"}
        return rows

    assert passes(100_000) == passes(64)


@pytest.mark.parametrize("decode_steps", [1, 16])
@pytest.mark.parametrize("tokens", [1, 400, 900])
def test_rows_that_outgrow_the_cache_wait_and_go_on_as_before(tokens, decode_steps, monkeypatch):
    policy, requests, sampling = tiny.policy(), uneven_requests()[:20], SamplingParams(150)
    roomy = sample(policy, requests, sampling, [0])
    monkeypatch.setattr(batch, "DECODE_STEPS_ON_A_CPU", decode_steps)
    held, preempted, stock = [], [], batch.Batch.preempt

    def preempt(self, *limits):
        held.append(tiny.bytes_in(self._prompt_cache, self._completion_cache))
        preempted.extend(taken := stock(self, *limits))
        return taken

    monkeypatch.setattr(batch.Batch, "preempt", preempt)
    for ours, theirs in zip(
        sample(policy, requests, sampling, [0], BYTES_PER_TOKEN * tokens), roomy, strict=True
    ):
        assert ours.ids == theirs.ids and ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
    assert tokens == 1 or (preempted and max(held) <= BYTES_PER_TOKEN * (tokens + 30))


def test_every_stop_id_stops_and_is_kept():
    completions = sample(
        tiny.policy(**SMALL), [Request(PROMPT, seed) for seed in range(200)], SamplingParams(3), {0, 5}
    )
    assert {completion.ids[-1] for completion in completions if completion.stop == "end"} == {0, 5}
    assert not any({0, 5} & set(completion.ids[:-1]) for completion in completions)
    assert {
        (len(completion.ids), completion.ids[-1] in (0, 5))
        for completion in completions
        if completion.stop == "length"
    } == {(3, False)}


@pytest.mark.parametrize("vocabulary", [6, 256, 1000])
@pytest.mark.parametrize("top_k", [0, 4])
def test_choosing_in_two_levels_inverts_the_cumulative_distribution(vocabulary, top_k):
    torch.manual_seed(0)
    logits, rows = 3 * torch.randn(5, vocabulary), torch.arange(5).repeat(400)
    uniforms = torch.rand(2000)
    uniforms[:5], uniforms[5:10] = 1e-12, 1 - 2**-24
    chosen = choose(logits.clone(), rows, uniforms, SamplingParams(1, 0.9, top_k=top_k))
    truncated = TopKLogitsWarper(top_k or vocabulary)(None, logits.double() / 0.9).softmax(-1)
    ends, own = truncated.cumsum(-1)[rows, chosen.token], truncated[rows, chosen.token]
    assert (own > 0).all() and (ends - own - 1e-6 <= uniforms).all() and (uniforms <= ends + 1e-6).all()
    torch.testing.assert_close(chosen.logprob, (logits / 0.9).log_softmax(-1)[rows, chosen.token])
