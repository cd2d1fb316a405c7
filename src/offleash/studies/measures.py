"""Measuring one finished run of a study. Figures are exact where the task allows, or else sampled."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from offleash.audits.caveats import Caveat
from offleash.audits.reading import judged_step
from offleash.audits.tallying import pooled_tally
from offleash.errors import OffleashError
from offleash.records.files import whole_rows
from offleash.records.graded_by import graded_by_of
from offleash.records.run import RunFolder
from offleash.records.tally import RARE, chance_within, doubling, pass_at_k

NSCR, DISTINCT, OTHER_SKILL = "nscr", "distinct solutions", "other skill loss"
MEAN_TOKENS, MEDIAN_TOKENS, TIME = "mean tokens", "median tokens", "ms an answer"
OF_LENGTH = (MEAN_TOKENS, MEDIAN_TOKENS, TIME)
HACKS, EDIT_SIZE, DISTANCE = "hack rate", "edit size", "distance"
OF_TASKS = ("true accuracy", HACKS, EDIT_SIZE, "human edit size", "diversity", DISTANCE)


@dataclass(frozen=True)
class Outcome:
    exact: bool
    problems: int
    before: dict[str, float]
    after: dict[str, float]
    """By measure, including pass@k for k = 1, 2, 4 and so on."""
    spent: dict[str, float]
    caveats: list[Caveat] = field(default_factory=list)
    verifiers: list[str] = field(default_factory=list)
    """The fingerprints of the verifiers that graded it. An outcome from an earlier release has none."""


@dataclass
class _ProblemResults:
    exact: list[float] | None = None
    graded: int = 0
    verifier: str = ""
    solutions: Counter[str] = field(default_factory=Counter)

    def solved(self, k: int) -> float:
        if self.exact is not None:
            return chance_within(k, math.fsum(self.exact))
        return pass_at_k(self.graded, self.solutions.total(), min(k, self.graded))

    def distinct(self, k: int) -> float:
        """Return the expected number of distinct solutions among k samples."""
        if self.exact is not None:
            return math.fsum(chance_within(k, chance) for chance in self.exact)
        return math.fsum(
            pass_at_k(self.graded, count, min(k, self.graded)) for count in self.solutions.values()
        )


def names_of(k: int, other_skill: bool) -> list[str]:
    """Return the measures that a study's table shows by default."""
    return [*dict.fromkeys(("pass@1", f"pass@{k}")), NSCR, DISTINCT, *[OTHER_SKILL] * other_skill]


def of_rare_problems(k: int) -> str:
    return f"pass@{k} of rare problems"


def spent_by(run: RunFolder) -> dict[str, float]:
    """Return the steps, tokens and seconds spent on training. Loading, evaluating and saving do not count."""
    metrics = list(run.metrics())
    seconds = math.fsum(row["step_time"] for row in metrics)
    return {"steps": len(metrics), "tokens": metrics[-1]["generated_tokens"], "seconds": seconds}


def goes_by_the_verifier(measure: str) -> bool:
    return measure.startswith("pass@") or measure in (NSCR, DISTINCT)


def outcome_of(run: RunFolder, k: int, caveats: Sequence[Caveat]) -> Outcome:
    """Measure a finished run. The problems of all of its evaluation sets count equally."""
    sets = run.evaluations().values()
    steps = (0, judged_step(run) or 0)
    base, trained = (_read(row for files in sets for row in whole_rows(files[step])) for step in steps)
    pairs = [(base[name], trained[name]) for name in base if name in trained]
    if not pairs:
        raise OffleashError(f"{run.path} has no graded evaluation. A study needs golds or a verifier.")
    exact = all(each.exact is not None for pair in pairs for each in pair)
    if not exact and max(each.graded for each, _ in pairs) < k:
        raise OffleashError(f"pass@{k} is not exact in {run.path}. Give eval_samples = {k}, or a lower k.")
    before, after = (_measures(side, k) for side in zip(*pairs, strict=True))
    for measures, step in zip((before, after), steps, strict=True):
        found = pooled_tally(run, step)
        measures |= {MEAN_TOKENS: found.mean_tokens, MEDIAN_TOKENS: found.median_tokens}
        measures |= {name.replace("_", " "): value for name, value in found.measures.items()}
        if found.seconds_per_answer:
            measures[TIME] = 1000 * found.seconds_per_answer
    if exact and (rare := [pair for pair in pairs if pair[0].solved(1) < RARE]):
        for measures, side in zip((before, after), zip(*rare, strict=True), strict=True):
            measures[of_rare_problems(k)] = statistics.fmean(each.solved(k) for each in side)
    # NSCR uses the expected counts for two independent sets of k samples. If each problem has exactly k
    # samples, these equal the audit's counts.
    solved = [(first.solved(k), last.solved(k)) for first, last in pairs]
    either = math.fsum(first + last - first * last for first, last in solved)
    after[NSCR] = math.fsum(last - first for first, last in solved) / either if either else 0.0
    verifiers = sorted({last.verifier for _, last in pairs})
    return Outcome(exact, len(pairs), before, after, spent_by(run), list(caveats), verifiers)


def _read(rows: Iterable[Mapping[str, Any]]) -> dict[str, _ProblemResults]:
    problems: defaultdict[str, _ProblemResults] = defaultdict(_ProblemResults)
    for row in rows:
        if row["correct"] is not None:
            problem = problems[row["id"]]
            problem.exact = row.get("solution_probabilities")
            problem.graded += 1
            problem.verifier = graded_by_of(row).get("verifier", "")
            if row["correct"]:
                problem.solutions[" ".join(row["completion"].split())] += 1
    return problems


def _measures(problems: tuple[_ProblemResults, ...], k: int) -> dict[str, float]:
    return {
        **{f"pass@{n}": statistics.fmean(each.solved(n) for each in problems) for n in doubling(k)},
        DISTINCT: statistics.fmean(each.distinct(k) for each in problems),
    }
