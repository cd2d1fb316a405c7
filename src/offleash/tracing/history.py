"""A run's history lets a learner go back to any checkpoint, or go through the run's steps again."""

from collections.abc import Collection, Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any

from offleash.engine.averaging import MovingAverage, with_top_tokens
from offleash.engine.learner import Learner
from offleash.engine.terms import ReferenceKL, Term
from offleash.engine.weights import WEIGHTS, largest_gap, load_optimiser, load_weights, save_weights
from offleash.errors import OffleashError
from offleash.methods.registry import LOSSES
from offleash.records.lineage import Row, logged_steps, origins, stand_ins
from offleash.records.run import RunFolder, step_name
from offleash.records.seeds import digest
from offleash.settings import OptimiserSettings
from offleash.tracing.leaving_out import rollout_of, with_advantages_without
from offleash.training.checkpoints import AVERAGE, find_damage
from offleash.training.optimising import optimise, parts_of
from offleash.training.progress import Progress

# Increase this with every change that can move a replay's result, so that cached replies are not reused.
_REPLAY_VERSION = 2


class History:
    def __init__(
        self, run: RunFolder, settings: OptimiserSettings, learner: Learner, scratch: Path, progress: Progress
    ) -> None:
        """`learner` must hold the run's starting weights."""
        self.run, self.settings, self.learner, self.progress = run, settings, learner, progress
        self.config, self._scratch = run.config(), scratch
        if damage := next(filter(None, map(find_damage, run.checkpoints().values())), None):
            raise OffleashError(f"{run.path} cannot be traced, since {damage}. Delete that checkpoint.")
        self.checkpoints = run.checkpoints() | {0: self._saved(0)}
        self.last, self.stand_ins = max(self.checkpoints), stand_ins(self.config, self.checkpoints)
        self.lrs, self._identities = {}, {0: digest(self.config.model.weights, self.config.id)}
        self.clip_factors: dict[int, float] = {}
        self.updates: dict[int, int] = {}
        """For each step, the number of optimiser steps over which its rollouts were split."""
        for row in run.metrics():
            norm, limit = row["grad_norm"], settings.max_grad_norm
            self.clip_factors[row["step"]] = limit / norm if limit and norm and norm > limit else 1.0
            self.lrs[row["step"]] = row["learning_rate"]
            self.updates[row["step"]] = max(1, row["optimiser_steps"])
            self._identities[row["step"]] = digest(self._identities[row["step"] - 1], row["grad_norm"])
        self._at: int | None = 0
        self._stages = {stage.name: stage for stage in self.config.stages}
        rate = next((each.average_rate for each in self.config.stages if each.average_rate is not None), None)
        self.average = None if rate is None else MovingAverage.of(learner, rate)
        """The teacher of a stage that has one, which moves with the learner."""

    def identity(self, checkpoint: int) -> str:
        """Return a digest for a checkpoint's weights, since a run that was cut back may have had others there."""
        return self._identities[checkpoint]

    def identity_without(self, keys: Collection[str]) -> str:
        """Return a digest for the weights at the end of a replay without those rollouts."""
        return digest(self.identity(self.last), sorted(keys), _REPLAY_VERSION)

    def go_to(self, checkpoint: int) -> None:
        if self._at != checkpoint:
            self._load(self.checkpoints[checkpoint])
            self._at = checkpoint

    def load_moments_after(self, checkpoint: int) -> None:
        """Load the optimiser's state from the first checkpoint that has seen all steps for which this one stands in."""
        latest = max((step for step, own in self.stand_ins.items() if own == checkpoint), default=checkpoint)
        load_optimiser(
            self.learner, self.checkpoints[min(step for step in self.checkpoints if step >= latest)]
        )

    def replay(self, without: Collection[str], activity: str = "replaying") -> None:
        """Train on the logged terms again. Those left out, and their copies, lose their weight and keep their size.

        The rest of their groups get the advantages that they would have had without them.
        """
        starts, saved, reference = origins(self.config), {0: self.checkpoints[0]}, None
        has_kl_penalty = any(
            term["loss"] == ReferenceKL.__name__
            for _, rows in logged_steps(self.run, self.last)
            for row in rows
            for term in row["terms"]
        )
        self._at = None
        for step, rows in logged_steps(self.run, self.last):
            self.progress.working(activity, step - 1, self.last)
            if step in starts:
                self._load(saved[starts[step]])
            if has_kl_penalty and step - 1 == self.config.reference_step:
                reference = self.learner.frozen_copy()
            left_out = {row["key"] for row in rows if row["key"] in without or row["copy_of"] in without}
            rows = with_advantages_without(rows, left_out)
            if logged := [each for row in rows for each in logged_terms(row, row["key"] in left_out)]:
                terms = with_top_tokens([term for _, term in sorted(logged, key=itemgetter(0))], self.average)
                parts = parts_of(terms, self._stages[rows[0]["stage"]].batch, self.settings)
                optimise(self.learner, reference, parts, self.lrs[step])
            if self.average:
                self.average.update()
            if step in starts.values():
                saved[step] = self._saved(step)

    def gap_to_the_end(self) -> float:
        return largest_gap(self.learner, self.checkpoints[self.last])

    def _load(self, folder: Path) -> None:
        load_weights(self.learner, folder)
        if self.average:  # It starts as a copy of the weights.
            load_weights(self.average, folder, AVERAGE if (folder / AVERAGE).exists() else WEIGHTS)

    def _saved(self, step: int) -> Path:
        folder = self._scratch / step_name(step)
        folder.mkdir(parents=True, exist_ok=True)
        save_weights(self.learner, folder)
        return folder


def logged_terms(row: Row, left_out: bool = False) -> list[tuple[int, Term]]:
    """Return the row's terms, each after its place in the step's order."""
    rollout = rollout_of(row)

    def term(
        loss: str, weight: Any, size: float, context: Any, order: int = 0, **fields: Any
    ) -> tuple[int, Term]:
        try:
            return order, Term(rollout, LOSSES[loss](**fields), 0.0 if left_out else weight, size, context)
        except (KeyError, TypeError):
            raise OffleashError(
                f"The log does not hold all that the run's loss, {loss}, needs, so it cannot be replayed."
            ) from None

    return [term(**_with_tuples(each)) for each in row["terms"]]


def _with_tuples(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _with_tuples(each) for name, each in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
