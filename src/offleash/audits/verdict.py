"""Turning the audit's statistical tests into a verdict, in plain words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from offleash.audits.accuracy import AccuracyTest
from offleash.audits.caveats import Caveat, led_by
from offleash.audits.exact import ExactChange, ExactComparison
from offleash.audits.sharpening import SharpeningTest
from offleash.audits.support import LEVEL, CoverageTest, Support, visible_rate
from offleash.audits.truncation import Truncation
from offleash.records.tally import EXACT_K, RARE

Direction = Literal["up", "down", "within noise"]

# The headline mentions truncation if it can explain a notable share, and only truncation for a main share.
_NOTABLE_SHARE, MAIN_SHARE = 0.25, 0.5
_VERBS = {"up": "rose", "down": "fell"}


@dataclass(frozen=True)
class Tests:
    accuracy: AccuracyTest
    coverage: CoverageTest | None
    sharpening: SharpeningTest | None
    """None with one sample per problem, or if a side solves nothing and has no odds to multiply."""


@dataclass(frozen=True)
class NextStep:
    why: str
    command: str


@dataclass(frozen=True)
class AuditVerdict:
    """An answer is None where the samples cannot decide it, or a caveat spoils it."""

    accuracy: Direction | None
    coverage: Direction | None
    discovery: bool | None
    forgetting: bool | None
    headline: str
    reasons: dict[str, str]
    caveats: list[Caveat] = field(default_factory=list)
    reward: Direction | None = None
    """Judged in place of the other four, where nothing says what is correct."""
    next_step: NextStep | None = None

    @property
    def is_clean(self) -> bool:
        """Whether no finding leads the headline. Only then is anything shown in green."""
        return not any(each.headline for each in self.caveats)

    @property
    def is_spoiled(self) -> bool:
        return any(each.spoils for each in self.caveats)


def reach_verdict(tests: Tests, support: Support, pass_at_1: tuple[float, float], k: int) -> AuditVerdict:
    problems = support.preserved + support.expanded + support.shrunk + support.out_of_support
    accuracy = _direction(tests.accuracy.change, tests.accuracy.p_value) if problems > 1 else None
    coverage = discovery = forgetting = None
    if tests.coverage:
        coverage = _direction(support.expanded - support.shrunk, tests.coverage.p_value)
        if tests.sharpening:
            discovery = tests.sharpening.discovery_p_value < LEVEL
            if _leaves_no_room(tests.sharpening, support):
                discovery = None
            forgetting = tests.sharpening.forgetting_p_value < LEVEL
        else:
            discovery = None if support.expanded else False
            forgetting = None if support.shrunk else False
    reasons = {
        "accuracy": _accuracy_reason(tests.accuracy, accuracy, pass_at_1, problems, k),
        "coverage": _coverage_reason(tests.coverage, coverage, support, problems, k),
        "discovery": _discovery_reason(tests.sharpening, support, k),
    }
    return AuditVerdict(
        accuracy,
        coverage,
        discovery,
        forgetting,
        _headline(accuracy, pass_at_1, coverage, discovery, forgetting),
        reasons,
    )


def reward_verdict(total: ExactChange, by_function: Mapping[str, ExactChange]) -> AuditVerdict:
    def course(change: ExactChange) -> str:
        return f"from {change.before:.3g} to {change.after:.3g}"

    direction = _direction(total.after - total.before, total.p_value)
    if direction == "within noise":
        headline = f"The held-out reward shows no clear change ({total.before:.3g} to {total.after:.3g})."
    else:
        headline = f"The held-out reward {_VERBS[direction]} {course(total)}."
    moves = {name: _direction(each.after - each.before, each.p_value) for name, each in by_function.items()}
    if direction == "up" and (fallen := [name for name in moves if moves[name] == "down"]):
        headline += f" But {' and '.join(f'{name} fell {course(by_function[name])}' for name in fallen)}."
    low, high = total.interval
    reason = (
        f"It changed by {total.after - total.before:+.3g} (95% interval {low:+.3g} to {high:+.3g}, "
        f"{_format_p(total.p_value)}). Without a verifier, nothing says whether the replies are right."
    )
    return AuditVerdict(None, None, None, None, headline, {"reward": reason}, reward=direction)


def exact_verdict(exact: ExactComparison) -> AuditVerdict:
    """Judge all four questions by each problem's exact chance of success."""

    def judged(k: int, change: ExactChange) -> tuple[Direction, str]:
        low, high = (100 * end for end in change.interval)
        return _direction(change.after - change.before, change.p_value), (
            f"Exact pass@{k} went from {change.before:.1%} to {change.after:.1%} "
            f"(95% interval {low:+.1f} to {high:+.1f} points, {_format_p(change.p_value)})."
        )

    accuracy, of_accuracy = judged(1, exact.pass_at_k[1])
    coverage, of_coverage = judged(EXACT_K, exact.pass_at_k[EXACT_K])
    if exact.rare:
        of_coverage += (
            f" On the {_problems(exact.rare_problems)} that the base solves less than once in {1 / RARE:,.0f} "
            f"samples, it went from {exact.rare.before:.1%} to {exact.rare.after:.1%}."
        )
    discovery, forgetting = exact.discovery_p_value < LEVEL, exact.forgetting_p_value < LEVEL
    counts, first = exact.support[EXACT_K], exact.pass_at_k[1]
    of_discovery = (
        f"In {EXACT_K} samples it would gain {counts.expanded:.1f} problems and lose {counts.shrunk:.1f}. A model "
        f"that only grew surer would gain {counts.expanded_by_sharpening:.1f} ({_format_p(exact.discovery_p_value)}) "
        f"and lose {counts.shrunk_by_sharpening:.1f} ({_format_p(exact.forgetting_p_value)})."
    )
    headline = _headline(accuracy, (first.before, first.after), coverage, discovery, forgetting)
    reasons = {"accuracy": of_accuracy, "coverage": of_coverage, "discovery": of_discovery}
    return AuditVerdict(accuracy, coverage, discovery, forgetting, headline, reasons)


