"""How good a ranking is: its precision against a known cause, and its AUC within groups."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import scipy  # It loads `stats`, which is slow to import, on first use.

from offleash.tracing.rollout_table import Flags, Labels, Values

FEWEST_GROUPS = 10
_RESAMPLES, _SIGNIFICANT_BITS = 1000, 20


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% confidence interval."""

    value: float
    low: float
    high: float


def mean_of(values: Values) -> Estimate | None:
    """Return the mean with its normal interval, or None for fewer than two values."""
    if len(values) < 2:
        return None
    mean = float(values.mean())
    half = float(scipy.special.ndtri(0.975) * values.std(ddof=1) / np.sqrt(len(values)))
    return Estimate(mean, mean - half, mean + half)


def round_for_ties(scores: Values) -> Values:
    """Round scores to 20 significant bits, so that equal gradients tie whatever batch computed them."""
    fractions, exponents = np.frexp(scores)
    return np.asarray(np.ldexp(np.round(fractions * 2**_SIGNIFICANT_BITS), exponents - _SIGNIFICANT_BITS))


def precision(scores: Values, truth: Flags) -> float | None:
    """Return precision at k, where k is the number of true causes. Ties at the cutoff count in proportion."""
    if not (count := int(truth.sum())):
        return None
    boundary = np.partition(scores, -count)[-count]
    above, tied = scores > boundary, scores == boundary
    return float(truth[above].sum() + (count - above.sum()) * truth[tied].mean()) / count


def ceiling(classes: "np.ndarray", truth: Flags) -> float | None:
    """Return the best precision of any ranking in which the members of each class tie."""
    _, members = np.unique(classes, return_inverse=True)
    return precision(mean_by(members, truth.astype(float)), truth)


def mean_by(classes: Labels, values: Values) -> Values:
    """Replace each value with the mean of its class."""
    return np.asarray(np.bincount(classes, values)[classes] / np.bincount(classes)[classes])


def residual(scores: Values, fluency: Values, groups: Labels) -> Values:
    """Regress fluency out of the scores, after centring both within each group.

    One slope is fitted for all groups. If only rounding error remains, return zeros.
    """
    own, other = scores - mean_by(groups, scores), fluency - mean_by(groups, fluency)
    left = own - other * (own @ other / (other @ other or 1.0))
    step = (np.abs(scores).max() or 1.0) * 2.0 ** (4 - _SIGNIFICANT_BITS)
    return np.zeros_like(left) if np.abs(left).max() < step else left


def correlation(first: Values, second: Values) -> float | None:
    """Return Spearman's correlation, or None if either side is constant or has fewer than three values."""
    if len(first) < 3 or not (np.ptp(first) and np.ptp(second)):
        return None
    return float(np.corrcoef(scipy.stats.rankdata(first), scipy.stats.rankdata(second))[0, 1])


def mixed_groups(labels: Flags, groups: Labels) -> int:
    """Count the groups that have both a labelled and an unlabelled rollout."""
    return int(np.count_nonzero(np.bincount(groups, labels) * np.bincount(groups, ~labels)))


class SiblingAUC:
    """How often a labelled rollout outranks an unlabelled one of the same group.

    The intervals come from a bootstrap over groups.
    """

    def __init__(self, rankings: Mapping[str, Values], labels: Flags, groups: Labels) -> None:
        sizes, labelled = np.bincount(groups), np.bincount(groups, labels)
        pairs = labelled * (sizes - labelled)

        def wins(scores: Values) -> Values:
            ranks = scipy.stats.rankdata(groups * (len(scores) + 1) + scipy.stats.rankdata(scores, "dense"))
            within = ranks - (sizes.cumsum() - sizes)[groups]
            return np.asarray(np.bincount(groups, within * labels) - labelled * (labelled + 1) / 2, float)

        won, pairs = np.stack(list(map(wins, rankings.values())), 1)[pairs > 0], pairs[pairs > 0]
        random, count = np.random.default_rng(0), len(pairs)
        resamples = (
            np.bincount(random.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES)
        )
        values = np.stack([times @ won / (times @ pairs) for times in (np.ones(count), *resamples)])
        self._values = dict(zip(rankings, values.T, strict=True))

    def of(self, name: str, minus: str | None = None) -> Estimate:
        """Return a ranking's AUC or, with `minus`, its paired difference from another ranking's."""
        values = self._values[name] - (0 if minus is None else self._values[minus])
        return Estimate(float(values[0]), *np.quantile(values[1:], (0.025, 0.975)).tolist())
