"""Measuring empirical support, and testing whether its change is more than noise.

The measures are those of "The Invisible Leash" (arXiv 2507.14843).
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

Counts = NDArray[np.int64]
Floats = NDArray[np.float64]

LEVEL = 0.05
# An effect must span this many standard errors for a test at that level to have 80% power.
DETECTABLE_Z = 2.8


@dataclass(frozen=True)
class Support:
    """Counts of the problems that both models solve, only the trained, only the base, and neither.

    With those as P, E, S and O, `srr` is P/(P+S), `ndr` is E/(P+E), `sds` is their harmonic mean, and `nscr` is
    (E−S)/(P+E+S).
    """

    preserved: int
    expanded: int
    shrunk: int
    out_of_support: int
    srr: float | None
    ndr: float | None
    sds: float | None
    nscr: float | None


def support_of(base: Counts, trained: Counts) -> Support:
    """Return the support figures, given each problem's successes in k samples on each side."""
    before, after = base > 0, trained > 0
    p, e, s, o = (
        int(each.sum()) for each in (before & after, ~before & after, before & ~after, ~before & ~after)
    )
    srr, ndr = _ratio(p, p + s), _ratio(e, p + e)
    sds = None if srr is None or ndr is None else _ratio(2 * srr * ndr, srr + ndr)
    return Support(p, e, s, o, srr, ndr, sds, _ratio(e - s, p + e + s))


def visible_rate(k: int) -> float:
    """Return ε. A problem that k samples never solve has a success rate below it, at 95% confidence."""
    return min(1.0, -math.log(LEVEL) / k)


def log_choose(n: Counts | int, k: Counts | int) -> Floats:
    """Return the logarithm of n choose k, which is −inf where k is above n."""
    result: Floats = special.gammaln(n + 1) - special.gammaln(k + 1) - special.gammaln(n - k + 1)
    return result


def chance_all_on_one_side(successes: Counts, k: int) -> Floats:
    """Return the chance that a problem's pooled successes all fall on a given side, if both are one model."""
    return np.exp(log_choose(k, successes) - log_choose(2 * k, successes))


def mcnemar(gains: int, losses: int) -> float:
    """Return the two-sided p-value of McNemar's exact test."""
    if not (gains or losses):
        return 1.0
    return min(1.0, 2 * float(special.bdtr(min(gains, losses), gains + losses, 0.5)))


@dataclass(frozen=True)
class CoverageTest:
    noise_floor: float
    """An unchanged model would gain this many problems on average, and lose as many."""
    p_value: float
    problems_needed: int | None
    """To detect a difference of the observed size."""


def coverage_test(base: Counts, trained: Counts, k: int) -> CoverageTest:
    pooled, support = base + trained, support_of(base, trained)
    e, s = support.expanded, support.shrunk
    needed = math.ceil(len(base) * DETECTABLE_Z**2 * (e + s) / (e - s) ** 2) if e != s else None
    return CoverageTest(float(chance_all_on_one_side(pooled[pooled > 0], k).sum()), mcnemar(e, s), needed)


def _ratio(top: float, bottom: float) -> float | None:
    return top / bottom if bottom else None
