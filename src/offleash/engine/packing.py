"""Packing continuations into one row of tokens, with no padding and each shared prefix only once.

Shared prefixes include a group's prompt, a system prompt and the first tokens of completions. A prompt's last token
is packed with its continuations, so each of their positions predicts a token and no position of the prompt needs
logits.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, pairwise, takewhile
from operator import eq
from typing import TypeVar

import torch
from torch import Tensor

from offleash.engine.kernels.attention import AttentionLayout, PackedLayout, Segment
from offleash.engine.shared_prefix import SharedPrefix
from offleash.engine.terms import TokenQuery
from offleash.records.rollout import Rollout

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Continuation:
    prompt: tuple[int, ...]
    ids: tuple[int, ...]
    scored: tuple[bool, ...]
    """Which of the ids need a log-probability."""
    watches: tuple[TokenQuery, ...] = ()
    candidates: tuple[tuple[int, ...], ...] = ()
    """Other tokens that need a log-probability too, equally many for each scored token."""

    @classmethod
    def of(cls, rollout: Rollout, prompt: tuple[int, ...] | None = None) -> "Continuation":
        """Return the rollout's reply after its own prompt, or after another."""
        return cls(prompt or rollout.prompt_ids, rollout.ids, rollout.by_policy)

    @property
    def outputs(self) -> int:
        """Return how many log-probabilities a policy gives for it."""
        return sum(self.scored) + len(self.watches) + sum(map(len, self.candidates))

    @classmethod
    def whole(cls, prompt: tuple[int, ...], ids: tuple[int, ...]) -> "Continuation":
        return cls(prompt, ids, (True,) * len(ids))


@dataclass(frozen=True)
class Packed:
    """One micro-batch of continuations, ready for a forward pass."""

    continuations: Sequence[Continuation]
    ids: Tensor
    positions: Tensor
    layout: AttentionLayout
    predicting: Tensor
    """For each target, the index in the row that predicts it. Equal predictions appear only once."""
    targets: Tensor
    scored: Tensor
    """For each scored token of each continuation, its index in `targets`."""


def micro_batches(continuations: Iterable[Continuation], budget: int) -> Iterator[list[list[Continuation]]]:
    """Yield runs of micro-batches of up to `budget` tokens.

    Whole groups share a micro-batch, which is a run by itself. A group over the budget is split into a run of
    micro-batches that all have the same prompt.
    """
    groups: defaultdict[tuple[int, ...], list[Continuation]] = defaultdict(list)
    for continuation in continuations:
        groups[continuation.prompt].append(continuation)
    fitting = []
    for prompt, group in groups.items():
        tokens = sum(new_tokens(each.ids for each in group).values())
        if tokens > budget and len(group) > 1:
            yield batch_by_tokens(sorted(group, key=_own_tokens, reverse=True), _own_tokens, budget)
        else:
            fitting.append((len(prompt) - 1 + tokens, group))
    for batch in batch_by_tokens(fitting, lambda entry: entry[0], budget):
        yield [[member for _, group in batch for member in group]]


def _own_tokens(continuation: Continuation) -> int:
    return len(continuation.ids)


def new_tokens(sequences: Iterable[tuple[int, ...]]) -> dict[tuple[int, ...], int]:
    """Sort the sequences, and count each one's tokens after the prefix that it shares with those before it."""
    return {
        ids: len(ids) - sum(takewhile(bool, map(eq, before, ids)))
        for before, ids in pairwise([(), *sorted(set(sequences))])
    }


def batch_by_tokens(items: Iterable[_Item], tokens: Callable[[_Item], int], budget: int) -> list[list[_Item]]:
    """Split the items, in order, into batches of up to `budget` tokens. A larger item gets its own batch."""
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
    """Split the items, in order, into `count` runs with about equal numbers of tokens. Some may be empty."""
    runs: list[list[_Item]] = [[] for _ in range(count)]
    total, before = sum(map(tokens, items)), 0
    for item in items:
        runs[(2 * before + tokens(item)) * count // (2 * total)].append(item)
        before += tokens(item)
    return runs


def pack(
    continuations: Sequence[Continuation], device: torch.device, prefix: SharedPrefix | None = None
) -> Packed:
    """Pack the continuations into one row. With `prefix`, they share one prompt, which the row leaves out."""
    tree = Tree()
    prompts: dict[tuple[int, ...], list[int]] = {}
    predictions: dict[tuple[int, int], int] = {}
    scored = []
    for each in continuations:
        if each.prompt not in prompts:
            prompts[each.prompt] = tree.add(each.prompt[:-1], [])
        places = tree.add((each.prompt[-1], *each.ids[:-1]), prompts[each.prompt])
        for prediction in compress(zip(places, each.ids, strict=True), each.scored):
            scored.append(predictions.setdefault(prediction, len(predictions)))

    def tensor(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=device)

    skipped = len(tree.segments.pop(0).own) if prefix else 0
    return Packed(
        continuations,
        tensor(tree.ids[skipped:]),
        tensor(tree.positions[skipped:]),
        PackedLayout(tree.segments, device, prefix.leaves if prefix else None),
        tensor([place - skipped for place, _ in predictions]),
        tensor([target for _, target in predictions]),
        tensor(scored),
    )


class Tree:
    """Sequences in one row of tokens, with each shared prefix only once."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.segments: list[Segment] = []
        self._next: dict[tuple[int, int], int] = {}

    def add(self, tokens: Sequence[int], before: list[int]) -> list[int]:
        """Add tokens after the prefix at the row indices `before`, and return their own row indices."""
        path, start = list(before), len(self.ids)
        for token in tokens:
            place = self._next.setdefault((path[-1] if path else -1, token), len(self.ids))
            if place == len(self.ids):
                self.ids.append(token)
                self.positions.append(len(path))
            path.append(place)
        own = range(start, len(self.ids))
        if own:
            self.segments.append(Segment(path[: -len(own)], own))
        return path[len(before) :]
