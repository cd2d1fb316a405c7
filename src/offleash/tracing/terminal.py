"""Printing a trace. The checklist comes first, so that no ranking is read without it."""

from rich.console import Console
from rich.table import Table

from offleash.reports.audit_text import print_next_step
from offleash.reports.terminal import text
from offleash.tracing import tables as trace_tables
from offleash.tracing.findings import TraceResult

_STYLES = {"passed": "green", "failed": "red", "not tested": "dim"}
_RUNS = _ROLLOUTS = 3


def print_checklist(trace: TraceResult, console: Console) -> None:
    if any(run.ranked for run in trace.runs):
        grid = Table.grid(padding=(0, 2))
        grid.add_column(no_wrap=True)
        for check in trace.checklist:
            grid.add_row(
                text(check.status, _STYLES[check.status]),
                text(f"{check.name}. ", "bold") + text(check.reason),
            )
        console.print(grid, "")
    console.print(text(trace.headline, "bold"), *map(text, trace_tables.across_runs(trace)))


def print_trace(trace: TraceResult, console: Console) -> None:
    """Print about 20 lines. The page has every table."""
    console.print(text(trace.headline, "bold"))
    for check in trace.checklist:
        if check.status == "failed":
            console.print(text("failed  ", "red") + text(f"{check.name}. {check.reason}"), soft_wrap=True)
    for run in trace.runs[:_RUNS]:
        console.print(text(f"{run.run}: {trace_tables.appearance(run)}"), soft_wrap=True)
    if ranked := next((run for run in trace.runs if run.ranked), None):
        assert ranked.ranked
        console.print(text(f"\nThe top rollouts of {ranked.run}:"))
        for each in ranked.ranked.top[:_ROLLOUTS]:
            line = text(f"  {each.key}  ", "bold") + text(" ".join(each.completion.split()))
            console.print(line, no_wrap=True, overflow="ellipsis")
    console.print()
    print_next_step(trace.next_step, console)
