"""Measuring how far a step moves the policy, and steering `--lr auto` by that.

The first updates search for the rate at which a step changes the policy by a target. That rate is a ceiling from then
on: later steps seem small when little is left to learn, and a rate that rose to make up for it would break the policy.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from random import Random
from typing import NamedTuple

import torch

from offleash.engine.packing import Continuation
from offleash.engine.passes import Logprobs
from offleash.engine.terms import Term

LORA_LR_FACTOR = 10
"""An adapter's default or first learning rate is this multiple of that for all weights."""
_FIRST_RATE = 2e-6
_HIGHEST_RATE_TIMES_WIDTH = 0.12
"""Adam moves every weight alike, so a layer's output moves by the rate times its width."""
_SEARCHING_UPDATES, _FULL_CORRECTIONS, _MEASURED_AT_A_FIXED_RATE = 10, 3, 6
# A measurement takes two more forward passes, so it is made seldom, and on a part of the step.
_SHARE_MEASURED, _MOST_MEASURED = 0.25, 64
_RANDOM_TEXTS, _RANDOM_TOKENS, _RANDOM_VOCABULARY = 2, 48, 5000
_LARGEST_FALL = 0.25


class _Aims(NamedTuple):
    target: float
    decay_updates: int
    """At an age of n times this, the ceiling is divided by √(1 + n). No end need be known for that."""
    measured_every: int
    barely: float
    """A fixed rate that changes the step's own tokens by less is worth a note."""


_IN_RL, _IN_IMITATION = _Aims(0.045, 100, 4, 0.012), _Aims(0.035, 10, 8, 0.05)


@dataclass(frozen=True)
class Steering:
    """The state of `--lr auto` within a stage. With a fixed rate, only `updates` counts."""

    rate: float
    imitates: bool
    updates: int = 0
    """Steps that have changed the weights."""
    ceiling: float | None = None
    """The rate that the search found."""
    rounding: float = 0.0
    """Imitation has no sampler to tell how much change is only rounding. Its first, tiny update does."""
    first_loss: float = 0.0
    """The mean over the search."""
    age: float = 0.0
    """Updates since the search. In imitation each counts by the share of `first_loss` that is left: a loss that
    stays is noise, which only a falling rate averages out, while one that vanishes does no harm at a high rate."""
    highest: float = 1.0
    """Where rounding hides what the steps do, the search would go on until it broke the model."""

    @classmethod
    def first(cls, *, imitates: bool, has_adapter: bool, width: int) -> "Steering":
        factor = LORA_LR_FACTOR if has_adapter else 1
        return cls(_FIRST_RATE * factor, imitates, highest=factor * _HIGHEST_RATE_TIMES_WIDTH / width)

    @property
    def aims(self) -> _Aims:
        return _IN_IMITATION if self.imitates else _IN_RL

    def measurement(self, terms: Sequence[Term], *, steers: bool) -> "Measurement | None":
        if not (self.is_due(steers=steers) and any(term.matters for term in terms)):
            return None
        random = _random_texts(terms, self.updates) if self.imitates and steers else []
        return Measurement(_some_rollouts(terms), random)

    def is_due(self, *, steers: bool) -> bool:
        """A fixed rate is measured once."""
        if not steers:
            return self.updates == _MEASURED_AT_A_FIXED_RATE
        return self.updates < _SEARCHING_UPDATES or self.updates % self.aims.measured_every == 0

    def after(self, change: float | None, loss: float = 1) -> "Steering":
        """Return the state after an update that changed the policy by so much, or that was not measured."""
        rounding = (change or 0) if self.imitates and not self.updates else self.rounding
        rate = self.rate if change is None else self.rate * self._correction(_beyond(change, rounding))
        rate = min(rate, self.highest)
        state = replace(self, rate=rate, updates=self.updates + 1, rounding=rounding)
        if self.ceiling is None:
            ceiling = rate if state.updates == _SEARCHING_UPDATES else None
            return replace(state, ceiling=ceiling, first_loss=self.first_loss + loss / _SEARCHING_UPDATES)
        age = self.age + (loss / self.first_loss if self.imitates and 0 <= loss < self.first_loss else 1)
        decay = math.sqrt(1 + age / self.aims.decay_updates)
        return replace(state, rate=min(rate, self.ceiling / decay), age=age)

    def _correction(self, change: float) -> float:
        # The change is about proportional to the rate, but one measurement of it is noisy.
        ratio = self.aims.target / max(change, 1e-9)
        if self.updates < _FULL_CORRECTIONS:
            return min(max(ratio, 0.25), 4)
        # Once the search is over, only a step of twice the target lowers the rate.
        return min(max(math.sqrt(ratio if self.ceiling is None else 2 * ratio), 0.25), 1.7)


@dataclass(frozen=True)
class Measurement:
    """The tokens to score before and after an update."""

    own: Mapping[Continuation, list[float]]
    """Some of the step's rollouts, each with the sampler's log-probabilities if it has them."""
    random: Sequence[Continuation]

    @property
    def tokens(self) -> list[Continuation]:
        return [*self.own, *self.random]

    def change(self, before: Logprobs, after: Logprobs, *, same_weights_sampled: bool) -> float:
        if not self.random:
            return logprob_change(before, after, self.own if same_weights_sampled else {})
        # A demonstration that gains much was only easy to learn. One that loses much shows a step that overshot.
        falls = torch.cat([after[key] - before[key] for key in self.own]).clamp(max=0)
        drift = logprob_change({key: before[key] for key in self.random}, after, {})
        return max(drift, _rms(falls) * _IN_IMITATION.target / _LARGEST_FALL)


def _some_rollouts(terms: Sequence[Term]) -> dict[Continuation, list[float]]:
    distinct = {
        Continuation.of(term.rollout, term.context): term.sampled for term in terms if term.rollout.length
    }
    return dict(islice(distinct.items(), min(max(2, round(_SHARE_MEASURED * len(distinct))), _MOST_MEASURED)))


def _random_texts(terms: Sequence[Term], seed: int) -> list[Continuation]:
    """No id is above the step's highest, so the model has them all."""
    first = terms[0].rollout.prompt_ids
    highest = max(max((*term.rollout.prompt_ids, *term.rollout.ids)) for term in terms)
    random, vocabulary = Random(seed), range(min(highest + 1, _RANDOM_VOCABULARY))
    texts = (tuple(random.choices(vocabulary, k=_RANDOM_TOKENS)) for _ in range(_RANDOM_TEXTS))
    return [Continuation(first[:1], ids, (True,) * len(ids)) for ids in texts]


def logprob_change(before: Logprobs, after: Logprobs, sampled: Mapping[Continuation, list[float]]) -> float:
    """Return the root mean square change, over the log-probabilities' own root mean square held within 1 and 2.

    In bfloat16 much of a small change is only rounding. The gap to the `sampled` figures tells how much.
    """
    old, new = (torch.cat([each[key] for key in before]) for each in (before, after))
    gaps = [before[key] - torch.tensor(values) for key, values in sampled.items() if values]
    change, rounding = _rms(new - old), _rms(torch.cat(gaps)) if gaps else 0
    change = max(_beyond(change, rounding), change / 3)  # The gap is only a rough estimate.
    return change / min(max(_rms(old), 1), 2)


def _rms(values: torch.Tensor) -> float:
    return float(values.double().square().mean().sqrt().nan_to_num(1e9, 1e9))


def _beyond(change: float, rounding: float) -> float:
    return math.sqrt(max(change**2 - rounding**2, 0))
