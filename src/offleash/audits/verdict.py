"""Turning the audit's statistical tests into a verdict, in plain words."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from offleash.audits.accuracy import AccuracyTest
from offleash.audits.caveats import Caveat, led_by
from offleash.audits.exact import ExactChange, ExactComparison
from offleash.audits.sharpening import SharpeningTest
from offleash.audits.support import LEVEL, CoverageTest, Support, visible_rate
from offleash.audits.truncation import Truncation
from offleash.records.tally import EXACT_K, RARE

Direction = Literal["up", "down", "within noise"]

_REMEDY = (
    "In our study the maxrl recipe at a low --lr lost less coverage than GRPO. At twice that rate it did not."
)

# The headline mentions truncation if it can explain a notable share, and only truncation for a main share.
_NOTABLE_SHARE, _MAIN_SHARE = 0.25, 0.5


@dataclass(frozen=True)
class Tests:
    accuracy: AccuracyTest
    coverage: CoverageTest | None
    sharpening: SharpeningTest | None
    """None with one sample per problem, or if a side solves nothing and has no odds to multiply."""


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
            forgetting = tests.sharpening.forgetting_p_value < LEVEL
        else:
            discovery = None if support.expanded else False
            forgetting = None if support.shrunk else False
    reasons = {
        "accuracy": _accuracy_reason(tests.accuracy, accuracy, pass_at_1, problems, k),
        "coverage": _coverage_reason(tests.coverage, coverage, support, problems, k) + _remedy(coverage),
        "discovery": _discovery_reason(tests.sharpening, support, k),
    }
    return AuditVerdict(
        accuracy,
        coverage,
        discovery,
        forgetting,
        _headline(accuracy, coverage, discovery, forgetting),
        reasons,
    )


def with_exact_figures(verdict: AuditVerdict, exact: ExactComparison) -> AuditVerdict:
    """Judge accuracy and coverage by exact pass@k. Discovery is still judged by the samples."""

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
    return replace(
        verdict,
        accuracy=accuracy,
        coverage=coverage,
        headline=_headline(accuracy, coverage, verdict.discovery, verdict.forgetting, is_exact=True),
        reasons=verdict.reasons | {"accuracy": of_accuracy, "coverage": of_coverage + _remedy(coverage)},
    )


def with_truncation(verdict: AuditVerdict, truncation: Truncation, change: float) -> AuditVerdict:
    """Name the length limit in the headline, where it can explain much of a clear change in accuracy."""
    if verdict.accuracy not in ("up", "down") or truncation.explains / change < _NOTABLE_SHARE:
        return verdict
    share, rose = truncation.explains / change, verdict.accuracy == "up"
    cause = "finishing within the length limit" if rose else "running into the length limit"
    points = [f"{100 * abs(each):.1f}" for each in (truncation.explains, change)]
    amount = "all of it" if points[0] == points[1] else f"up to {points[0]} of the {points[1]} points"
    before, after = truncation.cut_off
    account = (
        f"{cause} can explain {amount}: {before:.0%} of samples were cut off before, and {after:.0%} after."
    )
    if share >= _MAIN_SHARE:
        headline = f"Accuracy {'rose' if rose else 'fell'}, but {account}"
    else:
        headline = f"{verdict.headline} But {account}"
    rest = ["none" if each is None else f"{each:.1%}" for each in truncation.accuracy_of_the_rest]
    reasons = dict(verdict.reasons)
    reasons["accuracy"] += (
        f" Of the samples not cut off, {rest[0]} were right before and {rest[1]} after. "
        "Evaluate both models with a larger --max-new-tokens to see what remains."
    )
    if rose and verdict.discovery:
        reasons["discovery"] += " A problem also counts as gained where the base was only cut off."
    return replace(verdict, headline=headline, reasons=reasons)


def with_caveats(verdict: AuditVerdict, caveats: Sequence[Caveat]) -> AuditVerdict:
    verdict = replace(verdict, caveats=list(caveats))
    if verdict.is_spoiled:
        verdict = replace(verdict, accuracy=None, coverage=None, discovery=None, forgetting=None, headline="")
    return replace(verdict, headline=led_by(caveats, verdict.headline))


def _remedy(coverage: Direction | None) -> str:
    return f" {_REMEDY}" if coverage == "down" else ""


def _direction(change: float, p_value: float) -> Direction:
    if p_value >= LEVEL:
        return "within noise"
    return "up" if change > 0 else "down"


def _headline(
    accuracy: Direction | None,
    coverage: Direction | None,
    discovery: bool | None,
    forgetting: bool | None,
    *,
    is_exact: bool = False,
) -> str:
    if accuracy is None:
        return "One problem is too few to judge."
    first = {
        "up": "Accuracy rose",
        "down": "Accuracy fell",
        "within noise": "Accuracy shows no clear change",
    }[accuracy]
    if coverage is None:
        return f"{first}. One sample a problem cannot show more."
    second = {
        "up": "more problems are solved",
        "down": "fewer problems are solved",
        "within noise": "neither does coverage"
        if accuracy == "within noise"
        else "coverage shows no clear change",
    }[coverage]
    if discovery is None and is_exact:
        return f"{first}, and {second}."
    if discovery:
        last = "It gained problems that sharpening does not explain" + (
            ", and forgot others." if forgetting else "."
        )
    elif discovery is None:
        last = "These samples cannot tell discovery from sharpening."
    elif forgetting:
        last = "It forgot some problems, and shows no sign of discovery."
    else:
        last = (
            "Sharpening is enough to explain it."
            if "up" in (accuracy, coverage)
            else "There is no sign of discovery."
        )
    return f"{first}, and {second}. {last}"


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
            return f"The base solved nothing, so strong enough sharpening would explain any gain. {detection_limit}"
        return f"No problem was gained. {detection_limit}"
    text = (
        f"Pure sharpening, at its best-fitting β of {test.beta:.2f}, would gain about {test.predicted_expanded:.1f} "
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
