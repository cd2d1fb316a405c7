"""Measuring how far a step moves the policy, and steering `--lr auto` by that.

The first updates search for the rate at which a step changes the policy by a target. That rate is a ceiling from then
on: later steps seem small when little is left to learn, and a rate that rose to make up for it would break the policy.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import torch

from offleash.engine.packing import Continuation
from offleash.engine.passes import Logprobs
from offleash.engine.terms import Term

LORA_LR_FACTOR = 10
"""An adapter's default or first learning rate is this multiple of that for all weights."""
_SEARCHING_UPDATES, _FULL_CORRECTIONS = 8, 3
# A measurement takes two more forward passes, so it is made seldom, and on a part of the step.
_UPDATES_BETWEEN_MEASUREMENTS, _SHARE_MEASURED, _MOST_MEASURED = 4, 0.25, 64
_BARELY = 0.2


class _Aims(NamedTuple):
    first_rate: float
    target: float
    decay_updates: int
    """After n times as many updates, the ceiling is divided by √(1 + n). No end need be known for that."""


_IN_RL, _IN_IMITATION = _Aims(2e-6, 0.04, 100), _Aims(1e-5, 0.35, 15)


@dataclass(frozen=True)
class Steering:
    """The state of `--lr auto` within a stage. With a fixed rate, only `updates` counts."""

    rate: float
    imitates: bool
    updates: int = 0
    """Steps that have changed the weights."""
    ceiling: float | None = None
    """The rate that the search found."""

    @classmethod
    def first(cls, *, imitates: bool, has_adapter: bool) -> "Steering":
        rate = (_IN_IMITATION if imitates else _IN_RL).first_rate
        return cls(rate * (LORA_LR_FACTOR if has_adapter else 1), imitates)

    @property
    def aims(self) -> _Aims:
        return _IN_IMITATION if self.imitates else _IN_RL

    def is_due(self, *, steers: bool) -> bool:
        """Return whether to measure the next update. A fixed rate is measured once."""
        if not steers:
            return self.updates == _SEARCHING_UPDATES - 2
        return self.updates < _SEARCHING_UPDATES or self.updates % _UPDATES_BETWEEN_MEASUREMENTS == 0

    def is_barely(self, change: float) -> bool:
        return change < _BARELY * self.aims.target

    def after(self, change: float | None) -> "Steering":
        """Return the state after an update that changed the policy by so much, or that was not measured."""
        rate, updates = self.rate * (1 if change is None else self._correction(change)), self.updates + 1
        ceiling = rate if updates == _SEARCHING_UPDATES else self.ceiling
        if ceiling:
            rate = min(
                rate, ceiling / math.sqrt(1 + (updates - _SEARCHING_UPDATES) / self.aims.decay_updates)
            )
        return replace(self, rate=rate, updates=updates, ceiling=ceiling)

    def _correction(self, change: float) -> float:
        # The change is about proportional to the rate, but one measurement of it is noisy.
        ratio = self.aims.target / max(change, 1e-9)
        if self.updates < _FULL_CORRECTIONS:
            return min(max(ratio, 0.25), 4)
        return min(max(math.sqrt(ratio), 0.25), 1.5)


def to_measure(terms: Sequence[Term]) -> dict[Continuation, list[float]]:
    """Return some of the terms' tokens, each with the sampler's log-probabilities if it has them."""
    if not any(term.matters for term in terms):
        return {}
    distinct = {
        Continuation(
            term.context or term.rollout.prompt_ids, term.rollout.ids, term.rollout.by_policy
        ): term.sampled
        for term in terms
        if term.rollout.length
    }
    return dict(islice(distinct.items(), min(max(2, round(_SHARE_MEASURED * len(distinct))), _MOST_MEASURED)))


def logprob_change(before: Logprobs, after: Logprobs, sampled: Mapping[Continuation, list[float]]) -> float:
    """Return the root mean square change, over the log-probabilities' own root mean square within ½ and 2.

    In bfloat16 much of a small change is only rounding. The gap to the `sampled` figures tells how much.
    """
    old, new = (torch.cat([each[key] for key in before]).double() for each in (before, after))
    gaps = [before[key] - torch.tensor(values) for key, values in sampled.items() if values]
    squared, rounding = (new - old).square().mean(), torch.cat(gaps).square().mean() if gaps else 0
    squared = torch.maximum(squared - rounding, squared / 9)
    return float((squared / old.square().mean().clamp(0.25, 4)).sqrt().nan_to_num(1e9))
