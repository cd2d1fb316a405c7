"""A moving average of a learner's weights changes more slowly than they do, and so makes a steady teacher."""

import torch

from offleash.engine.learner import Learner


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
