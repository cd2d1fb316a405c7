"""Comparing runs by their last evaluations, on the problems that all of them were evaluated on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from offleash.audits.exact import ExactChange, paired_change
from offleash.audits.graded_alike import not_graded_alike
from offleash.audits.reading import HOW_IT_WAS_ASKED, Note
from offleash.audits.samples import ProblemSamples, Side
from offleash.records.run import RunFolder
from offleash.records.tally import EXACT_K, chance_within, doubling, pass_at_k
from offleash.settings import TrainSettings, with_later_settings

Aligned = Mapping[str, list[ProblemSamples]]
"""Each run's samples of the same problems, in the same order."""


@dataclass(frozen=True)
class SharedProblems:
    problems: int
    exact: bool
    steps: dict[str, int]
    """The step at which each run is judged."""
    pass_at_k: dict[str, dict[int, float]]
    differences: dict[str, dict[int, ExactChange]]
    """From the first run, paired by problem, at k = 1 and the largest k. The intervals leave out a seed's luck."""


def aligned(sides: Mapping[str, Side], note: Note) -> Aligned:
    """Return the runs that can be compared with the first, or nothing if that leaves too few runs or problems."""
    graded = {name: problems for name, side in sides.items() if (problems := _by_id(side))}
    for name in list(graded)[1:]:
        first, ours = next(iter(graded.items()))
        pairs = [(ours[key], theirs) for key, theirs in graded[name].items() if key in ours]
        if unlike := not_graded_alike(first, name, pairs):
            note(
                f"{unlike} So their results are not compared. `offleash audit` with --verifier grades both afresh."
            )
            del graded[name]
        elif differing := [
            key for key in HOW_IT_WAS_ASKED if any(a.settings[key] != b.settings[key] for a, b in pairs)
        ]:
            note(
                f"The evaluations of {first} and {name} differ in {', '.join(differing)}, and not only in the model."
            )
    if len(graded) < 2:
        return {}
    if len(shared := sorted(set.intersection(*map(set, graded.values())))) < 2:
        note("The runs share no graded problems. Give them the same --eval-data.")
        return {}
    return {name: [problems[each] for each in shared] for name, problems in graded.items()}


def on_shared_problems(sides: Aligned, steps: Mapping[str, int]) -> SharedProblems:
    first, *others = sides
    every = [problem for side in sides.values() for problem in side]
    exact = all(problem.chance is not None for problem in every)
    ks = doubling(EXACT_K if exact else min(problem.graded for problem in every))

    def rate(problem: ProblemSamples, k: int) -> float:
        return (
            chance_within(k, problem.chance or 0) if exact else pass_at_k(problem.graded, problem.correct, k)
        )

    rates = {
        name: {k: np.array([rate(each, k) for each in side]) for k in ks} for name, side in sides.items()
    }
    return SharedProblems(
        len(sides[first]),
        exact,
        {name: steps[name] for name in sides},
        {name: {k: float(each.mean()) for k, each in own.items()} for name, own in rates.items()},
        {name: {k: paired_change(rates[first][k], rates[name][k]) for k in (1, ks[-1])} for name in others},
    )


def differing_settings(runs: Mapping[str, RunFolder], kind: type[TrainSettings]) -> dict[str, dict[str, Any]]:
    """Return each run's value of every setting on which the runs differ."""
    stored = {name: with_later_settings(kind, run.config().settings) for name, run in runs.items()}
    by_setting = {
        key: {name: own.get(key) for name, own in stored.items()} for key in sorted(kind.model_fields)
    }
    return {
        key: values
        for key, values in by_setting.items()
        if key != "out" and any(value != next(iter(values.values())) for value in values.values())
    }


def _by_id(side: Side) -> dict[str, ProblemSamples]:
    """Return the graded problems by id alone, since runs may have other names for one set. The first set wins."""
    return {key[1]: problem for key, problem in reversed(side.problems.items()) if problem.graded}
