"""Printing an audit in the terminal."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table

from offleash.audits.caveats import Caveat, details
from offleash.audits.comparison import Audit, ChangedProblem
from offleash.reports import figures
from offleash.reports.terminal import table, text

_CHANGES_SHOWN = 5


def print_headline(headline: str, caveats: Sequence[Caveat], console: Console) -> None:
    if headline:
        console.print(text(headline, "bold"))
    for detail in details(caveats):
        console.print(text(detail, "yellow"), soft_wrap=True)


def print_verdict(audit: Audit, console: Console) -> None:
    print_headline(audit.verdict.headline, audit.verdict.caveats, console)
    grid = Table.grid(padding=(0, 2))
    for question, answer, reason in figures.findings(audit):
        grid.add_row(
            text(question),
            text(answer, {"up": "green", "yes": "green", "down": "red"}.get(answer, "")),
            text(reason, "dim"),
        )
    console.print(grid)
    if audit.commands:
        console.print(text("\nTo judge coverage and discovery, run these and audit their files:"))
        for command in audit.commands:
            console.print(text(f"  {command}"), soft_wrap=True)


def print_audit(audit: Audit, console: Console) -> None:
    console.print(
        text(f"{audit.base.name} → {audit.trained.name}: {audit.problems:,} problems, k = {audit.k:,}\n"),
        soft_wrap=True,
    )
    print_verdict(audit, console)
    makers = (figures.pass_at_k, figures.support, figures.ratios, figures.outcomes, figures.diversity)
    for each in (*(make(audit) for make in makers), *figures.slices(audit)):
        if rows := [row for row in each.rows if set(row[1:]) != {"–"}]:
            console.print(table(each.header, rows))
    _print_changes("Gained", audit.gained, console)
    _print_changes("Lost", audit.lost, console)


def _print_changes(title: str, changes: Sequence[ChangedProblem], console: Console) -> None:
    if not changes:
        return
    more = (
        f" (the first {_CHANGES_SHOWN}; --html and --json have more)" if len(changes) > _CHANGES_SHOWN else ""
    )
    console.print(text(f"{title}, strongest evidence first{more}", "bold"))
    for change in changes[:_CHANGES_SHOWN]:
        lines = [f"  {figures.evidence(change)}  {change.id}  {change.prompt or ''}"]
        if change.solved:
            lines.append(f"      solved: {'…' * (len(change.solved) > 60)}{change.solved[-60:]}")
        for line in lines:
            console.print(text(line.replace("\n", " ")), no_wrap=True, overflow="ellipsis")
        if found := figures.rarity(change):
            console.print(text(f"      {found}", "dim"), soft_wrap=True)
    console.print()
