"""pass@k with its uncertainty, and the test of accuracy. Problems, not samples, are the independent units."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from offleash.audits.support import FINDABLE, LEVEL, Counts, Floats, log_choose, mcnemar


def pass_rates(samples: Counts, correct: Counts, k: int) -> Floats:
    """Each problem's pass@k, from all of its samples."""
    if k == 1:
        return correct / samples
    return np.abs(np.expm1(log_choose(samples - correct, k) - log_choose(samples, k)))


def interval(rates: Floats) -> tuple[float, float]:
    """Wilson's 95% interval of the mean, at the number of coin flips that would vary as much as these rates."""
    mean, count = float(rates.mean()), len(rates)
    variance = float(rates.var(ddof=1)) if count > 1 else 0.0
    flips = count * mean * (1 - mean) / variance if variance > 1e-12 else count
    z = float(special.ndtri(1 - LEVEL / 2))
    reach = z * math.sqrt(mean * (1 - mean) / flips + (z / flips / 2) ** 2)
    low, high = ((mean + z**2 / flips / 2 + sign * reach) / (1 + z**2 / flips) for sign in (-1, 1))
    return max(0.0, min(low, mean)), min(1.0, max(high, mean))


@dataclass(frozen=True)
class AccuracyTest:
    change: float
    """Of pass@1."""
    interval: tuple[float, float] | None
    p_value: float
    problems_needed: int | None
    """To find a change like the one seen."""
    samples_needed: int | None
    """For each problem, to find it on these problems. None where no number would do."""


def accuracy_test(base: tuple[Counts, Counts], trained: tuple[Counts, Counts]) -> AccuracyTest:
    """A paired t-test, from each side's samples and successes. With one sample a problem, McNemar's exact test."""
    before, after = pass_rates(*base, 1), pass_rates(*trained, 1)
    changes, count = after - before, len(before)
    change = float(changes.mean())
    if count < 2:
        return AccuracyTest(change, None, 1.0, None, None)
    variance = float(changes.var(ddof=1))
    error = math.sqrt(variance / count)
    if (np.isin(changes, (-1, 0, 1))).all():
        p_value = mcnemar(int((changes > 0).sum()), int((changes < 0).sum()))
    else:
        by_t = 2 * float(special.stdtr(count - 1, -abs(change) / error)) if error else 0.0
        # However alike the changes are, few of them could all point one way by chance.
        p_value = min(1.0, max(by_t, 2.0 ** (1 - int(np.count_nonzero(changes)))))
    reach = float(special.stdtrit(count - 1, 1 - LEVEL / 2)) * error
    span = (max(-1.0, change - reach), min(1.0, change + reach)) if error > 1e-12 else None
    if abs(change) < 1e-12:
        return AccuracyTest(0.0, span, p_value, None, None)

    affordable = count * (change / FINDABLE) ** 2
    problems = max(6, math.ceil(count * variance / affordable))
    k, samples = int(min(base[0].min(), trained[0].min())), None
    if k > 1:
        from_sampling = float(
            (before * (1 - before) / (base[0] - 1) + after * (1 - after) / (trained[0] - 1)).mean()
        )
        room = affordable - max(0.0, variance - from_sampling)
        samples = math.ceil(k * from_sampling / room) if room > 0 and count >= 6 else None
    return AccuracyTest(change, span, p_value, problems, samples)
