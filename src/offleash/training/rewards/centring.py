"""Comparing a group's rewards with their mean."""

import statistics
from collections.abc import Iterable, Sequence

_STD_FLOOR = 1e-4  # As in TRL.
_ROUNDING = 1e-12


def varies(rewards: Iterable[float | None]) -> bool:
    """Return whether the known rewards differ by more than rounding, as 0.1 + 0.2 and 0.3 do not."""
    known = [reward for reward in rewards if reward is not None]
    return bool(known) and max(known) - min(known) > _ROUNDING * max(1, *map(abs, known))


def centred(rewards: Sequence[float], *, by_std: bool) -> list[float]:
    """Return each reward minus their mean, and over their std if asked. Equal rewards give exact zeros."""
    if not varies(rewards):
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    scale = statistics.stdev(rewards) + _STD_FLOOR if by_std else 1.0
    return [(reward - mean) / scale for reward in rewards]
