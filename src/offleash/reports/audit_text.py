"""Printing an audit in the terminal."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table

from offleash.audits.caveats import Caveat, details
from offleash.audits.comparison import Audit, ChangedProblem
from offleash.audits.drift import ChangedReply
from offleash.audits.habits import Example
from offleash.audits.rewards_only import RewardAudit
from offleash.audits.verdict import NextStep
from offleash.reports import figures
from offleash.reports.terminal import TextTable, table, text

_CHANGES_SHOWN = 5
_STYLES = {"good": "green", "bad": "red", "doubtful": "yellow", "neutral": ""}


def print_headline(headline: str, caveats: Sequence[Caveat], console: Console) -> None:
    if headline:
        console.print(text(headline, "bold"))
    for detail in details(caveats):
        console.print(text(detail, "yellow"), soft_wrap=True)


def print_verdict(audit: Audit | RewardAudit, console: Console) -> None:
    print_headline(audit.verdict.headline, audit.verdict.caveats, console)
    print_next_step(audit.verdict.next_step, console)
    grid = Table.grid(padding=(0, 2))
    for question, answer, reason, tone in figures.findings(audit):
        grid.add_row(text(question), text(answer, _STYLES[tone]), text(reason, "dim"))
    console.print(grid)
    if isinstance(audit, Audit) and audit.commands:
        console.print(text("\nTo judge coverage and discovery, run these and audit their files:"))
        for command in audit.commands:
            console.print(text(f"  {command}"), soft_wrap=True)


def print_next_step(step: NextStep | None, console: Console) -> None:
    if step:
        console.print(text(f"{step.why}:"), text(f"  {step.command}\n", "cyan"), sep="\n", soft_wrap=True)


def print_replies(audit: Audit | RewardAudit, console: Console) -> None:
    """Show a few replies before and after, and each label's accuracy."""
    changed = audit.drift.most_changed[:1] if audit.drift and audit.drift.is_far else []
    examples: list[Example | ChangedReply] = [
        *(audit.replies.examples[:2] if audit.replies else ()),
        *changed,
    ]
    for each in examples:
        for line, style in (
            (each.prompt, "dim"),
            (f"  before: {each.before}", ""),
            (f"  after:  {each.after}", ""),
        ):
            _print_line(line, console, style)
    if isinstance(audit, Audit) and audit.floor and audit.floor.labels:
        _print_table(figures.labels(audit.floor), console)
    elif examples:
        console.print()


def print_audit(audit: Audit | RewardAudit, console: Console) -> None:
    if isinstance(audit, Audit):
        sides = f"{audit.base.name} → {audit.trained.name}"
        console.print(text(f"{sides}: {audit.problems:,} problems, k = {audit.k:,}\n"), soft_wrap=True)
    print_verdict(audit, console)
    console.print()
    print_replies(audit, console)
    if audit.replies:
        _print_table(figures.habits(audit.replies), console)
    if isinstance(audit, Audit):
        sampled = (figures.pass_at_k(audit), figures.outcomes(audit), figures.diversity(audit))
        for each in (*sampled, *figures.support_tables(audit), *figures.slices(audit)):
            _print_table(each, console)
        _print_changes("Gained, strongest evidence first", audit.gained, console)
        _print_changes("Lost, strongest evidence first", audit.lost, console)
        _print_changes("Still failing, the worst first", audit.failing, console)


def _print_table(figures: TextTable, console: Console) -> None:
    if rows := [row for row in figures.rows if set(row[1:]) != {"–"}]:
        console.print(table(figures.header, rows))


def _print_line(line: str, console: Console, style: str = "") -> None:
    console.print(text(line.replace("\n", " "), style), no_wrap=True, overflow="ellipsis")


def _print_changes(title: str, changes: Sequence[ChangedProblem], console: Console) -> None:
    if not changes:
        return
    more = (
        f" (the first {_CHANGES_SHOWN}; --html and --json have more)" if len(changes) > _CHANGES_SHOWN else ""
    )
    console.print(text(f"{title}{more}", "bold"))
    for change in changes[:_CHANGES_SHOWN]:
        _print_line(f"  {figures.evidence(change)}  {change.title}", console)
        if change.solved:
            _print_line(f"      solved: {'…' * (len(change.solved) > 60)}{change.solved[-60:]}", console)
        if found := figures.rarity(change):
            console.print(text(f"      {found}", "dim"), soft_wrap=True)
    console.print()
