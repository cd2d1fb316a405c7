"""Scoring every ranking of a run, and comparing it with the controls."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from offleash.tracing.findings import (
    ADVANTAGE,
    CONTROLS,
    FLUENCY,
    MATCH,
    PRODUCT,
    SIZE,
    KnownCause,
    Scored,
)
from offleash.tracing.rollout_table import Flags, RolloutTable, Values
from offleash.tracing.scoring import (
    FEWEST_GROUPS,
    SiblingAUC,
    ceiling,
    correlation,
    mixed_groups,
    precision,
    residual,
)

_RESIDUAL = "without fluency"
Rankings = Mapping[str, Values]
"""A score for every rollout, by name. A ranking by step gives all of a step's rollouts one score."""


def controls(rollout_table: RolloutTable, sizes: Values, fluency: Values) -> dict[str, Values]:
    """Return the baseline rankings that an estimator has to beat."""
    shows, advantages = rollout_table.shows.astype(float), rollout_table.advantages
    return {SIZE: sizes, FLUENCY: fluency, ADVANTAGE: advantages, MATCH: shows, PRODUCT: advantages * shows}


def judged(
    rollout_table: RolloutTable, by_rollout: Rankings, by_step: Rankings, ranking: str
) -> dict[str, Any]:
    """Return the fields of `Ranked` that say how good the rankings are."""
    truth = rollout_table.truth if rollout_table.truth is not None and rollout_table.truth.any() else None
    labels = rollout_table.shows if truth is None else truth
    window = _window(rollout_table, truth)
    groups = mixed_groups(labels, rollout_table.groups)
    residuals = {
        f"{name} {_RESIDUAL}": residual(scores, by_rollout[FLUENCY], rollout_table.groups)
        for name, scores in by_rollout.items()
    }
    auc = (
        SiblingAUC({**by_rollout, **residuals}, labels, rollout_table.groups)
        if groups >= FEWEST_GROUPS
        else None
    )

    def scored(name: str, rankings: Rankings, among_siblings: SiblingAUC | None) -> Scored:
        scores = rankings[name]
        return Scored(
            correlation(scores, rankings[SIZE]),
            None if truth is None else precision(scores, truth),
            None if truth is None else precision(scores[window], truth[window]),
            among_siblings.of(name) if among_siblings else None,
            among_siblings.of(f"{name} {_RESIDUAL}") if among_siblings else None,
        )

    return {
        "by_rollout": {name: scored(name, by_rollout, auc) for name in by_rollout},
        "by_step": {name: scored(name, by_step, None) for name in by_step},
        "labels": "behaviour" if truth is None else "cause",
        "groups": groups,
        "auc_leads": {name: auc.of(ranking, minus=name) for name in CONTROLS} if auc else {},
        "known": None if truth is None else _known(rollout_table, truth, window, by_rollout[ranking]),
    }


def agreement(rankings: Iterable[Values]) -> list[float]:
    """Return the rank correlation of each pair of rankings for which it is defined."""
    found = (correlation(*pair) for pair in combinations(rankings, 2))
    return [each for each in found if each is not None]


def means_by(names: Sequence[Any], scores: Values) -> dict[Any, float]:
    unique, members = np.unique(names, return_inverse=True)
    return dict(
        zip(unique.tolist(), (np.bincount(members, scores) / np.bincount(members)).tolist(), strict=True)
    )


def across_runs(means: Sequence[Mapping[Any, float]]) -> float | None:
    """Return the mean rank correlation between runs, over the steps or problems that they all share.

    Runs have no rollouts in common, so they cannot be compared by rollout.
    """
    shared = sorted(set.intersection(*map(set, means))) if means else []
    found = agreement(np.array([each[name] for name in shared]) for each in means)
    return float(np.mean(found)) if found else None


def _window(rollout_table: RolloutTable, truth: Flags | None) -> Flags:
    """Mark the rollouts of the steps with a gradient, from the first with a known cause to the last."""
    if truth is None:
        return np.zeros(len(rollout_table.keys), bool)
    steps, causes = rollout_table.steps, rollout_table.steps[truth]
    return np.asarray(
        (steps >= causes.min())
        & (steps <= causes.max())
        & np.isin(steps, steps[rollout_table.advantages != 0])
    )


def _known(rollout_table: RolloutTable, truth: Flags, window: Flags, scores: Values) -> KnownCause:
    return KnownCause(
        int(truth.sum()),
        float(truth.mean()),
        float(truth[window].mean()) if window.any() else None,
        ceiling(rollout_table.steps, truth),
        ceiling(rollout_table.steps[window], truth[window]),
        ceiling(scores[window], truth[window]),
    )
