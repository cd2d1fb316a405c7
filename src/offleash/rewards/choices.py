"""What `--reward` may name: a built-in reward, or a user's function."""

import math
from typing import Any

from offleash.errors import OffleashError
from offleash.rewards.base import Reward, RewardMaker
from offleash.rewards.discriminator.reward import Discriminator
from offleash.rewards.functions import FunctionReward
from offleash.rewards.length import Length
from offleash.rewards.novelty import BONUSES, Novelty
from offleash.rewards.overthinking import Overthinking
from offleash.settings import TrainSettings
from offleash.tasks.verifiers.functions import UserFunction

_NOVELTIES = {"novelty": "rnd", **{f"novelty:{kind}": kind for kind in BONUSES}}


def make_reward(choice: Any, settings: TrainSettings) -> Reward | RewardMaker:
    """From `NAME[=WEIGHT]`, `FILE.py:FUNCTION[=WEIGHT]`, a function, or any of those paired with a weight."""
    source, weight = choice, 1.0
    if isinstance(choice, list | tuple) and len(choice) == 2:
        source, weight = choice
    elif isinstance(choice, str) and "=" in choice.rpartition(".py")[2]:
        source, _, weight = choice.rpartition("=")  # type: ignore[assignment]
    try:
        weight = float(weight)
    except (TypeError, ValueError):
        weight = math.nan
    if math.isfinite(weight):
        if isinstance(source, str) and source.lower() in _NOVELTIES:
            return Novelty(_NOVELTIES[source.lower()], weight)
        if isinstance(source, str) and source.lower() == "overthinking":
            return Overthinking.of(settings, weight)
        if isinstance(source, str) and source.lower() == "length":
            return Length(settings.max_new_tokens, weight)
        if isinstance(source, str) and source.lower() == "discriminator":
            return Discriminator(settings, weight)
        if callable(source) or (isinstance(source, str) and ".py" in source):
            return FunctionReward(UserFunction(source), weight)
    raise OffleashError(
        f"--reward cannot be {choice!r}. Give FILE.py:FUNCTION or one of {', '.join(_NOVELTIES)}, "
        f"discriminator, overthinking, length, "
        "and for a weight add =0.5."
    )
