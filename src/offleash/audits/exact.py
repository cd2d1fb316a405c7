"""Where each problem's chance of success is known, two models are compared here with no sampling noise.

The intervals are over problems, since the held-out ones stand for all others of their kind.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from offleash.audits.accuracy import t_test
from offleash.audits.support import Floats
from offleash.records.tally import EXACT_K, RARE, chance_within, doubling


@dataclass(frozen=True)
class ExactChange:
    """A mean over problems before and after training, and a paired t-test of its change."""

    before: float
    after: float
    interval: tuple[float, float]
    p_value: float


@dataclass(frozen=True)
class ExactComparison:
    pass_at_k: dict[int, ExactChange]
    rare_problems: int
    """Those that the base solves with a chance below 1 in 1,000."""
    rare: ExactChange | None
    """The change on those problems at the largest k, if there are at least two."""


def compare_exactly(chances: Sequence[tuple[float, float]]) -> ExactComparison:
    """Take the base's and the trained model's chance of success on each of two or more problems."""

    def change(pairs: Sequence[tuple[float, float]], k: int) -> ExactChange:
        before, after = np.array([[chance_within(k, chance) for chance in pair] for pair in pairs]).T
        return paired_change(before, after)

    rare = [pair for pair in chances if pair[0] < RARE]
    return ExactComparison(
        {k: change(chances, k) for k in doubling(EXACT_K)},
        len(rare),
        change(rare, EXACT_K) if len(rare) > 1 else None,
    )


def paired_change(before: Floats, after: Floats) -> ExactChange:
    """Compare two rates for each of two or more problems."""
    # Rounding alone moves a probability by more than nothing, and must not pass for a change.
    changes = np.where(np.abs(after - before) > 1e-4 * np.maximum(before, after), after - before, 0)
    p_value, interval = t_test(changes, float(changes.std(ddof=1)) / math.sqrt(len(changes)))
    return ExactChange(float(before.mean()), float(after.mean()), interval, p_value)
