"""Measuring how far a step moves the policy, and steering `--lr auto` by that.

The measure is the root mean square change of some of the step's log-probabilities, over their own root mean square
where that is above 1. A policy that is unsure of its tokens is thus allowed more change than one that is sure, and the
measure serves rollouts and demonstrations alike.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import torch

from offleash.engine.packing import Continuation
from offleash.engine.passes import Logprobs
from offleash.engine.terms import Term

_TARGET, _TARGET_IN_IMITATION = 0.045, 0.2
_FIRST_RATE, _FIRST_RATE_IN_IMITATION = 2e-6, 1e-5
LORA_LR_FACTOR = 10
"""An adapter's default or first learning rate is this multiple of that for all weights."""
_SEARCHING_UPDATES = 6
# A measurement takes two more forward passes, so it is made seldom, and on a part of the step.
_UPDATES_BETWEEN_MEASUREMENTS, _SHARE_MEASURED, _MOST_MEASURED = 4, 0.25, 64
# When little is left to learn, every step seems small. Without a ceiling the rate would rise until the policy broke.
_CEILING = 2.5
_BARELY = 0.3


@dataclass(frozen=True)
class Steering:
    """The state of `--lr auto` within a stage. With a fixed rate, only `updates` counts."""

    rate: float
    imitates: bool
    updates: int = 0
    """Steps that have changed the weights."""
    ceiling: float | None = None

    @classmethod
    def first(cls, *, imitates: bool, has_adapter: bool) -> "Steering":
        rate = _FIRST_RATE_IN_IMITATION if imitates else _FIRST_RATE
        return cls(rate * (LORA_LR_FACTOR if has_adapter else 1), imitates)

    @property
    def target(self) -> float:
        return _TARGET_IN_IMITATION if self.imitates else _TARGET

    def is_due(self, *, steers: bool) -> bool:
        """Return whether to measure the next update. A fixed rate is measured once."""
        if not steers:
            return self.updates == _SEARCHING_UPDATES
        return self.updates < _SEARCHING_UPDATES or self.updates % _UPDATES_BETWEEN_MEASUREMENTS == 0

    def is_barely(self, change: float) -> bool:
        return change < _BARELY * self.target

    def after(self, change: float | None) -> "Steering":
        """Return the state after an update that changed the policy by so much, or that was not measured."""
        rate, ceiling = self.rate, self.ceiling
        if change is not None:
            # The change is about proportional to the rate, but one measurement of it is noisy.
            ratio = self.target / max(change, 1e-9)
            if self.updates < _SEARCHING_UPDATES / 2 or ratio < 0.5:
                rate *= min(max(ratio, 0.25), 5)
            else:
                rate *= min(math.sqrt(ratio), 2 if ceiling is None else 1.3)
        if self.updates + 1 == _SEARCHING_UPDATES:
            ceiling = _CEILING * rate
        return replace(self, rate=min(rate, ceiling or rate), updates=self.updates + 1, ceiling=ceiling)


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
    """In bfloat16 much of a small change is only rounding. The gap to the `sampled` figures tells how much."""
    old, new = (torch.cat([each[key] for key in before]).double() for each in (before, after))
    gaps = [before[key] - torch.tensor(values) for key, values in sampled.items() if values]
    squared, rounding = (new - old).square().mean(), torch.cat(gaps).square().mean() if gaps else 0
    squared = torch.maximum(squared - rounding, squared / 9)
    return float((squared / old.square().mean().clamp(min=1)).sqrt().nan_to_num(1e9))
