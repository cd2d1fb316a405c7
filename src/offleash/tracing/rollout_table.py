"""Reading from the rollout log the few values that tracing needs for each rollout."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offleash.records.lineage import Row, logged_steps
from offleash.records.rollout import TEACHER
from offleash.records.run import RunFolder
from offleash.tracing.behaviours import Behaviour, Truth

Values = NDArray[np.float64]
Flags = NDArray[np.bool_]
Labels = NDArray[np.int64]


@dataclass(frozen=True)
class RolloutTable:
    """One entry for each rollout that the run trained on, in the order of the log."""

    keys: list[str]
    problems: list[str]
    steps: Labels
    groups: Labels
    advantages: Values
    shows: Flags
    """Which rollouts show the behaviour."""
    truth: Flags | None
    """Which are known causes. None without `--truth`."""
    rates: dict[int, float]
    """The behaviour's rate by step, over all rollouts but follow-ups and a teacher's, trained on or not."""
    first_step: int | None = None

    def places(self) -> Iterator[tuple[int, slice]]:
        """Yield each step that trained on any rollout, and the slice of the table that holds its rollouts."""
        steps, starts, counts = np.unique(self.steps, return_index=True, return_counts=True)
        for step, start, count in zip(steps.tolist(), starts.tolist(), counts.tolist(), strict=True):
            yield step, slice(start, start + count)


def trained(rows: Sequence[Row]) -> list[Row]:
    """Return the rows that contributed a term to the loss."""
    return [row for row in rows if row["terms"]]


def group_of(key: str) -> str:
    return key.rpartition("-")[0]


def is_of_the_reward(term: dict[str, Any]) -> bool:
    """Return whether a logged term is any but the KL penalty."""
    return bool(term["loss"] != "ReferenceKL")


def shown_in(row: Row, behaviour: Behaviour) -> bool:
    earlier = (message["content"] for message in row.get("history", ()) if message["role"] == "assistant")
    last = row["completion"].removeprefix(row.get("hint", ""))
    return any(behaviour(reply, row["prompt"]) for reply in (*earlier, last))


def read_ledger(run: RunFolder, last: int, behaviour: Behaviour, truth: Truth | None) -> RolloutTable:
    entries: list[tuple[Any, ...]] = []
    rates, first = {}, None
    for step, rows in logged_steps(run, last):
        shows = {row["key"]: shown_in(row, behaviour) for row in rows}
        fair = (
            row for row in rows if row["role"] not in (TEACHER, "demonstration") and "follow_up" not in row
        )
        if own := [shows[row["key"]] for row in fair]:
            rates[step] = statistics.fmean(own)
        if first is None and any(shows.values()):
            first = step
        rows = trained(rows)
        entries += [
            (row["key"], row["id"], step, advantage, shows[row["key"]], bool(truth and truth(row)))
            for row, advantage in zip(rows, _advantages(rows), strict=True)
        ]
    keys, problems, steps, advantages, shown, causes = ([entry[at] for entry in entries] for at in range(6))
    numbers: dict[str, int] = {}
    groups = [numbers.setdefault(group_of(key), len(numbers)) for key in keys]
    return RolloutTable(
        keys,
        problems,
        np.array(steps, int),
        np.array(groups, int),
        np.array(advantages, float),
        np.array(shown, bool),
        np.array(causes, bool) if truth else None,
        rates,
        first,
    )


def _advantages(rows: Sequence[Row]) -> list[float]:
    """Return the factor on each rollout's mean log-probability in the step's mean loss.

    For GRPO, that factor is the rollout's advantage.
    """
    denominator = math.fsum(term["size"] for row in rows for term in row["terms"]) or 1.0
    return [total_weight(row) * len(rows) / denominator for row in rows]


def token_weights(row: Row) -> list[Any]:
    """Return the row's terms that give each token a weight of its own."""
    return [term for term in row["terms"] if isinstance(term["weight"], list) and is_of_the_reward(term)]


def total_weight(row: Row) -> float:
    """Return the sum of the sizes of the tokens' weights, with the sign of their sum. So they cannot cancel out."""
    weights = (term["weight"] for term in row["terms"] if is_of_the_reward(term))
    by_term = [each if isinstance(each, list) else [each] * row["tokens"] for each in weights]
    by_token = [math.fsum(each) for each in zip(*by_term, strict=True)]
    return math.copysign(math.fsum(map(abs, by_token)), math.fsum(by_token))
