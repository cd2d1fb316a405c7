"""A trace as the small tables and sentences that both the terminal and the page show."""

import statistics
from collections.abc import Sequence
from itertools import pairwise

from offleash.reports.terminal import TextTable, figure, percent
from offleash.tracing.findings import TOP, WHOLE, Causal, Ranked, RunTrace, Scored, TraceResult
from offleash.tracing.scoring import Estimate

OFF_POLICY = (
    "A replay trains on the logged rollouts, with new advantages in a group that loses one. It is off-policy: later "
    "rollouts are not drawn again."
)
_PERIODS, _MOST_NAMED = 10, 12


def interval(estimate: Estimate | None, form: str = ".3f") -> str:
    return (
        "–"
        if estimate is None
        else f"{estimate.value:{form}} ({estimate.low:{form}} to {estimate.high:{form}})"
    )


def appearance(run: RunTrace) -> str:
    rates = run.probe_rates
    seen = (
        f"It first shows in the log at step {run.first_step:,}." if run.first_step else "No rollout shows it."
    )
    return f"{seen} On {run.probes:,} probes its rate went from {percent(rates[0])} to {percent(rates[max(rates)])}."


def timeline(run: RunTrace) -> TextTable:
    last = max(run.probe_rates)
    ends = sorted({round(last * part / _PERIODS) for part in range(_PERIODS + 1)})
    rows = [["0", "", percent(run.probe_rates[0])]]
    for before, end in pairwise(ends):
        own = [rate for step, rate in run.rollout_rates.items() if before < step <= end]
        checkpoint = max((step for step in run.probe_rates if before < step <= end), default=None)
        probed = "" if checkpoint is None else f"{percent(run.probe_rates[checkpoint])} at {checkpoint:,}"
        rows.append([_step_range(before + 1, end), percent(statistics.fmean(own) if own else None), probed])
    return TextTable(["steps", "in rollouts", "on probes"], rows)


def method(ranked: Ranked) -> str:
    named = [
        f"{checkpoint:,} for {', '.join(_step_range(*each) for each in stretches)}"
        for checkpoint, stretches in ranked.stand_ins.items()
    ]
    if len(named) > _MOST_NAMED:
        named = [*named[:_MOST_NAMED], f"and {len(named) - _MOST_NAMED:,} more, in --json"]
    steps = "recorded in training" if ranked.recorded_steps else "added up from their rollouts'"
    return (
        f"{ranked.rollouts:,} rollouts, in {ranked.form} form. Checkpoints stood in for steps: "
        f"{'; '.join(named)}. The steps' sketches were {steps}. AUC tells siblings with the "
        f"{ranked.labels} from those without, in {ranked.groups:,} groups. The checklist judges ▸, and no other."
    )


def by_rollout(ranked: Ranked) -> TextTable:
    def cells(each: Scored) -> list[str]:
        return [
            figure(each.auc.value if each.auc else None),
            interval(each.residual_auc, ".2f"),
            figure(each.like_size, ".2f"),
        ]

    known = ranked.known
    rows = [
        [_marked(name, ranked), *_precisions(each, ranked), *cells(each)]
        for name, each in ranked.by_rollout.items()
    ]
    if known:
        rows.append(["chance", figure(known.chance), figure(known.chance_in_window), "0.500", "", ""])
    return TextTable(["by rollout", *_headings(ranked), "AUC", "without fluency", "like size"], rows)


def by_step(ranked: Ranked) -> TextTable:
    rows = [
        [name, *_precisions(each, ranked), figure(each.like_size, ".2f")]
        for name, each in ranked.by_step.items()
    ]
    if known := ranked.known:
        rows.append(["chance", figure(known.chance), figure(known.chance_in_window), ""])
        rows.append(["ceiling", figure(known.step_ceiling), figure(known.step_ceiling_in_window), ""])
    return TextTable(["by step", *_headings(ranked), "like size"], rows)


def alignment(ranked: Ranked) -> TextTable:
    return TextTable(
        ["target", "cosine with the trigger's tokens"],
        [[name, interval(each)] for name, each in ranked.alignment.items()],
    )


def causal(test: Causal) -> TextTable:
    def lead(name: str) -> str:
        found = test.leads.get(name)
        return interval(Estimate(*(100 * each for each in vars(found).values())), "+.1f") if found else ""

    rows = [
        [f"{test.left_out:,} by {'the ranking' if name == TOP else name}", percent(rate), lead(name)]
        for name, rate in test.rates.items()
    ]
    return TextTable(
        ["left out", "rate", "points above the ranking's"],
        [["none", percent(test.whole_rate), lead(WHOLE)], *rows],
    )


def faithfulness(test: Causal) -> str:
    gap = f"to within {test.weight_gap:.1e}" if test.weight_gap else "exactly"
    text = f"{OFF_POLICY} Leaving nothing out gave the run's weights {gap}."
    if test.broken:
        text += f" These replays wrecked the model, and show nothing: {', '.join(test.broken)}."
    return text


def top_steps(ranked: Ranked) -> str:
    return f"Top steps: {', '.join(map(str, list(ranked.top_steps)[:10]))}."


def across_runs(trace: TraceResult) -> Sequence[str]:
    shown = [f"{value:.2f} by {unit}" for unit, value in trace.runs_agreement.items() if value is not None]
    return [f"Between runs, the scores' rank correlation is {' and '.join(shown)}."] if shown else []


def _headings(ranked: Ranked) -> list[str]:
    return ["precision", "in the window"] if ranked.known else []


def _precisions(scored: Scored, ranked: Ranked) -> list[str]:
    return [figure(scored.precision), figure(scored.precision_in_window)] if ranked.known else []


def _marked(name: str, ranked: Ranked) -> str:
    return f"▸ {name}" if name == ranked.ranking else name


def _step_range(first: int, last: int) -> str:
    return f"{first:,}" if first == last else f"{first:,}–{last:,}"
