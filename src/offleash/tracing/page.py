"""A trace's HTML page. Each traced run's report includes the same sections."""

from collections.abc import Sequence
from pathlib import Path

from offleash.reports.charts import Series, line_chart
from offleash.reports.page import Section, write_page
from offleash.tracing import tables as trace_tables
from offleash.tracing.findings import RunTrace, TraceResult

_TONES = {"passed": "gained", "failed": "lost", "not tested": "base"}


def write(path: Path, trace: TraceResult, before: Sequence[Section] = ()) -> None:
    runs = f"{len(trace.runs)} runs" if len(trace.runs) > 1 else trace.runs[0].run.name
    write_page(
        path, "Which rollouts taught this?", f"{trace.behavior[:200]} · {runs}", [*before, *sections(trace)]
    )


def sections(trace: TraceResult, only: Path | None = None) -> list[Section]:
    """With `only`, return the sections for the report of that one run."""
    runs = [run for run in trace.runs if only is None or run.run.resolve() == only.resolve()] or trace.runs
    ranked = [(run.run.name if len(runs) > 1 else None, run.ranked) for run in runs if run.ranked]
    checklist = {
        "behavior": trace.behavior,
        "headline": trace.headline,
        "checks": [(check, _TONES[check.status]) for check in trace.checklist] if ranked else [],
        "remarks": trace_tables.across_runs(trace),
        "warnings": trace.warnings,
        "next_step": trace.next_step,
    }
    rankings = [
        {
            "name": name,
            "method": trace_tables.method(each),
            "tables": [
                trace_tables.by_rollout(each),
                trace_tables.by_step(each),
                trace_tables.alignment(each),
            ],
            "causal": each.causal
            and (trace_tables.causal(each.causal), trace_tables.faithfulness(each.causal)),
        }
        for name, each in ranked
    ]
    top = [{"name": name, "steps": trace_tables.top_steps(each), "ranked": each} for name, each in ranked]
    found = [
        Section("checklist", "Can the trace be trusted?", checklist),
        Section("timeline", "When it appeared", {"runs": [_timeline(run, len(runs) > 1) for run in runs]}),
        Section("top_rollouts", "Top rollouts", {"runs": top}),
        Section("rankings", "Estimators and controls", {"runs": rankings}),
    ]
    return found if ranked else found[:2]


def _timeline(run: RunTrace, named: bool) -> dict[str, object]:
    series = [
        Series("in rollouts", "trained", list(run.rollout_rates.items())),
        Series("on probes", "lost", sorted(run.probe_rates.items())),
    ]
    chart = line_chart(run.run.name if named else "The behaviour's rate", series, shares=True)
    return {"chart": chart, "sentence": trace_tables.appearance(run)}
