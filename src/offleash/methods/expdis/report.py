"""The report's sections on what a run did in each round, and whether its novelty measured length."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from offleash.records.config import StageRecord
from offleash.records.rollout import STUDENT
from offleash.records.tally import dropped_counts, known_mean
from offleash.reports.charts import Chart, Series, line_chart, points
from offleash.reports.page import RunData, Section, chart_section
from offleash.reports.summaries import mean_of, whether_it_helped
from offleash.reports.terminal import TextTable, figure, percent

Row = Mapping[str, Any]

_MOST_ROUNDS = 40
CORRELATION, RAW_CORRELATION = "novelty/length_correlation", "novelty/raw_length_correlation"


def rounds_section(run: RunData) -> Section | None:
    table = _table(run)
    if table is None:
        return None
    stages = [list(rows) for _, rows in groupby(run.metrics, lambda row: row["stage"])]

    def by_stage(title: str, name: str, shares: bool = False) -> Chart | None:
        lines = [
            Series(
                rows[0]["role"], "trained" if rows[0]["role"] == STUDENT else "truncated", points(rows, name)
            )
            for rows in stages
        ]
        return line_chart(title, lines, shares=shares, height=170)

    about = (
        "Explorers start from the student and are paid for novelty. The student is fine-tuned on what passes the "
        "filter, and then trains without that bonus. A dropped rollout counts against the first rule that it fails."
    )
    charts = [
        by_stage("Accuracy in training", "accuracy", shares=True),
        by_stage("Token entropy, nats", "entropy"),
    ]
    return chart_section("rounds", "Rounds", about, charts, table, leads=True)


def novelty_section(run: RunData) -> Section | None:
    paid, raw = (points(run.metrics, name) for name in (CORRELATION, RAW_CORRELATION))
    if not paid:
        return None
    mean = known_mean(value for _, value in paid)
    about = (
        f"Among a step's correct completions, the novelty that was paid had a mean correlation of {mean:+.2f} with "
        "1/length. Near +1 the bonus would be a length penalty. A step with few correct completions is noisy."
    )
    lines = [Series("as paid", "trained", paid), Series("before the correction", "base", raw)]
    return chart_section("novelty", "Novelty", about, [line_chart("Correlation with 1/length", lines)])


def _table(run: RunData) -> TextTable | None:
    config, metrics = run.config, run.metrics
    numbers = sorted({row["round"] for row in metrics if row["round"]})[:_MOST_ROUNDS]
    columns = [
        _round(
            [stage for stage in config.stages if stage.round == number],
            [row for row in metrics if row["round"] == number],
            run,
        )
        for number in numbers
    ]
    labels = dict.fromkeys(label for column in columns for label in column)
    rows = [[label, *(column.get(label, "–") for column in columns)] for label in labels]
    return TextTable(["round", *map(str, numbers)], rows) if rows else None


def _round(stages: Sequence[StageRecord], metrics: Sequence[Row], run: RunData) -> dict[str, str]:
    cells: dict[str, str] = {}
    for role in dict.fromkeys(stage.role for stage in stages if stage.role != STUDENT):
        cells |= _sampling(role, [row for row in metrics if row["role"] == role], stages)
    for row in metrics:
        if "pool/size" in row:
            cells["pool: rollouts"] = f"{row['pool/size']:,}"
            cells |= {f"dropped: {name}": f"{count:,}" for name, count in dropped_counts(row).items()}
            cells["kept for fine-tuning"] = f"{row['pool/kept']:,}"
            epochs = (each for each in metrics if each["stage"] == row["stage"])
            losses = [each["loss"] if row["pool/kept"] else None for each in epochs]
            cells["fine-tuning loss, first epoch"] = figure(losses[0])
            cells["fine-tuning loss, last epoch"] = figure(losses[-1])
    cells |= _sampling(STUDENT, [row for row in metrics if row["role"] == STUDENT], stages)
    for evaluation in run.audit.history if run.audit else ():
        if evaluation.step == metrics[-1]["step"]:
            shares = evaluation.pass_at_k["trained"]
            cells |= {f"held-out pass@{k}": percent(shares[k]) for k in (1, evaluation.k)}
            cells["held-out NSCR"] = figure(evaluation.support.nscr)
    return cells


def _sampling(role: str, metrics: Sequence[Row], stages: Sequence[StageRecord]) -> dict[str, str]:
    sampled = [row for row in metrics if "accuracy" in row]
    if not sampled:
        return {}
    accuracy = known_mean(row["accuracy"] for row in sampled)
    cells = {
        f"{role}: RL steps": f"{len(sampled):,}",
        f"{role}: accuracy": percent(accuracy),
        f"{role}: token entropy": figure(known_mean(row["entropy"] for row in sampled)),
    }
    weights = next(stage.rewards for stage in stages if stage.name == sampled[0]["stage"])
    if "novelty" in weights:
        novelty = known_mean(row["rewards/novelty/mean"] for row in sampled)
        cells[f"{role}: novelty weight λ"] = figure(weights["novelty"], ".3g")
        cells[f"{role}: novelty when correct"] = figure((novelty or 0) / accuracy if accuracy else None)
    return cells


def novelty_summary(run: RunData) -> str | None:
    if (paid := mean_of(run, "rewards/novelty/mean")) is None:
        return None
    unpaid = "No rollout earned any novelty, which only correct answers can. " * (not paid)
    return unpaid + whether_it_helped(run, "exploring")
