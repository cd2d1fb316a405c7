"""Turning a user's function into a weighted reward."""

from collections.abc import Sequence
from dataclasses import dataclass

from offleash.grading.verifiers.functions import Score, UserFunction
from offleash.records.rollout import Group
from offleash.training.rewards.base import attempt_of


@dataclass(frozen=True)
class FunctionReward:
    function: UserFunction
    weight: float = 1.0

    @property
    def name(self) -> str:
        return self.function.name

    def score(self, groups: Sequence[Group]) -> list[float | None]:
        return [score.value for score in self.results(groups)]

    def results(self, groups: Sequence[Group]) -> list[Score]:
        return self.function([attempt_of(rollout) for group in groups for rollout in group])
