"""What a reward is."""

from collections.abc import Sequence
from typing import Protocol

from offleash.records.rollout import Group, Rollout
from offleash.tasks.verifiers.base import Attempt


class Reward(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def weight(self) -> float: ...

    def score(self, groups: Sequence[Group]) -> list[float | None]:
        """For each rollout, group after group, a number or None for "cannot score"."""


def attempt_of(rollout: Rollout) -> Attempt:
    return Attempt(rollout.problem, rollout.text, rollout.ids, rollout.in_reasoning, rollout.truncated)
