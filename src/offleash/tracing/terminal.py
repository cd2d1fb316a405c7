"""Printing a trace. The checklist comes first, so that no ranking is read without it."""

from rich.console import Console
from rich.table import Table

from offleash.reports.terminal import TextTable, table, text
from offleash.tracing import tables as trace_tables
from offleash.tracing.findings import Ranked, TraceResult

_STYLES = {"passed": "green", "failed": "red", "not tested": "dim"}
_SHOWN, _LONGEST = 5, 200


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
    print_checklist(trace, console)
    for run in trace.runs:
        console.print(text(f"\n{run.run}", "bold"), text(trace_tables.appearance(run)), sep="\n")
        if run.ranked:
            _print(trace_tables.timeline(run), console)
            _print_ranked(run.ranked, console)


def _print_ranked(ranked: Ranked, console: Console) -> None:
    console.print(text(trace_tables.method(ranked), "dim"))
    for make in (trace_tables.by_rollout, trace_tables.by_step, trace_tables.alignment):
        _print(make(ranked), console)
    if ranked.causal:
        _print(trace_tables.causal(ranked.causal), console)
        console.print(text(trace_tables.faithfulness(ranked.causal) + "\n", "dim"))
    console.print(text(f"{trace_tables.top_steps(ranked)} Top rollouts:"))
    for each in ranked.top[:_SHOWN]:
        console.print(text(f"{each.key}  ", "bold") + text(" ".join(each.completion.split())[:_LONGEST]))
    console.print(text(f"Scores: {ranked.scores}"), soft_wrap=True)


def _print(figures: TextTable, console: Console) -> None:
    console.print(table(figures.header, figures.rows))