def with_truncation(
    verdict: AuditVerdict, truncation: Truncation, pass_at_1: tuple[float, float]
) -> AuditVerdict:
    """Name the length limit in the headline, where it can explain much of a clear change in accuracy."""
    change = pass_at_1[1] - pass_at_1[0]
    if verdict.accuracy not in ("up", "down") or truncation.explains / change < _NOTABLE_SHARE:
        return verdict
    share, rose = truncation.explains / change, verdict.accuracy == "up"
    cause = "finishing within the length limit" if rose else "running into the length limit"
    points = [f"{100 * abs(each):.1f}" for each in (truncation.explains, change)]
    amount = "all of it" if points[0] == points[1] else f"about {points[0]} of the {points[1]} points"
    before, after = truncation.cut_off
    account = (
        f"{cause} can explain {amount}: {before:.0%} of samples were cut off before, and {after:.0%} after."
    )
    if share >= MAIN_SHARE:
        headline = f"{_of_accuracy(verdict.accuracy, pass_at_1)}, but {account}"
    else:
        headline = f"{verdict.headline} But {account}"
    rest = ["none" if each is None else f"{each:.1%}" for each in truncation.accuracy_of_the_rest]
    reasons = dict(verdict.reasons)
    reasons["accuracy"] += f" Of the samples not cut off, {rest[0]} were right before and {rest[1]} after."
    if rose and verdict.discovery:
        reasons["discovery"] += " A problem also counts as gained where the base was only cut off."
    return replace(verdict, headline=headline, reasons=reasons)


def with_caveats(verdict: AuditVerdict, caveats: Sequence[Caveat]) -> AuditVerdict:
    verdict = replace(verdict, caveats=list(caveats))
    if verdict.is_spoiled:
        unjudged: dict[str, Any] = dict.fromkeys(
            ("accuracy", "coverage", "discovery", "forgetting", "reward")
        )
        verdict = replace(verdict, **unjudged, headline="")
    return replace(verdict, headline=led_by(caveats, verdict.headline))


def _leaves_no_room(test: SharpeningTest, support: Support) -> bool:
    """Return whether even gaining every problem is no excess, as for a model that is now nearly always right."""
    return bool(support.expanded) and not support.out_of_support and test.discovery_p_value >= LEVEL


def _direction(change: float, p_value: float) -> Direction:
    if p_value >= LEVEL:
        return "within noise"
    return "up" if change > 0 else "down"


