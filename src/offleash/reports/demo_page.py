"""The demo's page shows the exact pass@k of runs that began from one model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from offleash.audits.comparison import Audit
from offleash.records.tally import EXACT_K
from offleash.reports.charts import Series, pass_at_k_chart
from offleash.reports.page import Section, write_page
from offleash.reports.sections import verdict
from offleash.reports.terminal import TextTable, percent

_BASE = "before training"


def curves_of(audits: Mapping[str, Audit]) -> dict[str, dict[int, float]]:
    """Return the exact pass@k of the base, and then that of each run."""
    changes = {name: audit.exact.pass_at_k for name, audit in audits.items() if audit.exact}
    base = {k: each.before for k, each in next(iter(changes.values())).items()}
    return {_BASE: base} | {name: {k: each.after for k, each in own.items()} for name, own in changes.items()}


def demo_table(audits: Mapping[str, Audit]) -> TextTable:
    ks = (1, 16, EXACT_K)
    rows = [[name, *(percent(curve[k]) for k in ks)] for name, curve in curves_of(audits).items()]
    return TextTable(["exact", *(f"pass@{k}" for k in ks)], rows)


def _verdict(name: str, audit: Audit) -> Section:
    section = verdict(replace(audit, verdict=replace(audit.verdict, next_step=None)))
    return replace(section, name=name.lower(), title=name, template=section.name)


def write_demo_page(path: Path, audits: Mapping[str, Audit], steps: int) -> None:
    series = [
        Series(name, style, list(curve.items()))
        for (name, curve), style in zip(curves_of(audits).items(), ("base", "lost", "trained"), strict=True)
    ]
    chart = pass_at_k_chart(series)
    about = (
        "The left of a curve is accuracy, and its right is coverage: the share of problems that the model can solve "
        "at all. Each problem has one correct reply, so these curves are computed from its probability, with no "
        "sampling noise."
    )
    sections = [
        Section("pass_at_k", "pass@k", {"about": about, "chart": chart, "tables": [demo_table(audits)]}),
        *(_verdict(name, audit) for name, audit in audits.items()),
    ]
    problems = next(iter(audits.values())).problems
    write_page(
        path, " and ".join(audits), f"sums · {steps:,} steps each · {problems:,} unseen problems", sections
    )
