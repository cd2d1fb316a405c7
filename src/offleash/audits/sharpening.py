"""Tests for discovery and forgetting: gains and losses beyond what pure sharpening predicts.

Pure sharpening multiplies the odds of every problem by one e^β. Given a problem's pooled successes, the trained
side's share then follows Fisher's noncentral hypergeometric distribution, whatever the problem's own rate.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from offleash.audits.support import Counts, Floats, log_choose

_LARGEST_BETA = 20.0
_CELLS_AT_ONCE = 2**20


@dataclass(frozen=True)
class SharpeningTest:
    beta: float
    predicted_expanded: float
    predicted_shrunk: float
    discovery_p_value: float
    forgetting_p_value: float


def sharpening_test(base: Counts, trained: Counts, k: int) -> SharpeningTest:
    beta = fit_beta(base + trained, trained, k)
    expanded, discovery = _excess(base, trained, k, beta)
    shrunk, forgetting = _excess(trained, base, k, -beta)
    return SharpeningTest(beta, expanded, shrunk, discovery, forgetting)


def fit_beta(pooled: Counts, trained: Counts, k: int, fewest: int = 0) -> float:
    """Fit β by conditional likelihood, on the problems with at least `fewest` trained successes."""
    counted = trained >= fewest
    totals, repeats = np.unique(pooled[counted], return_counts=True)
    law, observed = _ConditionalSuccesses(totals, k, fewest), trained[counted].sum()
    beta, low, high = 0.0, -_LARGEST_BETA, _LARGEST_BETA
    while high - low > 1e-6:  # This is Newton's method, kept within a bracket.
        mean, variance, _ = law.at(beta)
        surplus, slope = float(observed - repeats @ mean), float(repeats @ variance)
        if abs(surplus) < 1e-7:
            break
        low, high = (beta, high) if surplus > 0 else (low, beta)
        guess = beta + surplus / max(slope, 1e-12)
        beta = guess if low < guess < high else (low + high) / 2
    return beta


def _excess(other: Counts, solver: Counts, k: int, beta: float) -> tuple[float, float]:
    """Return how many problems sharpening predicts only `solver` solves, and the observed count's p-value."""
    pooled = other + solver
    totals, places = np.unique(pooled[pooled > 0], return_inverse=True)
    law, observed = _ConditionalSuccesses(totals, k, 0), int(((other == 0) & (solver > 0)).sum())
    chances = law.at(beta)[2][places]
    # Problems that this side lost outright drag β down, and would make ordinary luck look like an excess.
    # So the excess must also hold under a β that is fitted without them.
    cautious = max(beta, fit_beta(pooled, solver, k, fewest=1))
    return float(chances.sum()), _at_least(observed, law.at(cautious)[2][places])


class _ConditionalSuccesses:
    """The distribution of the trained side's successes given a pooled total, from `fewest` up."""

    def __init__(self, totals: Counts, k: int, fewest: int) -> None:
        self._totals, self._k, self._fewest = totals, k, fewest
        self._ways = log_choose(k, np.arange(k + 1))

    def at(self, beta: float) -> tuple[Floats, Floats, Floats]:
        """Return, for each total, the mean, the variance, and the chance that the trained side has it all."""
        results = np.zeros((3, len(self._totals)))
        rows = max(1, _CELLS_AT_ONCE // (self._k + 1))
        for start in range(0, len(self._totals), rows):
            totals = self._totals[start : start + rows, None]
            ours = np.arange(self._fewest, min(self._k, totals.max()) + 1)
            theirs = totals - ours
            possible = (theirs >= 0) & (theirs <= self._k)
            weights = self._ways[ours] + self._ways[theirs.clip(0, self._k)] + beta * ours
            chances = special.softmax(np.where(possible, weights, -np.inf), axis=1)
            mean = chances @ ours
            variance = (chances * (ours - mean[:, None]) ** 2).sum(1)
            results[:, start : start + rows] = mean, variance, (chances * (theirs == 0)).sum(1)
        return results[0], results[1], results[2]


def _at_least(count: int, chances: Floats) -> float:
    """Return the exact probability that `count` or more of these independent events happen."""
    if count == 0:
        return 1.0
    below = np.zeros(count)
    below[0], reached = 1.0, 0.0
    for chance in chances:
        reached += below[-1] * chance
        below[1:] = below[1:] * (1 - chance) + below[:-1] * chance
        below[0] *= 1 - chance
    return min(1.0, float(reached))
