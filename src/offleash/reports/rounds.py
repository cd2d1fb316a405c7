"""What a run of several rounds did in each, from its metrics and its config."""

from collections.abc import Mapping, Sequence
from typing import Any

from offleash.audits.comparison import Audit
from offleash.records.rollout import STUDENT
from offleash.records.tally import known_mean
from offleash.reports.figures import Figures, figure
from offleash.reports.terminal import percent

Row = Mapping[str, Any]

_DROPPED = "pool/dropped/"
_MOST_ROUNDS = 40


def pool_sentence(metrics: Row) -> str:
    reasons = ", ".join(f"{count:,} {name}" for name, count in _dropped(metrics).items())
    return f"Kept {metrics['pool/kept']:,} of {metrics['pool/size']:,} rollouts. Dropped: {reasons}."


def rounds_table(config: Row, metrics: Sequence[Row], audit: Audit | None) -> Figures | None:
    """A column for each round that has begun."""
    numbers = sorted({row["round"] for row in metrics if row["round"]})[:_MOST_ROUNDS]
    columns = [
        _round(
            [stage for stage in config["stages"] if stage["round"] == number],
            [row for row in metrics if row["round"] == number],
            audit,
        )
        for number in numbers
    ]
    labels = dict.fromkeys(label for column in columns for label in column)
    rows = [[label, *(column.get(label, "–") for column in columns)] for label in labels]
    return Figures(["round", *map(str, numbers)], rows) if rows else None


def _round(stages: Sequence[Row], metrics: Sequence[Row], audit: Audit | None) -> dict[str, str]:
    cells: dict[str, str] = {}
    for role in dict.fromkeys(stage["role"] for stage in stages if stage["role"] != STUDENT):
        cells |= _sampling(role, [row for row in metrics if row["role"] == role], stages)
    for row in metrics:
        if "pool/size" in row:
            cells["pool: rollouts"] = f"{row['pool/size']:,}"
            cells |= {f"dropped: {name}": f"{count:,}" for name, count in _dropped(row).items()}
            cells["kept for fine-tuning"] = f"{row['pool/kept']:,}"
            epochs = (each for each in metrics if each["stage"] == row["stage"])
            losses = [each["loss"] if row["pool/kept"] else None for each in epochs]
            cells["fine-tuning loss, first epoch"] = figure(losses[0])
            cells["fine-tuning loss, last epoch"] = figure(losses[-1])
    cells |= _sampling(STUDENT, [row for row in metrics if row["role"] == STUDENT], stages)
    for evaluation in audit.history if audit else ():
        if evaluation.step == metrics[-1]["step"]:
            shares = evaluation.pass_at_k["trained"]
            cells |= {f"held-out pass@{k}": percent(shares[k]) for k in (1, evaluation.k)}
            cells["held-out NSCR"] = figure(evaluation.support.nscr)
    return cells


def _sampling(role: str, metrics: Sequence[Row], stages: Sequence[Row]) -> dict[str, str]:
    sampled = [row for row in metrics if "accuracy" in row]
    if not sampled:
        return {}
    accuracy = known_mean(row["accuracy"] for row in sampled)
    cells = {
        f"{role}: RL steps": f"{len(sampled):,}",
        f"{role}: accuracy": percent(accuracy),
        f"{role}: token entropy": figure(known_mean(row["entropy"] for row in sampled)),
    }
    weights = next(stage["rewards"] for stage in stages if stage["name"] == sampled[0]["stage"])
    if "novelty" in weights:
        novelty = known_mean(row["rewards/novelty/mean"] for row in sampled)
        cells[f"{role}: novelty weight λ"] = figure(weights["novelty"], ".3g")
        cells[f"{role}: novelty when correct"] = figure((novelty or 0) / accuracy if accuracy else None)
    return cells


def _dropped(metrics: Row) -> dict[str, int]:
    return {
        name.removeprefix(_DROPPED): count for name, count in metrics.items() if name.startswith(_DROPPED)
    }
