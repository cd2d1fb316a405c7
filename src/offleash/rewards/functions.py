"""A user's function as a weighted reward."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from offleash.errors import OffleashError
from offleash.records.rollout import Group
from offleash.rewards.base import attempt_of
from offleash.tasks.verifiers.functions import UserFunction


@dataclass(frozen=True)
class FunctionReward:
    function: UserFunction
    weight: float = 1.0

    @property
    def name(self) -> str:
        return self.function.name

    def score(self, groups: Sequence[Group]) -> list[float | None]:
        return [
            score.value
            for score in self.function([attempt_of(rollout) for group in groups for rollout in group])
        ]


def function_reward(choice: Any) -> FunctionReward:
    """From `FILE.py:FUNCTION[=WEIGHT]`, a function, or either of those paired with a weight."""
    function, weight = choice, 1.0
    if isinstance(choice, list | tuple) and len(choice) == 2:
        function, weight = choice
    elif isinstance(choice, str) and "=" in choice.rpartition(".py")[2]:
        function, _, weight = choice.rpartition("=")  # type: ignore[assignment]
    try:
        weight = float(weight)
    except (TypeError, ValueError):
        weight = math.nan
    if not math.isfinite(weight) or not (isinstance(function, str) or callable(function)):
        raise OffleashError(f"--reward cannot be {choice!r}. Give FILE.py:FUNCTION, or FILE.py:FUNCTION=0.5.")
    return FunctionReward(UserFunction(function), weight)
