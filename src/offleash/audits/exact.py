"""Where each problem's chance of success is known, two models are compared here with no sampling noise.

The intervals are over problems, since the held-out ones stand for all others of their kind.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from offleash.audits.accuracy import t_test
from offleash.audits.support import Floats
from offleash.records.tally import EXACT_K, RARE, doubling

_LEAST_CHANCE, _LARGEST_BETA = 1e-30, 100.0


@dataclass(frozen=True)
class ExactChange:
    """A mean over problems before and after training, and a paired t-test of its change."""

    before: float
    after: float
    interval: tuple[float, float]
    p_value: float


@dataclass(frozen=True)
class ExpectedSupport:
    """The four counts of support that k samples of each side would give on average."""

    preserved: float
    expanded: float
    shrunk: float
    out_of_support: float
    expanded_by_sharpening: float
    shrunk_by_sharpening: float


@dataclass(frozen=True)
class ExactComparison:
    pass_at_k: dict[int, ExactChange]
    rare_problems: int
    """Those that the base solves with a chance below 1 in 1,000."""
    rare: ExactChange | None
    """The change on those problems at the largest k, if there are at least two."""
    support: dict[int, ExpectedSupport]
    beta: float
    """The pure sharpening that gives the trained model's accuracy."""
    discovery_p_value: float
    forgetting_p_value: float


def compare_exactly(chances: Sequence[tuple[float, float]]) -> ExactComparison:
    """Take the base's and the trained model's chance of success on each of two or more problems."""

    def change(pairs: Sequence[tuple[float, float]], k: int) -> ExactChange:
        return paired_change(*_within(k, np.array(pairs)).T)

    rare = [pair for pair in chances if pair[0] < RARE]
    base, trained = np.clip(chances, _LEAST_CHANCE, 1 - 1e-12).T
    beta = _fitted_beta(base, trained)
    # Problems that were lost outright drag β down. That would hide their loss, and make the others look like gains.
    usual = float(np.median(special.logit(trained) - special.logit(base)))
    for_gains, for_losses = _sharpened(base, max(beta, usual)), _sharpened(base, usual)
    missed, solved = 1 - _within(EXACT_K, base), _within(EXACT_K, trained)
    return ExactComparison(
        {k: change(chances, k) for k in doubling(EXACT_K)},
        len(rare),
        change(rare, EXACT_K) if len(rare) > 1 else None,
        {k: _expected_support(k, base, trained, for_gains, for_losses) for k in doubling(EXACT_K)},
        beta,
        _excess(missed * solved, missed * _within(EXACT_K, for_gains)),
        _excess((1 - missed) * (1 - solved), (1 - missed) * (1 - _within(EXACT_K, for_losses))),
    )


def _within(k: int, chances: Floats) -> Floats:
    result: Floats = -np.expm1(k * np.log1p(-np.minimum(chances, 1 - 1e-15)))
    return result


def _sharpened(chances: Floats, beta: float) -> Floats:
    result: Floats = special.expit(special.logit(chances) + beta)
    return result


def _fitted_beta(base: Floats, trained: Floats) -> float:
    low, high = -_LARGEST_BETA, _LARGEST_BETA
    while high - low > 1e-9:
        beta = (low + high) / 2
        low, high = (beta, high) if _sharpened(base, beta).sum() < trained.sum() else (low, beta)
    return low


def _expected_support(k: int, *chances: Floats) -> ExpectedSupport:
    before, after, for_gains, for_losses = (_within(k, each) for each in chances)
    cells = [before * after, (1 - before) * after, before * (1 - after), (1 - before) * (1 - after)]
    cells += [(1 - before) * for_gains, before * (1 - for_losses)]
    return ExpectedSupport(*(float(each.sum()) for each in cells))


def _excess(seen: Floats, predicted: Floats) -> float:
    """Return the one-sided p-value of an excess over problems. Under one problem in all is none."""
    return paired_change(predicted, seen).p_value / 2 if seen.sum() - predicted.sum() >= 1 else 1.0


def paired_change(before: Floats, after: Floats) -> ExactChange:
    """Compare two rates for each of two or more problems."""
    # Rounding alone moves a probability by more than nothing, and must not pass for a change.
    changes = np.where(np.abs(after - before) > 1e-4 * np.maximum(before, after), after - before, 0)
    p_value, interval = t_test(changes, float(changes.std(ddof=1)) / math.sqrt(len(changes)))
    return ExactChange(float(before.mean()), float(after.mean()), interval, p_value)
