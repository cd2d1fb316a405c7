"""A study's findings, computed from the outcomes of its runs.

Seeds are the independent units, and arms are compared in pairs of runs with the same seed.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from scipy import special

from offleash.audits.caveats import Caveat, led_by
from offleash.audits.hacking import hacking
from offleash.audits.support import LEVEL
from offleash.errors import OffleashError
from offleash.studies.design import Design, Variant
from offleash.studies.measures import (
    DISTANCE,
    EDIT_SIZE,
    HACKS,
    OF_LENGTH,
    OTHER_SKILL,
    Outcome,
    goes_by_the_verifier,
    names_of,
)

_BUDGET_TOLERANCE = 0.1


@dataclass(frozen=True)
class Estimate:
    """A measure's mean over the seeds."""

    mean: float
    interval: tuple[float, float] | None
    """Student's 95% interval, or None if there is only one seed."""
    values: list[float]
    """One for each seed."""


@dataclass(frozen=True)
class Difference(Estimate):
    """An arm's measure minus the baseline's, paired by seed."""

    verdict: str | None
    """`above`, `below` or `within noise`, or None if there is only one seed."""


@dataclass(frozen=True)
class ArmFindings:
    arm: str
    swept: dict[str, Any]
    measures: dict[str, Estimate]
    differences: dict[str, Difference]
    """From the primary comparison's baseline. Empty for the baseline itself."""
    spent: dict[str, float]
    """A run's mean steps, generated tokens and seconds."""


@dataclass(frozen=True)
class Comparison:
    arm: str
    against: str
    differences: dict[str, Difference]
    headline: str
    spoiled: list[str]
    """The measures whose differences a caveat spoils. The headline does not judge them."""


@dataclass(frozen=True)
class Findings:
    title: str
    seeds: list[int]
    budget: dict[str, float]
    k: int
    problems: int
    exact: bool
    measures: list[str]
    """The columns of the tables."""
    primary: Comparison
    base: dict[str, Estimate]
    arms: dict[str, ArmFindings]
    warnings: list[str]
    caveats: list[Caveat]


def estimate(values: Sequence[float]) -> Estimate:
    mean, count = statistics.fmean(values), len(values)
    if count < 2:
        return Estimate(mean, None, list(values))
    half_width = (
        float(special.stdtrit(count - 1, 1 - LEVEL / 2)) * statistics.stdev(values) / math.sqrt(count)
    )
    return Estimate(mean, (mean - half_width, mean + half_width), list(values))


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
    """`outcomes` maps each variant's name to its runs, in the order of the seeds."""
    primary = design.primary
    # Runs may differ in their measures, for example if their arms use different environments.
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
    arms = {}
    for variant in variants:
        own, from_baseline = measures[variant.name], {}
        if variant.name != primary.against:
            from_baseline = {name: difference(own[name], baseline[name]) for name in baseline}
        spent = _estimates([run.spent for run in outcomes[variant.name]])
        mean_spent = {unit: each.mean for unit, each in spent.items()}
        arms[variant.name] = ArmFindings(variant.arm, variant.swept, own, from_baseline, mean_spent)
    if missing := [name for name in primary.measure if name.lower() not in known]:
        raise OffleashError(
            f"Not every run has the primary measure {missing[0]!r}. They have: {', '.join(sorted(known))}."
        )
    differences = {name.lower(): arms[primary.arm].differences[name.lower()] for name in primary.measure}
    unit, amount = design.budget.unit, design.budget.amount
    warnings = [
        f"{each.name} spent {used:.0%} of the budget of {unit}, so it was not compared on equal terms."
        for each in variants
        if abs((used := arms[each.name].spent[unit] / (amount * each.share)) - 1) > _BUDGET_TOLERANCE
    ]
    caveats = {each.name: _caveats(each.name, design.seeds, outcomes[each.name]) for each in variants}
    leading = [*caveats[primary.arm], *caveats[primary.against]]
    is_spoiled = any(each.spoils for each in leading)
    spoiled = [name for name in differences if is_spoiled and goes_by_the_verifier(name)]
    judged = {name: each for name, each in differences.items() if name not in spoiled}
    headline = led_by(leading, _headline(primary.arm, primary.against, judged) if judged else "")
    # The headline is about two arms, so what would lead it for another is said below it.
    others = [
        replace(each, headline="", detail=each.detail or each.headline)
        for name, own in caveats.items()
        if name not in (primary.arm, primary.against)
        for each in own
    ]
    return Findings(
        title,
        design.seeds,
        {unit: amount},
        k,
        runs[0].problems,
        all(run.exact for runs in outcomes.values() for run in runs),
        shown,
        Comparison(primary.arm, primary.against, differences, headline, spoiled),
        _estimates([run.before for run in runs]),
        arms,
        warnings,
        [*leading, *others],
    )


def is_better(measure: str, verdict: str | None) -> bool | None:
    """Return whether a difference is an improvement, or None if it is not clearly above or below zero."""
    if verdict not in ("above", "below"):
        return None
    lower_is_better = measure in (OTHER_SKILL, HACKS, EDIT_SIZE, DISTANCE, *OF_LENGTH)
    return verdict == ("below" if lower_is_better else "above")


def _caveats(variant: str, seeds: Sequence[int], runs: Sequence[Outcome]) -> list[Caveat]:
    """Return each caveat of a variant's runs once, in the words of the first seed that has it."""
    by_name: defaultdict[str, dict[int, Caveat]] = defaultdict(dict)
    for seed, run in zip(seeds, runs, strict=True):
        # An outcome from an earlier release has no caveats, but its measures show any hacking.
        before, after = (
            {name.replace(" ", "_"): each for name, each in side.items()} for side in (run.before, run.after)
        )
        for caveat in run.caveats or filter(None, [hacking(before, after)]):
            by_name[caveat.name][seed] = caveat
    found = []
    for by_seed in by_name.values():
        (seed, caveat), *more = by_seed.items()
        found.append(caveat.of(f"{variant} (seed {seed}{f', and {len(more)} more' * bool(more)})"))
    return found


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
