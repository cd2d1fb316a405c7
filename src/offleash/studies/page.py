"""A study's HTML page."""

from pathlib import Path

from offleash.audits.caveats import details
from offleash.records.tally import doubling
from offleash.reports.charts import STYLES, Cross, Series, pass_at_k_chart, trade_off
from offleash.reports.page import Section, write_page
from offleash.studies import tables as study_tables
from offleash.studies.findings import Comparison, Estimate, Findings, is_better


def write(path: Path, findings: Findings) -> None:
    cards = [_card(findings.primary, name) for name in findings.primary.differences]
    tables = [each(findings) for each in (study_tables.results, study_tables.differences)]
    sections = [
        Section(
            "primary",
            "Primary comparison",
            {"findings": findings, "cards": cards, "caveats": details(findings.caveats)},
        ),
        _curves(findings),
        Section("arms", "Arms", {"tables": tables, "about": study_tables.KEY}),
        Section(
            "budget",
            "Budget",
            {"table": study_tables.spending(findings)},
        ),
    ]
    write_page(path, findings.title, study_tables.method(findings), sections)


def _card(primary: Comparison, measure: str) -> tuple[str, str, str, str]:
    """Return a measure's label, style, verdict and amount."""
    difference = primary.differences[measure]
    verdict = "not judged" if measure in primary.spoiled else difference.verdict
    return (
        study_tables.label(measure),
        {True: "gained", False: "lost", None: "base"}[is_better(measure, verdict)],
        verdict or "cannot tell",
        study_tables.shown(measure, difference, "+") + " points" * measure.startswith("pass@"),
    )


def _curves(findings: Findings) -> Section | None:
    k = findings.k
    if k == 1:
        return None

    def cross(name: str, measures: dict[str, Estimate], filled: bool = True) -> Cross:
        x, y = measures["pass@1"], measures[f"pass@{k}"]
        return Cross(name, (x.mean, y.mean), x.interval, y.interval, filled)

    def curve(measures: dict[str, Estimate]) -> list[tuple[float, float]]:
        return [(n, measures[f"pass@{n}"].mean) for n in doubling(k)]

    crosses = {("before training", "base"): [cross("before training", findings.base)]}
    curves = [Series("before training", "base", curve(findings.base))]
    own = {name: arm for name, arm in findings.arms.items() if not arm.swept}
    for index, (name, arm) in enumerate(own.items()):
        style = STYLES[index % len(STYLES)]
        variants = {label: each for label, each in findings.arms.items() if each.arm == name}
        crosses[name, style] = [
            cross(label, each.measures, not each.swept) for label, each in variants.items()
        ]
        curves.append(Series(name, style, curve(arm.measures)))
    charts = [
        trade_off(f"pass@{k} against pass@1", crosses, "pass@1", f"pass@{k}"),
        pass_at_k_chart(curves, height=300),
    ]
    return Section(
        "trade_off", "Accuracy and coverage", {"charts": charts, "swept": len(own) < len(findings.arms)}
    )
