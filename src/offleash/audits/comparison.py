"""The support audit compares the base model's samples with the trained model's."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from offleash.answers import gold_text
from offleash.audits.accuracy import accuracy_test, interval, pass_rates
from offleash.audits.diversity import SideSummary, summarise
from offleash.audits.drift import Drift
from offleash.audits.exact import ExactComparison, compare_exactly
from offleash.audits.floor import Floor, floor_of
from offleash.audits.habits import Replies, compare_replies
from offleash.audits.pairing import LeftOut, Pair
from offleash.audits.prose import shared_openings, without_opening
from offleash.audits.samples import Side, shortened
from offleash.audits.sharpening import sharpening_test
from offleash.audits.support import (
    Counts,
    Support,
    chance_all_on_one_side,
    coverage_test,
    support_of,
    visible_rate,
)
from offleash.audits.truncation import Truncation, truncation_of
from offleash.audits.verdict import (
    MAIN_SHARE,
    AuditVerdict,
    Tests,
    exact_verdict,
    reach_verdict,
    with_truncation,
)
from offleash.errors import OffleashError
from offleash.records.columns import plain_name
from offleash.records.display import Displayed
from offleash.records.problem import prompt_text
from offleash.records.tally import EXACT_K, chance_within, doubling

SIDES = ("base", "trained")
_USUAL_BREAKDOWNS = ("benchmark", "data_source", "dataset", "file")
_MOST_FAILING = 100


@dataclass(frozen=True)
class Slice:
    """The figures for some of the problems, or for one step."""

    problems: int
    k: int
    support: Support
    pass_at_k: dict[str, dict[int, float]]


@dataclass(frozen=True)
class Rarity:
    """How likely each model is to write the correct completions of a problem."""

    solutions: int
    """The distinct correct completions that were scored."""
    base_log10: float
    """Of a guaranteed lower bound on the base's chance of solving the problem."""
    trained_log10: float | None


@dataclass(frozen=True)
class ChangedProblem:
    """A problem that only one side solved, or that the trained model still fails."""

    id: str
    prompt: str | None
    title: str
    """The prompt without the opening that it shares with others, or else the id."""
    answer: str | None
    base: tuple[int, int]
    """(successes, samples), over all of the side's graded samples."""
    trained: tuple[int, int]
    chance: float
    """That one model's 2k samples would have all their successes on this side."""
    solved: str | None
    missed: str | None
    exact: tuple[float, float] | None = None
    """Each side's chance of success, if that is known."""
    rarity: Rarity | None = None


@dataclass(frozen=True)
class Checkpoint(Slice):
    step: int
    token_entropy: float | None
    answer_entropy: float | None


@dataclass(frozen=True, repr=False)
class Audit(Displayed, Slice):
    """The full result of comparing the base model with the trained one."""

    verdict: AuditVerdict
    epsilon: float
    pass_at_k_intervals: dict[str, dict[int, tuple[float, float]]]
    tests: Tests
    base: SideSummary
    trained: SideSummary
    by: dict[str, dict[str, Slice]]
    gained: list[ChangedProblem]
    lost: list[ChangedProblem]
    support_map: list[tuple[int, int, int]]
    """(base successes, trained successes, number of problems), at k samples."""
    left_out: LeftOut
    history: list[Checkpoint] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    """To draw more samples, if there are too few."""
    truncation: Truncation | None = None
    """None if the samples do not say which were cut off."""
    optimiser_steps: int | None = None
    """Between the two sides. None for samples that are not from a run."""
    exact: ExactComparison | None = None
    """Set if both sides know each problem's chance of success. The verdict then goes by that."""
    failing: list[ChangedProblem] = field(default_factory=list)
    """Up to 100 other problems that the trained model fails more often than not, the worst first."""
    floor: Floor | None = None
    replies: Replies | None = None
    drift: Drift | None = None
    """Only a run measures it."""

    @property
    def length_limit_explains(self) -> bool:
        """Whether finishing in time can explain most of a clear gain."""
        explained = self.truncation.explains if self.truncation and not self.exact else 0
        return self.verdict.accuracy == "up" and explained >= MAIN_SHARE * self.tests.accuracy.change

    def summary(self) -> list[tuple[str, object]]:
        base, trained = (self.pass_at_k[side] for side in SIDES)
        return [
            ("verdict", self.verdict.headline),
            ("samples", f"{self.k:,} of each of {self.problems:,} problems"),
            *((f"pass@{k}", f"{base[k]:.1%} → {trained[k]:.1%}") for k in sorted({1, self.k})),
            ("problems gained and lost", f"{len(self.gained):,} and {len(self.lost):,}"),
        ]


