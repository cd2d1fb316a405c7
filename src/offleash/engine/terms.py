"""Terms, which are the optimiser's only input, and the losses that several methods share.

An optimiser step minimises the sum of its terms' losses over the sum of their sizes. Losses use only the methods of
their tensors, so that a recipe can be imported without torch.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from offleash.records.rollout import Rollout

if TYPE_CHECKING:
    from torch import Tensor

# A log-ratio is bounded before its exponential, which would overflow float32 near 88.
_LARGEST_LOG_RATIO = 20.0


class TokenQuery(NamedTuple):
    """A loss's request for the total probability of some tokens, at one position of a rollout."""

    place: int
    tokens: tuple[int, ...]


class TopTokens(NamedTuple):
    """A model's likeliest tokens at each place of a rollout. Both tensors are [places, tokens]."""

    ids: Tensor
    logprobs: Tensor


@dataclass(frozen=True)
class Scores:
    """What a `Loss` is given: the log-probabilities of the tokens that the policy generated in one rollout.

    `current` has one for each such token, and carries the gradient. `old` and `reference` are constants of the same
    shape, and `log_ratio` is ln(π/π_old).

    Example:
        @dataclass(frozen=True)
        class Unclipped(Loss):
            needs_old = True

            def __call__(self, scores: Scores, weights):
                return -weights * scores.log_ratio.exp(), {}
    """

    current: Tensor
    old: Tensor
    """Under the weights as they were before this batch of rollouts was trained on."""
    reference: Tensor | None = None
    watched: Tensor | None = None
    """The logarithm of the total probability of each `TokenQuery` that the loss asked for."""
    candidates: Tensor | None = None
    """The log-probabilities of the loss's candidates, as [tokens, candidates]."""

    @classmethod
    def of(
        cls, values: Tensor, tokens: int, watches: int, old: Tensor | None, reference: Tensor | None
    ) -> Scores:
        """Split a policy's output into the scores of that many tokens, that many watches, and any candidates."""
        end = tokens + watches
        current = values if len(values) == tokens else values[:tokens]
        watched = values[tokens:end] if watches else None
        candidates = values[end:].view(tokens, -1) if len(values) > end else None
        old, reference = (
            None if each is None else each[:tokens].to(values.device) for each in (old, reference)
        )
        return cls(current, current.detach() if old is None else old, reference, watched, candidates)

    @property
    def log_ratio(self) -> Tensor:
        return _bounded(self.current - self.old)


TokenMetrics = dict[str, "Tensor"]
"""A value for each token, under the name of the metric that averages them."""


class Loss(ABC):
    """The loss of each token. Subclass it as a frozen dataclass, and override `__call__`.

    Set `needs_old` if it reads `scores.old` or `scores.log_ratio`. For `scores.reference`, set `needs_reference`
    here and on the stage. The rollout log stores the class name and the fields, but `trace` replays only built-in
    losses.

    Example:
        @dataclass(frozen=True)
        class Focal(Loss):
            gamma: float

            def __call__(self, scores, weights):
                doubt = 1 - scores.current.detach().exp()
                return -weights * doubt**self.gamma * scores.current, {"doubt": doubt}
    """

    needs_old: ClassVar[bool] = False
    needs_reference: ClassVar[bool] = False

    @abstractmethod
    def __call__(self, scores: Scores, weights: Tensor) -> tuple[Tensor, TokenMetrics]:
        """Return the loss of each token, and any values for the metrics."""

    def watches(self, ids: Sequence[int]) -> tuple[TokenQuery, ...]:
        """Return the probabilities that the loss needs besides those of the rollout's own tokens, `ids`."""
        return ()

    def candidates(self) -> tuple[tuple[int, ...], ...]:
        """Return other tokens whose log-probabilities the loss needs, equally many at each of the rollout's own."""
        return ()

    def logged_fields(self) -> dict[str, Any]:
        """Return the fields that the rollout log stores, from which a replay makes the loss again."""
        return vars(self)


@dataclass(frozen=True, eq=False)
class TopTokenLoss(Loss):
    """A loss against the `count` likeliest tokens of the stage's moving average, which reads `prompt` first.

    The optimiser fills in `teacher`, and so does a replay. In the log it would take a hundred times the room.
    """

    prompt: tuple[int, ...]
    count: int
    teacher: TopTokens | None = None

    @cached_property
    def _ids(self) -> tuple[tuple[int, ...], ...]:
        assert self.teacher
        return tuple(map(tuple, self.teacher.ids.tolist()))

    def candidates(self) -> tuple[tuple[int, ...], ...]:
        return self._ids

    def logged_fields(self) -> dict[str, Any]:
        return {"prompt": self.prompt, "count": self.count}


