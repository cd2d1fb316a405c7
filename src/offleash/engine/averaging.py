"""A moving average of a learner's weights changes more slowly than they do, and so makes a steady teacher."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from offleash.engine.learner import Learner
from offleash.engine.packing import Continuation
from offleash.engine.terms import Term, TopTokenLoss


class MovingAverage(Learner):
    """Scores tokens with float32 averages of another learner's trained weights, and is never trained itself."""

    def __init__(self, followed: Learner, rate: float) -> None:
        super().__init__(
            followed.placement.copy(), temperature=followed.temperature, batch_tokens=followed.batch_tokens
        )
        self._followed, self._rate = followed, rate

    @staticmethod
    def of(followed: Learner, rate: float) -> "MovingAverage":
        """Start an average at the learner's present weights, on every rank."""
        return followed.workers.first(followed, MovingAverage, [(rate,)] * followed.workers.count)

    def update(self) -> None:
        self.workers.all(self, MovingAverage._update)

    @torch.no_grad()
    def _update(self) -> None:
        for name, average in self.trained.items():
            average.lerp_(self._followed.trained[name], self._rate)
        self.placement.refresh()


def with_top_tokens(terms: Sequence[Term], average: Learner | None) -> list[Term]:
    """Return the terms, with the average's likeliest tokens in each loss that asks for them."""
    asking = {place: term.loss for place, term in enumerate(terms) if isinstance(term.loss, TopTokenLoss)}
    filled = list(terms)
    if asking:
        assert average
        read = [Continuation.of(terms[place].rollout, loss.prompt) for place, loss in asking.items()]
        tops = average.top_tokens(read, max(loss.count for loss in asking.values()))
        for (place, loss), top in zip(asking.items(), tops, strict=True):
            filled[place] = replace(terms[place], loss=replace(loss, teacher=top))
    return filled
