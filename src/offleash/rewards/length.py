"""Penalties on length: DAPO's soft limit, and a plain one."""

from collections.abc import Sequence
from dataclasses import dataclass

from offleash.records.rollout import Group


@dataclass(frozen=True)
class Overlong:
    """Falls linearly from 0 to −1 over the last fifth of the length limit."""

    limit: int
    name: str = "overlong"
    weight: float = 1.0

    def score(self, groups: Sequence[Group]) -> list[float | None]:
        return [min(0.0, 4 - 5 * rollout.length / self.limit) for group in groups for rollout in group]


@dataclass(frozen=True)
class Length:
    """Minus the share of the length limit that a rollout used, whether it is right or wrong."""

    limit: int
    weight: float
    name: str = "length"

    def score(self, groups: Sequence[Group]) -> list[float | None]:
        return [-rollout.length / self.limit for group in groups for rollout in group]
