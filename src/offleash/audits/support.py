"""Empirical support, after "The Invisible Leash" (arXiv 2507.14843), and whether its change is more than noise."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

Counts = NDArray[np.int64]
Floats = NDArray[np.float64]

LEVEL = 0.05
# How many standard errors an effect must span for a test at that level to find it four times in five.
FINDABLE = 2.8


@dataclass(frozen=True)
class Support:
    preserved: int
    expanded: int
    shrunk: int
    out_of_support: int
    srr: float | None
    ndr: float | None
    sds: float | None
    nscr: float | None


def support_of(base: Counts, trained: Counts) -> Support:
    """From each problem's successes in k samples."""
    before, after = base > 0, trained > 0
    p, e, s, o = (
        int(each.sum()) for each in (before & after, ~before & after, before & ~after, ~before & ~after)
    )
    srr, ndr = _ratio(p, p + s), _ratio(e, p + e)
    sds = None if srr is None or ndr is None else _ratio(2 * srr * ndr, srr + ndr)
    return Support(p, e, s, o, srr, ndr, sds, _ratio(e - s, p + e + s))


def visible_rate(k: int) -> float:
    """ε: a problem that k samples never solve has a success rate below this, at 95% confidence."""
    return min(1.0, -math.log(LEVEL) / k)


def log_choose(n: Counts | int, k: Counts | int) -> Floats:
    """−inf where k is above n."""
    result: Floats = special.gammaln(n + 1) - special.gammaln(k + 1) - special.gammaln(n - k + 1)
    return result


def chance_all_on_one_side(successes: Counts, k: int) -> Floats:
    """If both sides were one model: that a problem's pooled successes all fall on a given side."""
    return np.exp(log_choose(k, successes) - log_choose(2 * k, successes))


def mcnemar(gains: int, losses: int) -> float:
    """The exact two-sided p-value."""
    return (
        min(1.0, 2 * float(special.bdtr(min(gains, losses), gains + losses, 0.5))) if gains or losses else 1.0
    )


@dataclass(frozen=True)
class CoverageTest:
    noise_floor: float
    """What E and S would each average if nothing had changed."""
    p_value: float
    problems_needed: int | None
    """To find a difference like the one seen."""


def coverage_test(base: Counts, trained: Counts, k: int) -> CoverageTest:
    pooled, support = base + trained, support_of(base, trained)
    e, s = support.expanded, support.shrunk
    needed = math.ceil(len(base) * FINDABLE**2 * (e + s) / (e - s) ** 2) if e != s else None
    return CoverageTest(float(chance_all_on_one_side(pooled[pooled > 0], k).sum()), mcnemar(e, s), needed)


def _ratio(top: float, bottom: float) -> float | None:
    return top / bottom if bottom else None
