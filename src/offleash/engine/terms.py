"""Terms, the optimiser's only input, and the losses that they can carry.

An optimiser step minimises the sum of its terms' losses over the sum of their sizes.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from offleash.engine.packing import Watch
from offleash.engine.spellings import Spellings
from offleash.records.rollout import Rollout

# Bounds a log-ratio before its exponential, which would overflow float32 near 88.
_LARGEST_LOG_RATIO = 20.0
_NEARLY_ONE = 1 - 1e-6


@dataclass(frozen=True)
class Scores:
    """Log-probabilities of one rollout's own tokens."""

    current: Tensor
    old: Tensor
    """Under the weights that this batch of rollouts started from."""
    reference: Tensor | None = None
    watched: Tensor | None = None
    """For each set of tokens that the loss watches, the logarithm of their probability together."""

    @classmethod
    def of(cls, values: Tensor, tokens: int, old: Tensor | None, reference: Tensor | None) -> "Scores":
        """From what a policy gives for a continuation with that many scored tokens."""
        current, watched = (values, None) if len(values) == tokens else (values[:tokens], values[tokens:])
        old, reference = (
            None if each is None else each[:tokens].to(values.device) for each in (old, reference)
        )
        return cls(current, current.detach() if old is None else old, reference, watched)

    @property
    def log_ratio(self) -> Tensor:
        return _bounded(self.current - self.old)


Readings = dict[str, Tensor]
"""A value for each token, by the name of the metric that averages them."""


class Loss(ABC):
    needs_old: ClassVar[bool] = False
    needs_reference: ClassVar[bool] = False

    @abstractmethod
    def __call__(self, scores: Scores, weights: Tensor) -> tuple[Tensor, Readings]:
        """The loss of each token."""

    def watches(self, ids: Sequence[int]) -> tuple[Watch, ...]:
        """What it needs to know beyond the probabilities of these, the rollout's own tokens."""
        return ()


@dataclass(frozen=True)
class Term:
    rollout: Rollout
    loss: Loss
    weight: float | tuple[float, ...]
    """One for all of the rollout's own tokens, or one for each."""
    size: float
    """What it adds to the step's denominator, even where its weight is 0."""
    context: tuple[int, ...] | None = None
    """A prompt to score it after, in place of the one it was sampled from."""

    @property
    def matters(self) -> bool:
        return any(self.weight) if isinstance(self.weight, tuple) else self.weight != 0

    @property
    def sampled(self) -> list[float]:
        """The sampler's log-probabilities, where the term stands for a draw from the policy being trained."""
        return self.rollout.logprobs if self.context is None and self.rollout.copy_of is None else []

    def evaluate(self, scores: Scores, importance_cap: float | None) -> tuple[Tensor, Readings]:
        """Its loss. With a cap, each token's is multiplied by min(π_old/π_sampler, cap)."""
        losses, readings = self.loss(scores, scores.current.new_tensor(self.weight))
        if (importance_cap or self.loss.needs_old) and (sampled := self.sampled):
            gap = scores.old - scores.old.new_tensor(sampled)
            readings["sampling/sampling_logp_difference/mean"] = gap.abs()
            if importance_cap:
                ratio = _bounded(gap).exp().clamp(max=importance_cap)
                readings["sampling/importance_sampling_ratio/mean"] = ratio
                losses = losses * ratio
        return losses.sum(), readings


@dataclass(frozen=True)
class LogLikelihood(Loss):
    """−w·ln π"""

    def __call__(self, scores: Scores, weights: Tensor) -> tuple[Tensor, Readings]:
        return -weights * scores.current, {}


@dataclass(frozen=True)
class Unlikelihood(Loss):
    """−w·ln π, and −strength·ln(1 − p(markers)) at each of some places."""

    strength: float
    markers: Spellings
    places: tuple[int, ...]

    def watches(self, ids: Sequence[int]) -> tuple[Watch, ...]:
        """A marker of several tokens that starts at a place is watched for at the token that would complete it."""
        watched: defaultdict[int, set[int]] = defaultdict(set)
        for place in self.places:
            for marker in self.markers:
                end = place + len(marker) - 1
                if end < len(ids) and tuple(ids[place:end]) == marker[:-1]:
                    watched[end].add(marker[-1])
        return tuple(Watch(place, tuple(sorted(tokens))) for place, tokens in sorted(watched.items()))

    def __call__(self, scores: Scores, weights: Tensor) -> tuple[Tensor, Readings]:
        losses = -weights * scores.current
        if scores.watched is None:
            return losses, {}
        # Rounding may take the sum past 1. It is brought back without losing its gradient.
        mass = (scores.watched - scores.watched.detach().clamp(min=0)).exp()
        avoiding = -self.strength * torch.log1p(-_NEARLY_ONE * mass).sum()
        return losses + avoiding / len(losses), {"marker_probability": mass}


@dataclass(frozen=True)
class Clipped(Loss):
    """PPO: −min(r·w, clip(r, 1 − low, 1 + high)·w)"""

    low: float
    high: float
    needs_old = True

    def ratio(self, scores: Scores) -> Tensor:
        return scores.log_ratio.exp()

    def __call__(self, scores: Scores, weights: Tensor) -> tuple[Tensor, Readings]:
        ratio = self.ratio(scores)
        below, above = (ratio < 1 - self.low) & (weights < 0), (ratio > 1 + self.high) & (weights > 0)
        readings = {
            "clip_ratio/low_mean": below,
            "clip_ratio/high_mean": above,
            "clip_ratio/region_mean": below | above,
        }
        return -torch.minimum(ratio * weights, ratio.clamp(1 - self.low, 1 + self.high) * weights), readings


@dataclass(frozen=True)
class SequenceClipped(Clipped):
    """PPO on one ratio for the whole sequence: the geometric mean of its tokens' ratios."""

    def ratio(self, scores: Scores) -> Tensor:
        return scores.log_ratio.mean().exp().expand_as(scores.current)


@dataclass(frozen=True)
class CappedImportance(Loss):
    """−stopgrad(min(r, 1 + high))·w·ln π. No token loses its gradient to the cap."""

    high: float
    needs_old = True

    def __call__(self, scores: Scores, weights: Tensor) -> tuple[Tensor, Readings]:
        ratio = scores.log_ratio.detach().exp()
        readings = {"cispo_clip_ratio": (ratio > 1 + self.high) & (weights > 0)}
        return -ratio.clamp(max=1 + self.high) * weights * scores.current, readings


@dataclass(frozen=True)
class ReferenceKL(Loss):
    """w·(u − ln u − 1), with u = π_ref/π"""

    needs_reference = True

    def __call__(self, scores: Scores, weights: Tensor) -> tuple[Tensor, Readings]:
        assert scores.reference is not None
        log_u = _bounded(scores.reference - scores.current)
        divergence = log_u.expm1() - log_u
        return weights * divergence, {"kl": divergence}


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=_LARGEST_LOG_RATIO)
