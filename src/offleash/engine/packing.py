"""Packing continuations into one row of tokens, with no padding and each prompt once.

A prompt's last token goes with each of its continuations, so that every one of a continuation's
positions predicts one of its tokens, and no position of a prompt needs logits.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from offleash.engine.attention import Layout, PackedLayout, Segment
from offleash.engine.held_prompt import HeldPrompt

_Item = TypeVar("_Item")


class Watch(NamedTuple):
    """Tokens whose probability together is wanted, in place of one of the scored tokens."""

    place: int
    tokens: tuple[int, ...]


@dataclass(frozen=True)
class Continuation:
    prompt: tuple[int, ...]
    ids: tuple[int, ...]
    scored: tuple[bool, ...]
    """Which of the ids need a log-probability."""
    watches: tuple[Watch, ...] = ()

    @classmethod
    def whole(cls, prompt: tuple[int, ...], ids: tuple[int, ...]) -> "Continuation":
        return cls(prompt, ids, (True,) * len(ids))


@dataclass(frozen=True)
class Packed:
    continuations: Sequence[Continuation]
    ids: Tensor
    positions: Tensor
    layout: Layout
    predicting: Tensor
    """The places in the row whose next token is scored."""
    targets: Tensor


def micro_batches(continuations: Iterable[Continuation], budget: int) -> Iterator[list[list[Continuation]]]:
    """Runs of batches. Whole groups share a batch up to the budget, and a larger group gets a run to itself."""
    groups: defaultdict[tuple[int, ...], list[Continuation]] = defaultdict(list)
    for continuation in continuations:
        groups[continuation.prompt].append(continuation)
    fitting = []
    for prompt, group in groups.items():
        parts = filled(sorted(group, key=_own_tokens, reverse=True), _own_tokens, budget)
        if len(parts) > 1:
            yield parts
        else:
            fitting.append((len(prompt) - 1 + sum(map(_own_tokens, group)), group))
    for batch in filled(fitting, lambda entry: entry[0], budget):
        yield [[member for _, group in batch for member in group]]


def _own_tokens(continuation: Continuation) -> int:
    return len(continuation.ids)


def filled(items: Iterable[_Item], tokens: Callable[[_Item], int], budget: int) -> list[list[_Item]]:
    batches: list[list[_Item]] = []
    used = 0
    for item in items:
        if not batches or used + tokens(item) > budget:
            batches.append([])
            used = 0
        batches[-1].append(item)
        used += tokens(item)
    return batches


def even_runs(items: Sequence[_Item], tokens: Callable[[_Item], int], count: int) -> list[list[_Item]]:
    """The items in order, cut into `count` runs of about as many tokens. Some may be empty."""
    runs: list[list[_Item]] = [[] for _ in range(count)]
    total, before = sum(map(tokens, items)), 0
    for item in items:
        runs[(2 * before + tokens(item)) * count // (2 * total)].append(item)
        before += tokens(item)
    return runs


def pack(
    continuations: Sequence[Continuation], device: torch.device, held: HeldPrompt | None = None
) -> Packed:
    """With `held`, the continuations have one prompt, which has been read already."""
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

    skipped = len(segments.pop(0).own) if held else 0
    layout = PackedLayout(segments, device)
    return Packed(
        continuations,
        tensor(ids[skipped:]),
        tensor(positions[skipped:]),
        held.before(layout) if held else layout,
        tensor(predicting) - skipped,
        tensor(targets),
    )
