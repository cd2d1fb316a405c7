"""Picking the quickest sampler whose log-probabilities, in a short trial, are the policy's own."""

import math
from collections.abc import Callable, Collection
from functools import partial
from random import Random
from typing import Any

import torch

from offleash.engine.families import positions_depend_on_batch
from offleash.engine.kernels.compiling import compiling
from offleash.engine.packing import Continuation, pack
from offleash.engine.policy import FastPolicy, Policy
from offleash.engine.sampling.base import LocalSampler, Request, SamplingParams
from offleash.engine.sampling.decoders import cuda_graph, screened_cuda_graph
from offleash.engine.sampling.fast import FastSampler
from offleash.engine.sampling.plain import PlainSampler
from offleash.engine.selfcheck import InFloat32

SamplerMaker = Callable[[Any], LocalSampler]
"""Takes the policy that was checked, or a copy of it."""

_TOLERANCE = 1e-3  # This is in nats, on average. Rounding in float32 stays far below it.
_ROUNDINGS_ALLOWED, _TRIAL_CACHE_BYTES = 2, 2**29


def ordinary_sampler(policy: Policy, stop_ids: Collection[int], cache_bytes: float | None) -> SamplerMaker:
    """Return how to make the sampler that needs no trial, because it neither pads nor captures graphs."""
    kind = FastSampler if isinstance(policy, FastPolicy) else PlainSampler
    return partial(kind, stop_ids=stop_ids, cache_bytes=cache_bytes)


def choose_sampler(
    policy: Policy, stop_ids: Collection[int], cache_bytes: float | None, *, compiles: bool = False
) -> tuple[SamplerMaker, str | None]:
    """Return how to make the policy's sampler, and a note for the user if a quicker one failed its trial."""
    if not isinstance(policy, FastPolicy):
        pads = padding_is_harmless(policy)
        note = None if pads else "Padding changes this model's output, so it samples one prompt at a time."
        return partial(PlainSampler, stop_ids=stop_ids, cache_bytes=cache_bytes, pads=pads), note
    make, notes = partial(FastSampler, stop_ids=stop_ids, cache_bytes=cache_bytes), []
    if compiles:
        with compiling():
            obstacle = fast_sampler_obstacle(policy, compiles=True)
        compiles = obstacle is None
        notes += [f"Sampling is not compiled, because {obstacle}."] * (not compiles)
    if not (policy.device.type == "cpu" or compiles) and (obstacle := fast_sampler_obstacle(policy)):
        notes.append(f"Sampling is not exact here, because {obstacle}. Give --precision float32 or --vllm.")
    elif policy.device.type == "cuda":
        if obstacle := fast_sampler_obstacle(policy, capture=screened_cuda_graph, compiles=compiles):
            notes.append(f"Sampling uses no CUDA graphs, because {obstacle}. --vllm would be faster.")
        else:
            make = partial(make, capture=cuda_graph)
    return partial(make, compiles=compiles), " ".join(notes) or None


def fast_sampler_obstacle(policy: FastPolicy, **options: Any) -> str | None:
    """Return why the fast sampler cannot be used with these options, or None if it can."""
    # The trial is longer than the steps between two reads by the host, so a graph is also used for new rows.
    try:
        replies, sampled = _trial(policy, FastSampler(policy, (), _TRIAL_CACHE_BYTES, **options), tokens=20)
    except Exception as error:  # Whatever went wrong, eager steps still work.
        return f"a trial raised {type(error).__name__}"
    # The truth shares neither the sampler's attention nor its rounding. A whole pass shows what rounding alone does.
    with InFloat32():
        truth = _whole_pass(policy, replies)
    allowed = _ROUNDINGS_ALLOWED * _gap(_whole_pass(policy, replies), truth) + _TOLERANCE
    return (
        None
        if _gap(sampled, truth) <= allowed
        else "a trial gave other probabilities than a whole forward pass"
    )


def padding_is_harmless(policy: Policy) -> bool:
    """Return whether prompts of different lengths can share a batch of `generate`."""
    if positions_depend_on_batch(policy.language_model.config.get_text_config()):
        return False

    def gap(**options: bool) -> float:
        replies, sampled = _trial(policy, PlainSampler(policy, (), _TRIAL_CACHE_BYTES, **options), tokens=3)
        return _gap(sampled, _whole_pass(policy, replies))

    try:
        return gap(pads=True) <= 2 * gap() + _TOLERANCE
    except Exception:
        return False


def _trial(policy: Policy, sampler: LocalSampler, tokens: int) -> tuple[list[Continuation], list[float]]:
    """Sample after random prompts, and return the replies and their tokens' log-probabilities."""
    random, vocabulary = Random(0), range(policy.language_model.config.get_text_config().vocab_size)
    prompts = [tuple(random.choices(vocabulary, k=length)) for length in (2, 12, 5)]
    requests = [Request(prompt, random.getrandbits(32)) for prompt in prompts for _ in range(2)]
    completions = list(sampler.sample(requests, SamplingParams(tokens)))
    replies = [Continuation.whole(each.request.prompt, tuple(each.ids)) for each in completions]
    return replies, [logprob for each in completions for logprob in each.logprobs]


@torch.no_grad()
def _whole_pass(policy: Policy, replies: list[Continuation]) -> list[float]:
    logprobs: list[float] = policy(pack(replies, policy.device), 1.0).tolist()
    return logprobs


def _gap(first: list[float], second: list[float]) -> float:
    return math.fsum(abs(one - other) for one, other in zip(first, second, strict=True)) / len(first)
