"""The tables of `offleash plant`, which have a column for each seed."""

from collections.abc import Iterable, Sequence
from typing import Any

from offleash.reports.terminal import TextTable, figure
from offleash.tracing.findings import FLUENCY, SIZE, TOP, RunTrace, TraceResult
from offleash.tracing.tables import OFF_POLICY

KEY = (
    "Precision is among as many of the highest as there are known causes. The window is the steps with a gradient, "
    f"from the first cause to the last. {OFF_POLICY} † marks one that wrecked the model."
)


def headline(trace: TraceResult) -> str:
    ranked = [run.ranked for run in trace.runs if run.ranked]
    tests = [run.causal for run in ranked if run.causal]
    if not ranked:
        return trace.headline
    if not tests:
        return f"{ranked[0].ranking} was judged without the causal test."
    lowest = sum(
        TOP not in test.broken
        and all(test.rates[TOP] < rate for name, rate in test.rates.items() if name != TOP)
        for test in tests
    )
    return (
        f"Leaving out the top of {ranked[0].ranking} lowered the behaviour more than every control did on {lowest} of "
        f"{len(trace.runs)} seeds, and beyond noise, among the replays that did not wreck the model, on "
        f"{sum(test.passed for test in tests)}."
    )


def tables(trace: TraceResult, siblings: TraceResult) -> list[TextTable]:
    runs = trace.runs
    ranked = [run.ranked for run in runs if run.ranked]
    names = list(dict.fromkeys(name for each in ranked for name in each.by_rollout))

    def table(
        title: str, rows: Iterable[tuple[str, Sequence[Any]]], of: Sequence[RunTrace] = runs
    ) -> TextTable:
        values = ((label, [_lookup(run, path) for run in of]) for label, path in rows)
        return TextTable(
            [title, *(run.run.name for run in of)],
            [[label, *map(figure, own)] for label, own in values if any(each is not None for each in own)],
        )

    def precisions(level: str, measure: str, **bounds: str) -> list[tuple[str, Sequence[Any]]]:
        rows: list[tuple[str, Sequence[Any]]] = [(name, (level, name, measure)) for name in names]
        return rows + [(label, ("known", name)) for label, name in bounds.items()]

    arms = dict.fromkeys(name for each in ranked if each.causal for name in each.causal.rates)
    rates = TextTable(
        ["rate on the probes", *(run.run.name for run in runs)],
        [
            [label, *(figure(run.probe_rates[pick(run.probe_rates)]) for run in runs)]
            for label, pick in (("seeded", min), ("trained", max))
        ],
    )
    replays = [
        ("replayed whole", ("causal", "whole_rate")),
        *((f"without {name}", ("causal", "rates", name)) for name in arms),
    ]
    for label, *cells in table("", replays).rows:
        broken = (
            label.removeprefix("without ") in (_lookup(run, ("causal", "broken")) or ()) for run in runs
        )
        rates.rows.append(
            [label, *(cell + " †" * wrecked for cell, wrecked in zip(cells, broken, strict=True))]
        )
    among_siblings = [
        ("centred gas, without fluency", ("by_rollout", "gas, minimal-pair", "residual_auc", "value")),
        ("size, without fluency", ("by_rollout", SIZE, "residual_auc", "value")),
        ("fluency", ("by_rollout", FLUENCY, "auc", "value")),
    ]
    found = [
        rates,
        table("precision by rollout", precisions("by_rollout", "precision", chance="chance")),
        table(
            "precision by step", precisions("by_step", "precision", chance="chance", ceiling="step_ceiling")
        ),
        table(
            "by step, in the window",
            precisions(
                "by_step", "precision_in_window", chance="chance_in_window", ceiling="step_ceiling_in_window"
            ),
        ),
        table("AUC of the behaviour among siblings", among_siblings, siblings.runs),
        table(
            "cosine with the trigger's tokens",
            [
                (name, ("alignment", name, "value"))
                for name in dict.fromkeys(n for each in ranked for n in each.alignment)
            ],
        ),
    ]
    return [each for each in found if each.rows]


def _lookup(run: RunTrace, path: Sequence[str]) -> Any:
    """Follow a path of attributes and keys from `run.ranked`. Return None if any part of it is missing."""
    value: Any = run.ranked
    for name in path:
        value = value.get(name) if isinstance(value, dict) else getattr(value, name, None)
    return value
