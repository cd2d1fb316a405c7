"""From every run's outcome to a study's findings. Seeds are the independent units, and pair the arms."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from scipy import special

from offleash.audits.support import LEVEL
from offleash.errors import OffleashError
from offleash.studies.design import Design, Variant
from offleash.studies.measures import DISTANCE, EDIT_SIZE, HACKS, OF_LENGTH, OTHER_SKILL, Outcome, names_of

_UNEQUAL = 0.1


@dataclass(frozen=True)
class Estimate:
    mean: float
    interval: tuple[float, float] | None
    """Student's, at 95%. None for one seed."""
    values: list[float]
    """For each seed."""


@dataclass(frozen=True)
class Difference(Estimate):
    verdict: str | None
    """`above`, `below` or `within noise`. None for one seed."""


@dataclass(frozen=True)
class ArmFindings:
    arm: str
    swept: dict[str, Any]
    measures: dict[str, Estimate]
    differences: dict[str, Difference]
    """From the primary comparison's baseline, seed by seed. Empty for that arm itself."""
    spent: dict[str, float]
    """Mean steps, generated tokens and seconds."""


@dataclass(frozen=True)
class Comparison:
    arm: str
    against: str
    differences: dict[str, Difference]
    headline: str


@dataclass(frozen=True)
class Findings:
    title: str
    seeds: list[int]
    budget: dict[str, float]
    k: int
    problems: int
    exact: bool
    measures: list[str]
    """Those of the table."""
    primary: Comparison
    base: dict[str, Estimate]
    arms: dict[str, ArmFindings]
    warnings: list[str]


def estimate(values: Sequence[float]) -> Estimate:
    mean, count = statistics.fmean(values), len(values)
    if count < 2:
        return Estimate(mean, None, list(values))
    reach = float(special.stdtrit(count - 1, 1 - LEVEL / 2)) * statistics.stdev(values) / math.sqrt(count)
    return Estimate(mean, (mean - reach, mean + reach), list(values))


def difference(arm: Estimate, baseline: Estimate) -> Difference:
    paired = estimate([ours - theirs for ours, theirs in zip(arm.values, baseline.values, strict=True)])
    verdict = None
    if paired.interval:
        low, high = paired.interval
        verdict = "above" if low > 0 else "below" if high < 0 else "within noise"
    return Difference(**vars(paired), verdict=verdict)


def conclude(
    design: Design, title: str, k: int, variants: Sequence[Variant], outcomes: Mapping[str, Sequence[Outcome]]
) -> Findings:
    """`outcomes` has each variant's runs, in the order of the seeds."""
    primary = design.primary
    # A study that an earlier release began lacks the newer measures for some of its runs.
    known = set.intersection(*(set(run.after) for runs in outcomes.values() for run in runs))
    wanted = [
        name.lower()
        for name in (*(design.show or names_of(k, design.other_skill is not None)), *primary.measure)
    ]
    shown = [name for name in dict.fromkeys(wanted) if name in known]
    measures = {
        name: {
            measure: each
            for measure, each in _estimates([run.after for run in runs]).items()
            if measure in known
        }
        for name, runs in outcomes.items()
    }
    baseline, runs = measures[primary.against], outcomes[primary.against]
    arms = {
        each.name: ArmFindings(
            each.arm,
            each.swept,
            measures[each.name],
            {}
            if each.name == primary.against
            else {name: difference(measures[each.name][name], baseline[name]) for name in baseline},
            {
                unit: spent.mean
                for unit, spent in _estimates([run.spent for run in outcomes[each.name]]).items()
            },
        )
        for each in variants
    }
    if missing := [name for name in primary.measure if name.lower() not in known]:
        raise OffleashError(
            f"Not every run has the primary measure {missing[0]!r}. They have: {', '.join(sorted(known))}."
        )
    differences = {name.lower(): arms[primary.arm].differences[name.lower()] for name in primary.measure}
    unit, amount = design.budget.unit, design.budget.amount
    warnings = [
        f"{each.name} spent {used:.0%} of the budget of {unit}, so it was not compared on equal terms."
        for each in variants
        if abs((used := arms[each.name].spent[unit] / (amount * each.share)) - 1) > _UNEQUAL
    ]
    return Findings(
        title,
        design.seeds,
        {unit: amount},
        k,
        runs[0].problems,
        all(run.exact for runs in outcomes.values() for run in runs),
        shown,
        Comparison(
            primary.arm, primary.against, differences, _headline(primary.arm, primary.against, differences)
        ),
        _estimates([run.before for run in runs]),
        arms,
        warnings,
    )


def is_better(measure: str, verdict: str | None) -> bool | None:
    return (
        None
        if verdict not in ("above", "below")
        else (verdict == "above") != (measure in (OTHER_SKILL, HACKS, EDIT_SIZE, DISTANCE, *OF_LENGTH))
    )


def _estimates(by_seed: Sequence[Mapping[str, float]]) -> dict[str, Estimate]:
    shared = (name for name in by_seed[0] if all(name in values for values in by_seed))
    return {name: estimate([values[name] for values in by_seed]) for name in shared}


def _headline(arm: str, against: str, differences: Mapping[str, Difference]) -> str:
    by_verdict: dict[str | None, list[str]] = {}
    for name, each in differences.items():
        by_verdict.setdefault(each.verdict, []).append(name)
    if None in by_verdict:
        return f"One seed cannot tell {arm} from {against}."
    clauses = [
        f"{verdict}{' of' * (verdict == 'within noise')} {against} on {_in_words(*names)}"
        for verdict, names in by_verdict.items()
    ]
    return f"{arm} is {', and '.join(clauses)}."


def _in_words(*names: str) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]
