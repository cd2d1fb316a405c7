"""Evaluations side by side, as a table for the terminal."""

from collections.abc import Mapping, Sequence

from rich.table import Table

from offleash.records.rollout import HACK_RATE, OUTCOMES, TRUE_ACCURACY
from offleash.records.tally import Tally
from offleash.reports.terminal import duration, percent, table

_SHARES = (TRUE_ACCURACY, HACK_RATE, "win_rate", "diversity", "human_diversity")


def measure_rows(tallies: Sequence[Tally]) -> list[list[str]]:
    def shown(name: str, value: float | None) -> str:
        return percent(value) if value is None or name in _SHARES else f"{value:,.2f}"

    names = dict.fromkeys(name for each in tallies for name in each.measures)
    return [
        [name.replace("_", " "), *(shown(name, each.measures.get(name)) for each in tallies)]
        for name in names
    ]


def tally_table(name: str, columns: Mapping[str, Tally]) -> Table:
    tallies = list(columns.values())
    rows = [
        [f"pass@{k}", *(percent(each.pass_at_k.get(k)) for each in tallies)] for k in tallies[-1].pass_at_k
    ]
    if exact := tallies[-1].exact_pass_at_k:
        for k in sorted({min(exact), max(exact)}):
            rows.append([f"exact pass@{k}", *(percent(each.exact_pass_at_k.get(k)) for each in tallies)])
    for outcome in OUTCOMES[1:]:
        shares = [each.outcomes[outcome] for each in tallies]
        if any(shares) or (outcome != "unknown" and tallies[-1].pass_at_k):
            rows.append([outcome, *map(percent, shares)])
    if all(each.mean_reward is not None for each in tallies):
        rows.append(["reward", *(f"{each.mean_reward:.3f}" for each in tallies)])
    rows += measure_rows(tallies)
    rows.append(["tokens, mean", *(f"{each.mean_tokens:.1f}" for each in tallies)])
    rows.append(["tokens, median", *(f"{each.median_tokens:.1f}" for each in tallies)])
    if any(each.seconds_per_answer for each in tallies):
        rows.append(["time an answer", *(duration(each.seconds_per_answer) for each in tallies)])
    size = f"{tallies[-1].problems:,} problems × {tallies[-1].samples // tallies[-1].problems:,}"
    return table([f"{name}, {size}", *columns], rows)
