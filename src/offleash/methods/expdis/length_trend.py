"""A mean over few tokens lies further from the usual than a mean over many, so short completions look novel.

The trend is the least-squares line of novelty against 1/length. Taking it out leaves what length does not explain.
"""

import math
from typing import NamedTuple

from torch import Tensor

_DECAY = 0.5
"""A step's completions count this much less with each later step, since novelty shrinks as it is learned."""
_ROUNDING = 1e-24
"""A smaller sum of squares is that of equal values."""


class LengthTrend(NamedTuple):
    """Sums over completions, each measured from the mean of its own batch."""

    products: float = 0.0
    """Of novelty and 1/length."""
    squares: float = 0.0
    """Of 1/length."""

    def including(self, novelty: Tensor, lengths: Tensor) -> "LengthTrend":
        shortness = _centred(1 / lengths.double())
        return LengthTrend(
            self.products + float(shortness @ _centred(novelty.double())),
            self.squares + float(shortness @ shortness),
        )

    def faded(self) -> "LengthTrend":
        return LengthTrend(_DECAY * self.products, _DECAY * self.squares)

    def removed_from(self, novelty: Tensor, lengths: Tensor) -> Tensor:
        """Return the novelty that each completion would have at the batch's mean of 1/length."""
        slope = self.products / self.squares if self.squares > _ROUNDING else 0.0
        # A bonus below 0 could rank a correct answer under a wrong one.
        return (novelty - slope * _centred(1 / lengths.double())).clamp(min=0)


def length_correlation(novelty: Tensor, lengths: Tensor) -> float | None:
    """Return Pearson's r of novelty with 1/length, or None if either is constant or two points would make it ±1."""
    deviations, shortness = _centred(novelty.double()), _centred(1 / lengths.double())
    squares = float(deviations @ deviations), float(shortness @ shortness)
    if len(set(zip(novelty.tolist(), lengths.tolist(), strict=True))) < 3 or min(squares) <= _ROUNDING:
        return None
    return float(deviations @ shortness) / math.sqrt(math.prod(squares))


def _centred(values: Tensor) -> Tensor:
    return values - values.mean()
