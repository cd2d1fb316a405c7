"""Turning each `--reward` into a reward: a method's, or a user's function."""

import math
from typing import Any

from offleash.errors import OffleashError
from offleash.grading.verifiers.functions import UserFunction
from offleash.methods.base import NamedReward
from offleash.methods.registry import REWARDS
from offleash.settings import Settings
from offleash.training.rewards.base import Reward, RewardMaker
from offleash.training.rewards.functions import FunctionReward


def make_reward(choice: Any, settings: Settings) -> Reward | RewardMaker:
    """Take `NAME[=WEIGHT]`, `FILE.py:FUNCTION[=WEIGHT]`, a function, or a pair of one of those and a weight."""
    source, weight = _source_and_weight(choice)
    if math.isfinite(weight):
        if named := named_reward(choice):
            return named.build(settings.only(named.settings), weight)
        if callable(source) or (isinstance(source, str) and ".py" in source):
            return FunctionReward(UserFunction(source), weight)
    raise OffleashError(
        f"--reward cannot be {choice!r}. Give FILE.py:FUNCTION or one of {', '.join(REWARDS)}, "
        "and for a weight add =0.5."
    )


def named_reward(choice: Any) -> NamedReward | None:
    source, _ = _source_and_weight(choice)
    return REWARDS.get(source.lower()) if isinstance(source, str) else None


def _source_and_weight(choice: Any) -> tuple[Any, float]:
    source, weight = choice, "1"
    if isinstance(choice, list | tuple) and len(choice) == 2:
        source, weight = choice
    elif isinstance(choice, str) and "=" in choice.rpartition(".py")[2]:
        source, _, weight = choice.rpartition("=")
    try:
        return source, float(weight)
    except (TypeError, ValueError):
        return source, math.nan
