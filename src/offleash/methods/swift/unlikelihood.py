"""Swift's fine-tuning loss lowers the probability of markers where overthinking begins."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from offleash.engine.terms import Loss, Scores, TokenMetrics, TokenQuery

if TYPE_CHECKING:
    from torch import Tensor

    from offleash.engine.spellings import Spellings

_NEARLY_ONE = 1 - 1e-6


@dataclass(frozen=True)
class Unlikelihood(Loss):
    """The loss is −w·ln π for each token, plus −strength·ln(1 − p(markers)) at each of the `places`."""

    strength: float
    markers: Spellings
    places: tuple[int, ...]

    def watches(self, ids: Sequence[int]) -> tuple[TokenQuery, ...]:
        """Watch for each marker at the token that would complete it, since a marker may have several tokens."""
        watched: defaultdict[int, set[int]] = defaultdict(set)
        for place in self.places:
            for marker in self.markers:
                end = place + len(marker) - 1
                if end < len(ids) and tuple(ids[place:end]) == marker[:-1]:
                    watched[end].add(marker[-1])
        return tuple(TokenQuery(place, tuple(sorted(tokens))) for place, tokens in sorted(watched.items()))

    def __call__(self, scores: Scores, weights: Tensor) -> tuple[Tensor, TokenMetrics]:
        losses = -weights * scores.current
        if scores.watched is None:
            return losses, {}
        # Rounding may take the sum past 1. It is brought back without losing its gradient.
        mass = (scores.watched - scores.watched.detach().clamp(min=0)).exp()
        avoiding = -self.strength * (-_NEARLY_ONE * mass).log1p().sum()
        return losses + avoiding / len(losses), {"marker_probability": mass}
