"""A study's tables, which the terminal, the Markdown file and the page all show."""

from collections.abc import Mapping

from offleash.audits.caveats import details
from offleash.reports.markdown import escaped
from offleash.reports.terminal import TextTable
from offleash.studies.findings import Difference, Estimate, Findings
from offleash.studies.measures import (
    DISTANCE,
    DISTINCT,
    EDIT_SIZE,
    MEAN_TOKENS,
    MEDIAN_TOKENS,
    NSCR,
    OTHER_SKILL,
    TIME,
)

_DECIMALS = {
    NSCR: 3,
    DISTINCT: 2,
    OTHER_SKILL: 4,
    MEAN_TOKENS: 1,
    MEDIAN_TOKENS: 1,
    TIME: 2,
    EDIT_SIZE: 2,
    "human edit size": 2,
    DISTANCE: 3,
}


def label(measure: str) -> str:
    return measure.upper() if measure == NSCR else measure


def shown(measure: str, value: Estimate, sign: str = "") -> str:
    """Format an estimate as its mean ± half of its interval. Shares are shown in percentage points."""
    scale, decimals = (1, _DECIMALS[measure]) if measure in _DECIMALS else (100, 1)
    mean = f"{scale * value.mean:{sign}z.{decimals}f}".replace("-", "−")
    half_width = value.interval[1] - value.mean if value.interval else 0.0
    return f"{mean} ± {scale * half_width:.{decimals}f}" if half_width > 1e-12 else mean


def method(findings: Findings) -> str:
    [(unit, amount)] = findings.budget.items()
    kind = "exact" if findings.exact else "sampled"
    seeds = f"{len(findings.seeds)} seed{'s' * (len(findings.seeds) > 1)}"
    return (
        f"{seeds} · {amount:,.10g} {unit} a run · {kind} figures on {findings.problems:,} held-out problems"
    )


def results(findings: Findings) -> TextTable:
    def cells(measures: Mapping[str, Estimate]) -> list[str]:
        return [shown(name, measures[name]) if name in measures else "–" for name in findings.measures]

    rows = [["before training", *cells(findings.base)]]
    rows += [[name, *cells(arm.measures)] for name, arm in findings.arms.items()]
    return TextTable(["arm", *map(label, findings.measures)], rows)


def differences(findings: Findings) -> TextTable:
    def cell(measure: str, difference: Difference) -> str:
        mark = {"above": " ↑", "below": " ↓", "within noise": " ≈", None: ""}[difference.verdict]
        return shown(measure, difference, "+") + mark

    rows = [
        [name, *(cell(measure, arm.differences[measure]) for measure in findings.measures)]
        for name, arm in findings.arms.items()
        if arm.differences
    ]
    return TextTable([f"minus {findings.primary.against}", *map(label, findings.measures)], rows)


def spending(findings: Findings) -> TextTable:
    rows = [
        [name, f"{arm.spent['steps']:,.0f}", f"{arm.spent['tokens']:,.0f}", f"{arm.spent['seconds']:,.1f}"]
        for name, arm in findings.arms.items()
    ]
    return TextTable(["spent in a run", "steps", "generated tokens", "seconds"], rows)


KEY = (
    "Means over seeds ± 95% t-intervals; pass@k in per cent. Differences are paired by seed: ↑ above, ↓ below, "
    "≈ within noise. Only the primary comparison was named beforehand. Of the others, one in twenty clears the noise "
    "by chance."
)


def as_markdown(figures: TextTable) -> str:
    header, *rows = (f"| {' | '.join(map(escaped, row))} |" for row in (figures.header, *figures.rows))
    return "\n".join([header, "|---" + "|--:" * (len(figures.header) - 1) + "|", *rows])


def markdown(findings: Findings) -> str:
    parts = [
        f"# {escaped(findings.title)}",
        f"**{escaped(findings.primary.headline)}**",
        *map(escaped, details(findings.caveats)),
        method(findings),
        *map(escaped, findings.warnings),
        *(as_markdown(each(findings)) for each in (results, differences, spending)),
        KEY,
    ]
    return "\n\n".join(parts) + "\n"