class _SuccessCounts:
    def __init__(self, pairs: Sequence[Pair], k: int | None = None) -> None:
        self.k = k or min(pair.samples for pair in pairs)
        self.at_k: tuple[Counts, Counts] = tuple(np.array([pair.successes(self.k) for pair in pairs]).T)
        self.in_all: dict[str, tuple[Counts, Counts]] = {
            name: tuple(
                np.array([(getattr(pair, name).graded, getattr(pair, name).correct) for pair in pairs]).T
            )
            for name in SIDES
        }
        self.rates = {
            name: {k: pass_rates(*self.in_all[name], k) for k in doubling(self.k)} for name in SIDES
        }

    def slice(self) -> Slice:
        means = {
            name: {k: float(each.mean()) for k, each in rates.items()} for name, rates in self.rates.items()
        }
        return Slice(len(self.at_k[0]), self.k, support_of(*self.at_k), means)


def verdict_from_counts(
    base: Counts, trained: Counts, k: int, in_all: dict[str, tuple[Counts, Counts]] | None = None
) -> tuple[Tests, AuditVerdict]:
    """Return the tests and the verdict, given each problem's successes in k samples.

    If there are more than k, `in_all` gives each side's total samples and successes for the accuracy test.
    """
    before, after = in_all.values() if in_all else ((np.full_like(side, k), side) for side in (base, trained))
    tests = Tests(
        accuracy_test(before, after),
        coverage_test(base, trained, k) if k > 1 else None,
        sharpening_test(base, trained, k) if k > 1 and base.any() and trained.any() else None,
    )
    pass_at_1 = float(pass_rates(*before, 1).mean()), float(pass_rates(*after, 1).mean())
    return tests, reach_verdict(tests, support_of(base, trained), pass_at_1, k)


def compare(base: Side, trained: Side, pairs: Sequence[Pair], left_out: LeftOut, by: Sequence[str]) -> Audit:
    counted = _SuccessCounts(pairs)
    k, (before, after) = counted.k, counted.at_k
    tests, verdict = verdict_from_counts(before, after, k, counted.in_all)
    known = [(pair.base.chance, pair.trained.chance) for pair in pairs]
    exact_chances = [(first, last) for first, last in known if first is not None and last is not None]
    exact = compare_exactly(exact_chances) if len(exact_chances) == len(pairs) > 1 else None
    pass_at_1 = float(counted.rates["base"][1].mean()), float(counted.rates["trained"][1].mean())
    knows_truncation = base.knows_truncation and trained.knows_truncation
    truncation, sampled = truncation_of(pairs) if knows_truncation else None, verdict
    verdict = exact_verdict(exact) if exact else verdict
    # Truncation is counted in the samples, so it can explain an exact change only where those show it too.
    if truncation and (not exact or (k > 1 and sampled.accuracy == verdict.accuracy)):
        verdict = with_truncation(verdict, truncation, pass_at_1)
    luck = chance_all_on_one_side(before + after, k)
    rates, solves = counted.rates["trained"][1], (before > 0, after > 0)
    if exact and k == 1:  # One sample says far less than the chances do.
        rates = np.array([last for _, last in exact_chances])
        likely = np.array([[chance_within(EXACT_K, each) > 0.5 for each in both] for both in exact_chances])
        solves = likely[:, 0], likely[:, 1]
    gained, lost = ~solves[0] & solves[1], solves[0] & ~solves[1]
    failing = sorted(np.flatnonzero((rates < 0.5) & ~gained & ~lost), key=rates.__getitem__)[:_MOST_FAILING]
    openings = shared_openings(list(map(_prompt_of, pairs)))

    def listed(places: Iterable[Any], *, solved_after: bool) -> list[ChangedProblem]:
        return [_change(pairs[at], float(luck[at]), solved_after, openings) for at in places]

    return Audit(
        **vars(counted.slice()),
        verdict=verdict,
        epsilon=visible_rate(k),
        pass_at_k_intervals={
            name: {k: interval(each) for k, each in rates.items()} for name, rates in counted.rates.items()
        },
        tests=tests,
        base=summarise(base, [pair.base for pair in pairs], k),
        trained=summarise(trained, [pair.trained for pair in pairs], k),
        by=_breakdowns(pairs, by, k),
        gained=sorted(listed(np.flatnonzero(gained), solved_after=True), key=_weakness),
        lost=sorted(listed(np.flatnonzero(lost), solved_after=False), key=_weakness),
        support_map=sorted(
            (*cell, count)
            for cell, count in Counter(zip(before.tolist(), after.tolist(), strict=True)).items()
        ),
        left_out=left_out,
        truncation=truncation,
        exact=exact,
        failing=listed(failing, solved_after=False),
        floor=floor_of(pairs, rates),
        replies=compare_replies(
            [(pair.base, pair.trained) for pair in pairs], knows_truncation=knows_truncation
        ),
    )


