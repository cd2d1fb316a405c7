"""Selecting one of a run's evaluated steps as its model: the best by a measure, or the most concise."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from offleash.records.files import whole_rows
from offleash.records.run import RunFolder, by_step
from offleash.records.tally import Tally, tally

_ROUNDING, _STANDARD_ERRORS = 1e-9, 4


@dataclass(frozen=True)
class Highest:
    """The earliest step with the highest value of a measure."""

    measure: str
    eval_set: str | None = None
    """The one set that counts, or None if all are pooled."""

    @classmethod
    def named(cls, typed: str) -> Self:
        """Read `MEASURE` or `SET/MEASURE`, also after the `eval/` that trackers show or the `eval_` of TRL."""
        eval_set, _, measure = typed.strip().removeprefix("eval/").rpartition("/")
        return cls(measure.lower().removeprefix("eval_"), eval_set or None)

    def value(self, evaluation: Tally) -> float | None:
        # Exact figures are not offered: a second evaluation would repeat them, and so report what had chosen.
        return evaluation.sampled_figures().get(self.measure)

    def choose(self, tallies: Mapping[int, Tally]) -> int:
        values = {step: self.value(tallies[step]) for step in sorted(tallies)}
        return max(values, key=lambda step: -math.inf if (value := values[step]) is None else round(value, 9))


@dataclass(frozen=True)
class MostConcise:
    """The step with the fewest mean tokens, among those whose pass@1 is at most `points` below that of step 0."""

    points: float
    eval_set: str | None = None

    def choose(self, tallies: Mapping[int, Tally]) -> int:
        least = tallies[0].pass_at_k.get(1, 0) - self.points / 100 - _ROUNDING
        within = [step for step, each in tallies.items() if each.pass_at_k.get(1, 0) >= least]
        return min(within, key=lambda step: (tallies[step].mean_tokens, -step))


Criterion = Highest | MostConcise


class CheckpointSelector:
    def __init__(self, run: RunFolder, criterion: Criterion) -> None:
        self._run, self._criterion = run, criterion
        self._tallies: dict[int, Tally] = {}

    def tallies(self) -> dict[int, Tally]:
        """Return what the choice rests on, by step."""
        sets = {
            name: files for name, files in self._samples().items() if self._criterion.eval_set in (None, name)
        }
        for step in sorted(set.intersection(*map(set, sets.values()))) if sets else ():
            if step not in self._tallies:
                rows = ((name, row) for name, files in sets.items() for row in whole_rows(files[step]))
                self._tallies[step] = tally({**row, "id": (name, row["id"])} for name, row in rows)
        return self._tallies

    def best(self) -> int:
        """Return the best step, which may be 0."""
        return self._best_of(self.tallies())

    def best_saved(self) -> int:
        """Return the best of the steps whose weights are in a checkpoint or in `model/`.

        The best one's may have been deleted: by the user, or before it was graded again or a measure was added.
        """
        saved = {0, *self._run.checkpoints()}
        if self._run.model_folder.is_dir():
            saved.add(self._run.config().kept_step or 0)
        return self._best_of({step: each for step, each in self.tallies().items() if step in saved})

    def _best_of(self, candidates: Mapping[int, Tally]) -> int:
        return self._criterion.choose(candidates) if candidates else 0

    def rivals(self) -> set[int]:
        """Return the other steps that luck could have had chosen. Without any, the choice has biased nothing."""
        tallies, chosen = self.tallies(), self.best_saved()
        others = tallies.keys() - {chosen}
        if not (isinstance(self._criterion, Highest) and self._criterion.measure == "pass@1" and others):
            return others
        value, luck = self._criterion.value, _STANDARD_ERRORS * math.sqrt(2 * 0.25 / tallies[chosen].samples)
        return {
            step for step in others if (value(tallies[chosen]) or 0) - (value(tallies[step]) or 0) <= luck
        }

    def evaluations_since_best(self, counts: Callable[[int], bool]) -> int:
        """Only the steps for which `counts` holds are considered."""
        tallies = {step: each for step, each in self.tallies().items() if counts(step)}
        best = self._best_of(tallies)
        return sum(step > best for step in tallies)

    def reserve_for_selection(self, name: str, step: int) -> None:
        """Reserve an evaluation for selection only, so that the step is evaluated again for the report."""
        aside = self._run.selection_file(name, step)
        if not aside.exists():
            aside.parent.mkdir(parents=True, exist_ok=True)
            self._run.eval_file(name, step).rename(aside)

    def _samples(self) -> dict[str, dict[int, Path]]:
        """Return each set's first evaluation at each step, so that the choice never rests on a reported one."""
        sets = self._run.evaluations()
        for folder in self._run.selection_folder.glob("*/"):
            sets[folder.name] = sets.get(folder.name, {}) | by_step(folder, ".jsonl")
        return sets
