"""One rank's forward passes over its share of the tokens."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import TypeVar

import torch
from torch import Tensor

from offleash.engine.distributed.placement import Placement
from offleash.engine.kernels.layer import compiled_around_attention, eagerly
from offleash.engine.kernels.recompute import lean_forwards, sparse_embedding_gradient
from offleash.engine.packing import Continuation, batch_by_tokens, micro_batches, pack
from offleash.engine.policy import FastPolicy, Policy
from offleash.engine.swapping import Forwards, swapped
from offleash.engine.terms import TopTokens

Logprobs = Mapping[Continuation, Tensor]
_Batch = TypeVar("_Batch")

_FILLER = Continuation((0,), (0,), (True,))


def scoring_passes(
    placement: Placement, continuations: Iterable[Continuation], temperature: float, budget: int
) -> Generator[Logprobs, None, None]:
    """Yield each micro-batch's log-probabilities. The caller runs its backward pass before taking the next."""
    policy = placement.policy
    runs = list(micro_batches(continuations, _token_budget(placement, budget)))
    if placement.split:
        # FSDP allows one backward pass for each forward pass, so each micro-batch recomputes its prompt.
        batches = [batch for run in runs for batch in run]
        runs = [[batch] for batch in _padded_across_ranks(placement, batches, [_FILLER])]
    with ExitStack() as stack:
        stack.enter_context(swapped(_forwards(policy)))
        if runs and torch.is_grad_enabled() and not placement.split:
            stack.enter_context(sparse_embedding_gradient(policy.language_model.get_input_embeddings()))
        for run in runs:
            prefix = policy.prefill(run[0][0].prompt[:-1]) if len(run) > 1 else None
            for batch in run:
                values = policy(pack(batch, policy.device, prefix), temperature)
                yield dict(zip(batch, values.split([member.outputs for member in batch]), strict=True))
            if prefix:
                prefix.backward()


def top_token_passes(
    placement: Placement, continuations: Sequence[Continuation], count: int, temperature: float, budget: int
) -> list[TopTokens]:
    policy = placement.policy
    batches = batch_by_tokens(continuations, lambda each: len(each.ids), _token_budget(placement, budget))
    if placement.split:
        batches = _padded_across_ranks(placement, batches, [_FILLER])
    found: list[TopTokens] = []
    with swapped(_forwards(policy)):
        for batch in batches:
            logprobs, ids = policy.top_tokens(pack(batch, policy.device), count, temperature)
            sizes = [sum(member.scored) for member in batch]
            for pair in zip(ids.split(sizes), logprobs.split(sizes), strict=True):
                found.append(TopTokens(*(each.to("cpu", copy=True) for each in pair)))
    return found[: len(continuations)]


def state_passes(
    placement: Placement, sequences: Sequence[tuple[int, ...]], layers: Sequence[int], budget: int
) -> Tensor:
    policy = placement.policy
    batches = batch_by_tokens(sequences, len, _token_budget(placement, budget))
    if placement.split:
        batches = _padded_across_ranks(placement, batches, [_FILLER.ids])
    with swapped(_forwards(policy)):
        states = [policy.mean_states(batch, layers).cpu() for batch in batches]
    return torch.cat([torch.zeros(0, len(layers), policy.width), *states])[: len(sequences)]


def _forwards(policy: Policy) -> Forwards:
    if not isinstance(policy, FastPolicy):
        return lean_forwards(policy)
    function = compiled_around_attention if policy.compiles_update and torch.is_grad_enabled() else eagerly
    return policy.layer_forwards(function) or lean_forwards(policy)


def _token_budget(placement: Placement, budget: int) -> int:
    """Return the token budget of a micro-batch, which is 0 on the plain path, so that it holds one sequence.

    That path runs a forward pass for each sequence anyway. Sharded ranks can then count their passes.
    """
    return budget if isinstance(placement.policy, FastPolicy) else 0


def _padded_across_ranks(placement: Placement, batches: list[_Batch], filler: _Batch) -> list[_Batch]:
    """Pad the micro-batches to the largest rank's count, since every rank must join each sharded pass."""
    return batches + [filler] * (placement.workers.most(len(batches)) - len(batches))
