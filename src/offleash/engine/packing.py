"""Packing continuations into one row of tokens, with no padding and each prompt once.

A prompt's last token goes with each of its continuations, so that every one of a continuation's
positions predicts one of its tokens, and no position of a prompt needs logits.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from offleash.engine.attention import Layout, PackedLayout, Segment


@dataclass(frozen=True)
class Continuation:
    prompt: tuple[int, ...]
    ids: tuple[int, ...]
    scored: tuple[bool, ...]
    """Which of the ids need a log-probability."""


@dataclass(frozen=True)
class Packed:
    continuations: Sequence[Continuation]
    ids: Tensor
    positions: Tensor
    layout: Layout
    predicting: Tensor
    """The places in the row whose next token is scored."""
    targets: Tensor


def micro_batches(continuations: Iterable[Continuation], budget: int) -> Iterator[list[Continuation]]:
    """Batches of at most `budget` tokens, or of one continuation. A group is split only if it cannot fit whole."""
    groups: defaultdict[tuple[int, ...], list[Continuation]] = defaultdict(list)
    for continuation in continuations:
        groups[continuation.prompt].append(continuation)
    batch: list[Continuation] = []
    used = 0
    for prompt, group in groups.items():
        whole = len(prompt) - 1 + sum(len(member.ids) for member in group)
        if batch and used + whole > budget:
            yield batch
            batch, used = [], 0
        used += len(prompt) - 1
        for member in sorted(group, key=lambda member: -len(member.ids)):
            if batch and used + len(member.ids) > budget:
                yield batch
                batch, used = [], len(prompt) - 1
            batch.append(member)
            used += len(member.ids)
    if batch:
        yield batch


def pack(continuations: Sequence[Continuation], device: torch.device) -> Packed:
    ids: list[int] = []
    positions: list[int] = []
    segments: list[Segment] = []
    predicting: list[int] = []
    targets: list[int] = []

    def add(tokens: Sequence[int], prefix: range) -> range:
        places = range(len(ids), len(ids) + len(tokens))
        ids.extend(tokens)
        positions.extend(range(len(prefix), len(prefix) + len(tokens)))
        segments.append(Segment(prefix, places))
        return places

    prompts: dict[tuple[int, ...], range] = {}
    for continuation in continuations:
        prompt = continuation.prompt
        if prompt not in prompts:
            prompts[prompt] = add(prompt[:-1], range(0))
        places = add((prompt[-1], *continuation.ids[:-1]), prompts[prompt])
        for place, target, scored in zip(places, continuation.ids, continuation.scored, strict=True):
            if scored:
                predicting.append(place)
                targets.append(target)

    def tensor(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=device)

    layout = PackedLayout(segments, device)
    return Packed(continuations, tensor(ids), tensor(positions), layout, tensor(predicting), tensor(targets))
