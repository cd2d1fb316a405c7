"""The overthinking audit's tables, which both the terminal and the page show."""

from collections.abc import Callable, Mapping
from itertools import islice

from offleash.overthinking_audit import measuring
from offleash.overthinking_audit.patterns import UNRELIABLE
from offleash.reports.figures import MOST_ROWS
from offleash.reports.terminal import TextTable, figure, percent

By = Mapping[str, Mapping[str, measuring.Figures]]

KEY = "After each pattern: the traces that show it, and its share of all reasoning."
_MOST_COLUMNS, _MARKERS_SHOWN = 6, 6


def headline(whole: measuring.Figures, unit: str, step: int | None) -> str:
    at = "" if step is None else f" at step {step:,}"
    if not whole.flagged_share:
        return f"No overthinking was found in {whole.traces:,} traces{at}."
    name, largest = max(whole.patterns.items(), key=lambda item: item[1].share or 0)
    return (
        f"{percent(whole.flagged_share)} of the reasoning's {unit} are flagged{at}. "
        f"{name[0].upper()}{name[1:]} takes the most, {percent(largest.share)}."
    )


def tables(whole: measuring.Figures, unit: str, by: By, step: int | None) -> list[TextTable]:
    """Return a table for each `--by` column. A few values stand side by side, and many get a row each."""
    wide = {column: parts for column, parts in by.items() if len(parts) <= _MOST_COLUMNS}
    total = {"all" if step is None else f"step {step:,}": whole}
    return [
        *(
            _side_by_side(column, {} if measuring.is_step(column) else total, parts, unit)
            for column, parts in (wide or {"": {}}).items()
        ),
        *(_in_rows(column, parts, unit) for column, parts in by.items() if column not in wide),
    ]


def _side_by_side(
    column: str,
    whole: Mapping[str, measuring.Figures],
    parts: Mapping[str, measuring.Figures],
    unit: str,
) -> TextTable:
    every = [*whole.values(), *parts.values()]

    def row(label: str, shown: Callable[[measuring.Figures], str]) -> list[str]:
        return [label, *map(shown, every)]

    def pattern(name: str) -> list[str]:
        if name in UNRELIABLE:
            return row(name, lambda each: f"{each.patterns[name].traces:,}  {'–':>5}")
        return row(
            name,
            lambda each: f"{each.patterns[name].traces:,}  {percent(each.patterns[name].share):>5}",
        )

    def marker(word: str) -> list[str]:
        return row(f"“{word}”", lambda each: figure(each.markers_per_trace.get(word, 0), ".1f"))

    rows = [
        row("traces", lambda each: f"{each.traces:,}"),
        row(f"{unit}, mean", lambda each: f"{each.mean_length:,.0f}"),
        row(f"{unit}, median", lambda each: f"{each.median_length:,.0f}"),
        *map(pattern, every[0].patterns),
        row("flagged share", lambda each: percent(each.flagged_share)),
        row("markers in 1,000", lambda each: figure(each.markers_per_1000, ".1f")),
        row("markers a trace", lambda each: ""),
        *map(marker, islice(every[0].markers_per_trace, _MARKERS_SHOWN)),
        row("accuracy", lambda each: percent(each.accuracy)),
        row("outcome efficiency", lambda each: percent(each.outcome_efficiency)),
    ]
    return TextTable([column, *whole, *(value[-60:] for value in parts)], rows)


def _in_rows(column: str, parts: Mapping[str, measuring.Figures], unit: str) -> TextTable:
    rows = [
        [
            value[:60],
            f"{each.traces:,}",
            f"{each.median_length:,.0f}",
            percent(each.flagged_share),
            figure(each.markers_per_1000, ".1f"),
            percent(each.accuracy),
            percent(each.outcome_efficiency),
        ]
        for value, each in islice(parts.items(), MOST_ROWS)
    ]
    if len(parts) > MOST_ROWS:
        rows.append([f"and {len(parts) - MOST_ROWS:,} more, in --json", *[""] * 6])
    return TextTable(
        [column, "traces", f"median {unit}", "flagged", "markers in 1,000", "accuracy", "efficiency"], rows
    )
