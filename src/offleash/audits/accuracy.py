"""Estimating pass@k and testing a change in accuracy. The independent units are problems."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from offleash.audits.support import DETECTABLE_Z, LEVEL, Counts, Floats, log_choose, mcnemar


def pass_rates(samples: Counts, correct: Counts, k: int) -> Floats:
    """Return each problem's pass@k, estimated from all of its samples."""
    if k == 1:
        return correct / samples
    return np.abs(np.expm1(log_choose(samples - correct, k) - log_choose(samples, k)))


def interval(rates: Floats) -> tuple[float, float]:
    """Return Wilson's 95% interval for the mean rate.

    Its effective sample size is the number of coin flips whose mean would vary as much as that of these
    rates.
    """
    mean, count = float(rates.mean()), len(rates)
    variance = float(rates.var(ddof=1)) if count > 1 else 0.0
    flips = count * mean * (1 - mean) / variance if variance > 1e-12 else count
    z = float(special.ndtri(1 - LEVEL / 2))
    half_width = z * math.sqrt(mean * (1 - mean) / flips + (z / flips / 2) ** 2)
    low, high = ((mean + z**2 / flips / 2 + sign * half_width) / (1 + z**2 / flips) for sign in (-1, 1))
    return max(0.0, min(low, mean)), min(1.0, max(high, mean))


@dataclass(frozen=True)
class AccuracyTest:
    change: float
    """In pass@1."""
    interval: tuple[float, float] | None
    p_value: float
    problems_needed: int | None
    """To detect a change of the observed size."""
    samples_needed: int | None
    """Per problem, to detect it on these problems. None if no number would do, or with too little data."""


def accuracy_test(base: tuple[Counts, Counts], trained: tuple[Counts, Counts]) -> AccuracyTest:
    """Run a paired t-test on each side's (samples, successes) per problem.

    If every change is -1, 0 or 1, as with one sample per problem, run McNemar's exact test instead.
    """
    before, after = pass_rates(*base, 1), pass_rates(*trained, 1)
    changes, count = after - before, len(before)
    change = float(changes.mean())
    if count < 2:
        return AccuracyTest(change, None, 1.0, None, None)
    variance = float(changes.var(ddof=1))
    error = math.sqrt(variance / count)
    p_value, bounds = t_test(changes, error)
    if np.isin(changes, (-1, 0, 1)).all():
        p_value = mcnemar(int((changes > 0).sum()), int((changes < 0).sum()))
    span = bounds if error > 1e-12 else None
    if abs(change) < 1e-12:
        return AccuracyTest(0.0, span, p_value, None, None)

    detectable_variance = count * (change / DETECTABLE_Z) ** 2
    problems = max(6, math.ceil(count * variance / detectable_variance))
    k, samples = int(min(base[0].min(), trained[0].min())), None
    if k > 1:
        from_sampling = float(
            (before * (1 - before) / (base[0] - 1) + after * (1 - after) / (trained[0] - 1)).mean()
        )
        room = detectable_variance - max(0.0, variance - from_sampling)
        samples = math.ceil(k * from_sampling / room) if room > 0 and count >= 6 else None
    return AccuracyTest(change, span, p_value, problems, samples)


def t_test(changes: Floats, error: float, bound: float = 1.0) -> tuple[float, tuple[float, float]]:
    """Return the p-value and the 95% interval of the mean change in some rates, given its standard error."""
    mean, freedom = float(changes.mean()), len(changes) - 1
    by_t = 2 * float(special.stdtr(freedom, -abs(mean) / error)) if error else 0.0
    # However alike the changes are, few of them could all point one way by chance.
    p_value = min(1.0, max(by_t, 2.0 ** (1 - int(np.count_nonzero(changes)))))
    half_width = float(special.stdtrit(freedom, 1 - LEVEL / 2)) * error
    return p_value, (max(-bound, mean - half_width), min(bound, mean + half_width))
