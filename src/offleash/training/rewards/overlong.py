"""DAPO's soft length limit, a reward that several recipes add."""

from collections.abc import Sequence
from dataclasses import dataclass

from offleash.records.rollout import Group


@dataclass(frozen=True)
class Overlong:
    """The score falls linearly from 0 to −1 over the last fifth of the length limit."""

    limit: int
    name: str = "overlong"
    weight: float = 1.0

    def score(self, groups: Sequence[Group]) -> list[float | None]:
        return [min(0.0, 4 - 5 * rollout.length / self.limit) for group in groups for rollout in group]