def checkpoint(step: int, side: Side, pairs: Sequence[Pair]) -> Checkpoint:
    counted = _SuccessCounts(pairs)
    summary = summarise(side, [pair.trained for pair in pairs], counted.k)
    return Checkpoint(
        **vars(counted.slice()),
        step=step,
        token_entropy=summary.token_entropy,
        answer_entropy=summary.answer_entropy,
    )


def _prompt_of(pair: Pair) -> str:
    return prompt_text(pair.trained.prompt or pair.base.prompt or "")


def _change(pair: Pair, luck: float, solved_after: bool, openings: Mapping[str, int]) -> ChangedProblem:
    solver, other = (pair.trained, pair.base) if solved_after else (pair.base, pair.trained)
    prompt, gold = _prompt_of(pair), other.answer if solver.answer is None else solver.answer
    first, last = pair.base.chance, pair.trained.chance
    return ChangedProblem(
        pair.id,
        shortened(prompt, 2000) or None,
        without_opening(prompt, openings[prompt])[:200] or pair.id,
        gold_text(gold)[:200] or None,
        (pair.base.correct, pair.base.graded),
        (pair.trained.correct, pair.trained.graded),
        luck,
        solver.examples.get(True),
        other.examples.get(False),
        None if first is None or last is None else (first, last),
    )


def _weakness(change: ChangedProblem) -> tuple[bool, float, float]:
    """Return a sort key that puts the strongest evidence first.

    The weakest is a problem that the other side solved too, in samples beyond the k compared.
    """
    rates = [correct / samples for correct, samples in (change.base, change.trained)]
    if change.exact and change.base[1] == 1:
        return False, 0, -max(change.exact)
    return min(rates) > 0, change.chance, -max(rates)


def _breakdowns(pairs: Sequence[Pair], asked: Sequence[str], k: int) -> dict[str, dict[str, Slice]]:
    names = list(
        dict.fromkeys(name for pair in pairs for side in (pair.base, pair.trained) for name in side.columns)
    )
    result: dict[str, dict[str, Slice]] = {}
    for wanted in asked or _USUAL_BREAKDOWNS:
        found = [
            name for name in names if plain_name(wanted) in map(plain_name, (name, name.rpartition(".")[2]))
        ]
        if not found:
            if asked:
                raise OffleashError(
                    f"The samples have no column {wanted!r}. Give --by one of: {', '.join(names[:40])}."
                )
            continue
        parts: defaultdict[Any, list[Pair]] = defaultdict(list)
        for pair in pairs:
            label = pair.base.columns.get(found[0], pair.trained.columns.get(found[0], "(none)"))
            parts[str(label)].append(pair)
        if asked or (len(parts) > 1 and not result):
            ordered = sorted(parts, key=lambda value: (len(value) if value.isdecimal() else 99, value))
            result[wanted] = {value: _SuccessCounts(parts[value], k).slice() for value in ordered}
    return result
