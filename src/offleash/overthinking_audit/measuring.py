"""The overthinking audit measures the patterns in each trace, and aggregates them over a set of traces."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from offleash.errors import OffleashError
from offleash.overthinking_audit.arrival import Answer
from offleash.overthinking_audit.markers import lowered
from offleash.overthinking_audit.patterns import UNRELIABLE, Patterns
from offleash.overthinking_audit.spans import Span, amount, merged, touched
from offleash.overthinking_audit.trace import ReasoningTrace
from offleash.records.columns import plain_name

_MARKERS_LISTED, _MOST_VALUES = 50, 10_000


@dataclass(frozen=True)
class Finding:
    """What the detectors found in one trace. Lengths are in words or tokens."""

    trace: ReasoningTrace
    spans: dict[str, list[Span]]
    """Each pattern's spans in the reasoning."""
    length: int
    reasoning: int
    amounts: dict[str, int]
    """Each pattern's words or tokens. Each of those is attributed to one pattern only."""
    efficiency: float | None


@dataclass(frozen=True)
class PatternFigures:
    traces: int
    share: float | None
    """Of all reasoning. The patterns' shares add up to `flagged_share`."""


@dataclass(frozen=True)
class Figures:
    traces: int
    mean_length: float
    median_length: float
    mean_reasoning: float
    patterns: dict[str, PatternFigures]
    flagged_share: float | None
    markers_per_1000: float | None
    markers_per_trace: dict[str, float]
    """The most common marker comes first."""
    accuracy: float | None
    outcome_efficiency: float | None


def examine(trace: ReasoningTrace, patterns: Patterns, units: Sequence[Span]) -> Finding:
    """`units` are the spans of the completion's words or tokens."""
    start = trace.bounds[0]
    spans = {name: merged(detect(trace)) for name, detect in patterns.items()}
    amounts, taken, so_far = {}, [], 0
    for name in by_precedence(patterns):
        if name not in UNRELIABLE:
            taken += [(start + first, start + last) for first, last in spans[name]]
        amounts[name] = (together := amount(units, taken)) - so_far
        so_far = together
    reasoning = amount(units, [trace.bounds]) if trace.reasoning.strip() else 0
    return Finding(trace, spans, len(units), reasoning, amounts, _efficiency(trace, units))


def by_precedence(names: Sequence[str] | Patterns) -> list[str]:
    """Return the pattern names in the order in which they claim overlapping text.

    Abandoning and re-verifying come last, since their spans run to the end of the reasoning.
    """
    widest = ["abandoning", "re-verifying"]
    return [*(name for name in names if name not in widest), *(name for name in widest if name in names)]


def _efficiency(trace: ReasoningTrace, units: Sequence[Span]) -> float | None:
    """Return the outcome efficiency of arXiv 2412.21187, or None if the trace has no grade.

    It is the share of the tokens up to the first correct answer, or 0 if none appears.
    """
    if trace.correct is None:
        return None
    right = trace.answer if trace.correct else trace.gold
    if found := trace.results if trace.correct else trace.results_for(right):
        end = trace.bounds[0] + found[0][1]
    elif trace.correct:
        reply = lowered(trace.completion[trace.bounds[1] :])
        in_reply = Answer(right or "").results(reply, lowered(trace.question))
        end = trace.bounds[1] + next(in_reply, (0, len(reply)))[1]
    else:
        return 0.0
    return touched(units, (0, end))[1] / len(units) if units else 0.0


@dataclass
class OverthinkingTotals:
    lengths: list[int] = field(default_factory=list)
    reasoning: int = 0
    showing: Counter[str] = field(default_factory=Counter)
    amounts: Counter[str] = field(default_factory=Counter)
    markers: Counter[str] = field(default_factory=Counter)
    graded: int = 0
    correct: int = 0
    efficiency: float = 0.0

    def add(self, finding: Finding) -> None:
        self.lengths.append(finding.length)
        self.reasoning += finding.reasoning
        self.showing.update({name: int(bool(spans)) for name, spans in finding.spans.items()})
        self.amounts.update(finding.amounts)
        self.markers.update(marker for marker, _ in finding.trace.marked)
        if finding.efficiency is not None:
            self.graded += 1
            self.correct += bool(finding.trace.correct)
            self.efficiency += finding.efficiency

    def figures(self) -> Figures:
        def ratio(part: float, whole: float) -> float | None:
            return part / whole if whole else None

        traces = len(self.lengths)
        return Figures(
            traces,
            statistics.fmean(self.lengths),
            statistics.median(self.lengths),
            self.reasoning / traces,
            {
                name: PatternFigures(count, ratio(self.amounts[name], self.reasoning))
                for name, count in self.showing.items()
            },
            ratio(self.amounts.total(), self.reasoning),
            ratio(1000 * self.markers.total(), self.reasoning),
            {marker: count / traces for marker, count in self.markers.most_common(_MARKERS_LISTED)},
            ratio(self.correct, self.graded),
            ratio(self.efficiency, self.graded),
        )


class TotalsByStep:
    """Each step of training is another model, so totals never pool steps."""

    def __init__(self) -> None:
        self._whole: defaultdict[int | None, OverthinkingTotals] = defaultdict(OverthinkingTotals)
        self._parts: defaultdict[str, dict[tuple[int | None, str], OverthinkingTotals]] = defaultdict(
            lambda: defaultdict(OverthinkingTotals)
        )
        self._values: defaultdict[str, set[str]] = defaultdict(set)

    def add(self, finding: Finding, step: int | None, labels: Mapping[str, str]) -> None:
        self._whole[step].add(finding)
        for column, value in labels.items():
            self._parts[column][step, value].add(finding)
            self._values[column].add(value)
            if len(self._values[column]) > _MOST_VALUES:
                raise OffleashError(
                    f"{column} has over {_MOST_VALUES:,} values. Give --by a column with fewer."
                )

    def last_of_several_steps(self) -> int | None:
        steps = [step for step in self._whole if step is not None]
        return max(steps) if steps and len(self._whole) > 1 else None

    def figures(self, step: int | None) -> tuple[Figures | None, dict[str, dict[str, Figures]]]:
        """Return that step's figures, whole and by column. Those by `step` cover every step."""
        at = next(iter(self._whole), None) if step is None else step
        parts = {
            column: {
                value: each.figures() for (own, value), each in totals.items() if own == at or is_step(column)
            }
            for column, totals in self._parts.items()
        }
        return self._whole[at].figures() if at in self._whole else None, parts


def is_step(column: str) -> bool:
    return plain_name(column) == "step"
