"""Turning a run's sketches and targets into rankings, by rollout and by step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from offleash.records.lineage import logged_steps
from offleash.records.sketches import Sketches, SketchFile, folded
from offleash.tracing.comparison import controls
from offleash.tracing.estimators import Block, estimate, in_form
from offleash.tracing.history import History
from offleash.tracing.rollout_table import RolloutTable, Values, trained
from offleash.tracing.scoring import mean_by, round_for_ties
from offleash.tracing.targets import Targets
from offleash.user_code.calling import call_with, name_of, running

Estimator = str | Callable[..., Any]


@dataclass(frozen=True)
class Rankings:
    judged: str
    by_rollout: dict[str, Values]
    by_step: dict[str, Values]
    by_draw: list[Values]
    """The judged ranking's scores against the target of each draw alone."""


@dataclass(frozen=True)
class Ranker:
    """Scores a run's stored sketches with every estimator, against every target."""

    history: History
    rollout_table: RolloutTable
    sketches: SketchFile
    fluency: Values
    form: str

    @property
    def has_recorded_steps(self) -> bool:
        return SketchFile(self.history.run.sketches_file).rows >= self.history.last

    def rank(self, targets: Targets, estimator: Estimator, target: str) -> Rankings:
        def as_columns(by_checkpoint: dict[int, Sketches]) -> dict[int, Sketches]:
            """Give each target's mean over the draws, followed by the judged target of each draw."""
            return {
                checkpoint: np.concatenate([each.mean(1), each[targets.names.index(target)]])
                for checkpoint, each in by_checkpoint.items()
            }

        columns, for_adam = as_columns(targets.by_checkpoint), as_columns(targets.for_adam or {})
        by_rollout, sizes = estimate(self._rollout_blocks, columns, for_adam)
        by_step, step_sizes = estimate(self._step_blocks, columns, for_adam)
        _, steps = np.unique(self.rollout_table.steps, return_inverse=True)
        by_step = {name: scores[steps] for name, scores in by_step.items()}
        judged = name_of(estimator) if callable(estimator) else estimator
        if callable(estimator):
            by_rollout[judged] = self._by_function(estimator, columns[self.history.last])
            by_step[judged] = np.stack([mean_by(steps, column) for column in by_rollout[judged].T], 1)

        def named(estimates: dict[str, Values], others: dict[str, Values]) -> dict[str, Values]:
            found = {
                f"{name}, {each}": scores[:, column]
                for name, scores in estimates.items()
                for column, each in enumerate(targets.names)
            }
            return {name: round_for_ties(scores) for name, scores in (found | others).items()}

        own = controls(self.rollout_table, sizes, self.fluency)
        # A step's advantages add up to 0, so its control is their spread.
        of_steps = {name: mean_by(steps, scores) for name, scores in own.items()}
        of_steps |= {
            "size": step_sizes[steps],
            "advantage": mean_by(steps, np.abs(self.rollout_table.advantages)),
        }
        by_draw = list(by_rollout[judged].T[len(targets.names) :])
        return Rankings(f"{judged}, {target}", named(by_rollout, own), named(by_step, of_steps), by_draw)

    def _block(self, step: int, sketches: Sketches, scale: float = 1.0) -> Block:
        history = self.history
        return Block(sketches, scale * history.lrs[step], history.stand_ins[step], history.clip_factors[step])

    def _read(self, place: slice, form: str) -> Sketches:
        sketches = self.sketches.read(place.start, place.stop - place.start)
        return in_form(sketches, form, self.rollout_table.groups[place], self.rollout_table.advantages[place])

    def _rollout_blocks(self) -> Iterator[Block]:
        places = list(self.rollout_table.places())
        usual = len(self.rollout_table.keys) / len(places)
        for step, place in places:
            # A rollout moves the weights further where fewer others share its optimiser step.
            batch = (place.stop - place.start) / self.history.updates[step]
            yield self._block(step, self._read(place, self.form), usual / batch)

    def _step_blocks(self) -> Iterator[Block]:
        recorded = SketchFile(self.history.run.sketches_file) if self.has_recorded_steps else None
        for step, place in self.rollout_table.places():
            if recorded:
                yield self._block(step, folded(recorded.read(step - 1, 1), self.sketches.buckets))
            else:
                mean = self._read(place, "weighted").mean(0, keepdims=True)
                yield self._block(step, mean, self.history.updates[step])

    def _by_function(self, function: Callable[..., Any], targets: Sketches) -> Values:
        """Score the rollouts with a user's estimator, calling it once for each step and target."""
        logged = (
            rows for _, every in logged_steps(self.history.run, self.history.last) if (rows := trained(every))
        )
        remedy = "It must take `sketches` and `target`, and return a finite number for each rollout."
        found = []
        for (step, place), rows in zip(self.rollout_table.places(), logged, strict=True):
            offered = {
                "sketches": self._read(place, self.form),
                "advantages": self.rollout_table.advantages[place],
                "fluency": self.fluency[place],
            }
            for target in targets:
                copies = {name: each.copy() for name, each in {**offered, "target": target}.items()}
                with running(f"--estimator {name_of(function)}", f"That was in step {step}. {remedy}"):
                    found.append(np.asarray(call_with(function, {**copies, "rollouts": rows}), float))
                    if found[-1].shape != (len(rows),) or not np.isfinite(found[-1]).all():
                        raise ValueError(f"{len(rows)} rollouts got {str(found[-1])[:80]}")
        return np.stack([np.concatenate(found[column :: len(targets)]) for column in range(len(targets))], 1)