def _of_accuracy(direction: Direction, pass_at_1: tuple[float, float]) -> str:
    before, after = pass_at_1
    if direction == "within noise":
        return f"Accuracy shows no clear change ({before:.1%} to {after:.1%})"
    return f"Accuracy {_VERBS[direction]} from {before:.1%} to {after:.1%}"


def _headline(
    accuracy: Direction | None,
    pass_at_1: tuple[float, float],
    coverage: Direction | None,
    discovery: bool | None,
    forgetting: bool | None,
) -> str:
    if accuracy is None:
        return "One problem is too few to judge."
    first = _of_accuracy(accuracy, pass_at_1)
    if coverage is None:
        return f"{first}. One sample a problem cannot show more."
    if coverage != "within noise":
        first += f", and {'more' if coverage == 'up' else 'fewer'} problems are solved"
    if discovery:
        return f"{first}. It solves problems that were out of its reach" + (
            ", and has forgotten others." if forgetting else "."
        )
    if forgetting:
        return f"{first}. It has forgotten some problems."
    if discovery is False and accuracy == "up":
        return f"{first}. Growing surer of what it could already do is enough to explain that."
    return f"{first}."


def _accuracy_reason(
    test: AccuracyTest, direction: Direction | None, pass_at_1: tuple[float, float], problems: int, k: int
) -> str:
    span = (
        f"95% interval {100 * test.interval[0]:+.1f} to {100 * test.interval[1]:+.1f}, "
        if test.interval
        else ""
    )
    text = (
        f"pass@1 went from {pass_at_1[0]:.1%} to {pass_at_1[1]:.1%}: "
        f"{100 * test.change:+.1f} points ({span}{_format_p(test.p_value)})."
    )
    if direction in ("up", "down"):
        return text
    if test.problems_needed is None:
        return f"{text} Four times the {problems:,} problems would halve the change that could hide here."
    samples = (
        f", or {max(test.samples_needed, k + 1):,} samples of each of these" if test.samples_needed else ""
    )
    return f"{text} {_would_take(test.problems_needed, problems)}{samples}."


def _coverage_reason(
    test: CoverageTest | None, direction: Direction | None, support: Support, problems: int, k: int
) -> str:
    if test is None:
        return "One sample does not show whether a model can solve a problem. Draw 16 or more of each."
    text = (
        f"In {k:,} samples it gained {_problems(support.expanded)} and lost {support.shrunk:,} "
        f"({_format_p(test.p_value)}). With no change at all, luck would give about "
        f"{test.noise_floor:.1f} of each."
    )
    if direction == "within noise" and test.problems_needed:
        text += f" {_would_take(test.problems_needed, problems)}."
    return text


def _discovery_reason(test: SharpeningTest | None, support: Support, k: int) -> str:
    if k == 1:
        return "That needs several samples of each problem too."
    detection_limit = (
        f"{k:,} samples can miss a success rate of up to {visible_rate(k):.{1 if k < 1000 else 3}%}"
    )
    detection_limit += ", and it takes 300 to see down to 1%." if k < 300 else "."
    if test is None:
        if support.expanded:
            return f"The base solved nothing, so these samples cannot show what was within its reach. {detection_limit}"
        return f"No problem was gained. {detection_limit}"
    if _leaves_no_room(test, support):
        return "It gained every problem that the base missed, as only growing surer might. Harder problems could tell."
    text = (
        f"A model that only grew surer would gain about {test.predicted_expanded:.1f} problems, "
        f"against the {support.expanded:,} seen ({_format_p(test.discovery_p_value)})"
    )
    if test.forgetting_p_value < LEVEL:
        text += f", and lose about {test.predicted_shrunk:.1f} "
        text += f"against the {support.shrunk:,} seen ({_format_p(test.forgetting_p_value)})"
    return f"{text}. {detection_limit}"


def _would_take(needed: int, problems: int) -> str:
    rounded = float(f"{max(needed, problems + 1):.2g}")
    return f"Telling a change of this size from noise would take about {max(rounded, problems + 1):,.0f} problems"


def _problems(count: int) -> str:
    return f"{count:,} problem{'s' * (count != 1)}"


def _format_p(value: float) -> str:
    if value < 0.001:
        return "p < 0.001"
    return f"p = {value:.3f}" if value < 0.1 else f"p = {value:.2f}"