@dataclass(frozen=True)
class Term:
    """One loss on one rollout. An objective returns a list of terms, and a rollout may have several or none.

    An optimiser step minimises the sum of its terms' losses over the sum of their sizes, so `size` chooses the
    mean.

    Example:
        over_tokens = Term(rollout, LogLikelihood(), weight=advantage, size=rollout.length)
        over_rollouts = Term(rollout, LogLikelihood(), weight=advantage / rollout.length, size=1)
    """

    rollout: Rollout
    loss: Loss
    weight: float | tuple[float, ...]
    """One for all of the rollout's own tokens, or one for each."""
    size: float
    """Added to the step's denominator, even where the weight is 0."""
    context: tuple[int, ...] | None = None
    """The rollout is scored after this prompt, in place of the one that it was sampled from."""

    @property
    def matters(self) -> bool:
        return any(self.weight) if isinstance(self.weight, tuple) else self.weight != 0

    @property
    def sampled(self) -> list[float]:
        """Return the sampler's log-probabilities, if the term stands for a sample of the policy being trained."""
        return self.rollout.logprobs if self.context is None and self.rollout.copy_of is None else []

    def evaluate(self, scores: Scores, importance_cap: float | None) -> tuple[Tensor, TokenMetrics]:
        """Return the term's loss. With a cap, each token's loss is multiplied by min(π_old/π_sampler, cap)."""
        losses, token_metrics = self.loss(scores, scores.current.new_tensor(self.weight))
        if (importance_cap or self.loss.needs_old) and (sampled := self.sampled):
            gap = scores.old - scores.old.new_tensor(sampled)
            token_metrics["sampling/sampling_logp_difference/mean"] = gap.abs()
            if importance_cap:
                ratio = _bounded(gap).exp().clamp(max=importance_cap)
                token_metrics["sampling/importance_sampling_ratio/mean"] = ratio
                losses = losses * ratio
        return losses.sum(), token_metrics


@dataclass(frozen=True)
class LogLikelihood(Loss):
    """−w·ln π for each token: fine-tuning at a weight of 1, and REINFORCE with an advantage as the weight.

    Example:
        def objective(groups):
            right = [rollout for group in groups for rollout in group if rollout.correct]
            return [Term(rollout, LogLikelihood(), weight=1, size=rollout.length) for rollout in right]
    """

    def __call__(self, scores: Scores, weights: Tensor) -> tuple[Tensor, TokenMetrics]:
        return -weights * scores.current, {}


@dataclass(frozen=True)
class Clipped(Loss):
    """PPO's loss for each token: −min(r·w, clip(r, 1 − low, 1 + high)·w), with r = π/π_old.

    The clip acts only where a batch gets several optimiser steps, as with `--minibatches` or `--passes`. Override
    `ratio` for another r.

    Example:
        def objective(groups):
            return [
                Term(rollout, Clipped(low=0.2, high=0.28), weight=advantage, size=rollout.length)
                for rollout, advantage in advantages(groups, by_std=True)
            ]
    """

    low: float
    high: float
    needs_old = True

    def ratio(self, scores: Scores) -> Tensor:
        return scores.log_ratio.exp()

    def __call__(self, scores: Scores, weights: Tensor) -> tuple[Tensor, TokenMetrics]:
        ratio = self.ratio(scores)
        below, above = (ratio < 1 - self.low) & (weights < 0), (ratio > 1 + self.high) & (weights > 0)
        token_metrics = {
            "clip_ratio/low_mean": below,
            "clip_ratio/high_mean": above,
            "clip_ratio/region_mean": below | above,
        }
        clipped = ratio.clamp(1 - self.low, 1 + self.high)
        return -(ratio * weights).minimum(clipped * weights), token_metrics


@dataclass(frozen=True)
class ReferenceKL(Loss):
    """The loss of a token is w·(u − ln u − 1), with u = π_ref/π."""

    needs_reference = True

    def __call__(self, scores: Scores, weights: Tensor) -> tuple[Tensor, TokenMetrics]:
        assert scores.reference is not None
        log_u = _bounded(scores.reference - scores.current)
        divergence = log_u.expm1() - log_u
        return weights * divergence, {"kl": divergence}


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=_LARGEST_LOG_RATIO)
