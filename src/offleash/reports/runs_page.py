"""The page that overlays the curves of several runs, and says how their results and settings differ."""

import json
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

from offleash.audits.across_runs import SharedProblems
from offleash.audits.caveats import Caveat, details, led_by
from offleash.audits.reading import evaluated_steps
from offleash.audits.support import LEVEL
from offleash.audits.tallying import pooled_tally
from offleash.records.rollout import STUDENT
from offleash.records.run import RunFolder
from offleash.reports.charts import STYLES, Point, Series, line_chart, pass_at_k_chart, points
from offleash.reports.page import Section, chart_section, write_page
from offleash.reports.terminal import TextTable, percent

ABOUT_DIFFERENCES = (
    "Differences are in points, from the first run, with 95% intervals over the problems. Another seed of a run may "
    "differ by more than that: a study measures it."
)
_CURVES = {
    "reward": "Reward",
    "accuracy": "Accuracy in training",
    "entropy": "Token entropy, nats",
    "completions/mean_length": "Length, tokens",
    "frac_reward_zero_std": "Groups whose rewards are equal",
    "grad_norm": "Gradient norm",
    "kl": "KL to the start",
}


def results_table(shared: SharedProblems) -> TextTable:
    ks = list(next(iter(shared.differences.values())))

    def cells(name: str, k: int) -> list[str]:
        if name not in shared.differences:
            return [percent(shared.pass_at_k[name][k]), ""]
        change = shared.differences[name][k]
        low, high = (100 * end for end in change.interval)
        noise = ", within noise" if change.p_value >= LEVEL else ""
        return [
            percent(change.after),
            f"{100 * (change.after - change.before):+.1f} ({low:+.1f} to {high:+.1f}){noise}",
        ]

    rows = [
        [name, f"{step:,}", *(cell for k in ks for cell in cells(name, k))]
        for name, step in shared.steps.items()
    ]
    label = f"{shared.problems:,} shared problems" + ", exact" * shared.exact
    return TextTable([label, "step", *(heading for k in ks for heading in (f"pass@{k}", "difference"))], rows)


def settings_table(names: Sequence[str], settings: Mapping[str, Mapping[str, Any]]) -> TextTable:
    def shown(value: Any) -> str:
        written = "default" if value is None else value if isinstance(value, str) else json.dumps(value)
        return written if len(written) <= 80 else f"…{written[-79:]}"

    return TextTable(
        ["setting", *names], [[key, *map(shown, values.values())] for key, values in settings.items()]
    )


def write_runs_page(
    path: Path,
    runs: Mapping[str, RunFolder],
    shared: SharedProblems | None,
    settings: Mapping[str, Mapping[str, Any]],
    warnings: Sequence[str],
    caveats: Sequence[Caveat],
) -> None:
    styles = dict(zip(runs, cycle(STYLES)))

    def lines(by_run: Mapping[str, Sequence[Point]]) -> list[Series]:
        return [Series(name, styles[name], own) for name, own in by_run.items()]

    # An explorer's figures are another model's, and would make one run's line jump between the two.
    metrics = {name: [row for row in run.metrics() if row["role"] == STUDENT] for name, run in runs.items()}
    charts = [
        line_chart(
            "pass@1 in each run's evaluations",
            lines({name: _accuracies(run) for name, run in runs.items()}),
            shares=True,
        ),
        *(
            line_chart(
                title,
                lines({name: points(rows, metric) for name, rows in metrics.items()}),
                shares=metric in ("accuracy", "frac_reward_zero_std"),
            )
            for metric, title in _CURVES.items()
        ),
    ]
    results: dict[str, Any] = {
        "headline": led_by(caveats),
        "caveats": details(caveats),
        "warnings": warnings,
        "table": None,
    }
    if shared:
        curves = lines({name: list(own.items()) for name, own in shared.pass_at_k.items()})
        chart = pass_at_k_chart(curves, height=210)
        results |= {"about": ABOUT_DIFFERENCES, "table": results_table(shared), "chart": chart}
    about_settings = (
        "The runs differ in these, and in no others." if settings else "The runs have the same settings."
    )
    sections = [
        Section("results", "Results", results),
        chart_section("learning", "Learning curves", "Each line is one run.", charts),
        Section(
            "differing",
            "Settings",
            {"about": about_settings, "tables": [settings_table(list(runs), settings)] if settings else []},
            "arms",
        ),
    ]
    write_page(path, f"{len(runs)} runs compared", " · ".join(runs), sections)


def _accuracies(run: RunFolder) -> list[Point]:
    tallies = {step: pooled_tally(run, step) for step in evaluated_steps(run, all_of_them=True)}
    return [
        (step, (each.exact_pass_at_k or each.pass_at_k)[1])
        for step, each in tallies.items()
        if each.pass_at_k
    ]
