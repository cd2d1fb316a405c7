"""When a run evaluates itself, and whether those evaluations tell it to stop."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from offleash.engine.learner import Learner
from offleash.engine.sampling.base import Sampler
from offleash.records.rollout import STUDENT
from offleash.records.run import RunFolder
from offleash.records.seeds import derive_seed
from offleash.records.tally import Tally
from offleash.training.drift import record_drift, record_start
from offleash.training.evaluation import evaluate_greedily, evaluate_step, regrade_evaluations
from offleash.training.plan import Plan
from offleash.training.progress import Progress
from offleash.training.selection import CheckpointSelector
from offleash.training.task import Task
from offleash.training.trackers import Tracker


class Evaluator:
    """Each method evaluates the learner's present weights, which must be those of the step that it is given."""

    def __init__(
        self, plan: Plan, run: RunFolder, learner: Learner, sampler: Sampler, progress: Progress
    ) -> None:
        self._sets, self._settings, self._timeline, self._run = (
            plan.eval_sets,
            plan.settings,
            plan.timeline,
            run,
        )
        self._learner, self._sampler, self._progress = learner, sampler, progress
        self.selector = CheckpointSelector(run, plan.criterion) if plan.criterion else None
        self._latest: dict[str, Any] = {}
        self._drift, self._seconds_of_evaluations, self._seconds_of_drift = plan.drift, 0.0, 0.0

    def is_due(self, step: int) -> bool:
        every, stage = self._settings.eval_every, self._timeline.at(step).stage
        asked_for = every and step % every == 0 and stage.role == STUDENT and stage.updates_weights
        return bool(self._sets) and (bool(asked_for) or self._timeline.calls_for_evaluation(step))

    def regrade(self) -> None:
        for eval_set in self._sets:
            regrade_evaluations(self._run, eval_set, self._progress)

    def evaluate(self, step: int, tracker: Tracker) -> dict[str, Any]:
        """Return the figures of every set. Each step is shown only once."""
        if self._latest.get("step") != step:
            figures: dict[str, Any] = {"step": step}
            started = time.monotonic()
            with self._as_the_model():
                tallies = [self._tally(eval_set, step) for eval_set in self._sets]
            for eval_set, tally in zip(self._sets, tallies, strict=True):
                self._progress.evaluated(eval_set.name, step, tally)
                exact = {f"exact/pass@{k}": chance for k, chance in tally.exact_pass_at_k.items()}
                own = tally.sampled_figures() | exact
                figures |= {f"eval/{eval_set.name}/{name}": value for name, value in own.items()}
            tracker.log(step, figures)
            self._latest, seconds = figures, time.monotonic() - started
            greedy = self._settings.eval_greedy / self._settings.eval_samples
            again = max(len(self.steps_to_evaluate_again()), bool(step and self.selector))
            self._seconds_of_evaluations = seconds * (1 + again + greedy)
        return dict(self._latest)

    def steps_to_evaluate_again(self) -> list[int]:
        """Return the steps whose figures the selection may have biased. The chosen one is last."""
        if not (self.selector and (rivals := self.selector.rivals())):
            return []
        return [*rivals & {0}, self.selector.best_saved()]

    def evaluate_again(self, step: int) -> None:
        """Replace the samples that the selection has seen with fresh ones, which it cannot have biased."""
        assert self.selector
        for eval_set in self._sets:
            self.selector.reserve_for_selection(eval_set.name, step)
            self._tally(eval_set, step)

    def before_training(self) -> None:
        started = time.monotonic()
        if self._drift:
            self._progress.working("answering unrelated prompts", 0, 0)
            record_start(self._run, self._drift, self._learner, self._sampler)
        self._seconds_of_drift = time.monotonic() - started
        self._evaluate_greedily("before")

    def after_training(self, step: int) -> None:
        self._evaluate_greedily("after")
        if self._drift:
            self._progress.working("answering unrelated prompts", 0, 0)
            record_drift(self._run, self._drift, step, self._learner, self._sampler)

    @property
    def seconds_at_the_end(self) -> float:
        """An estimate for the last step's evaluation, and those that follow it."""
        return self._seconds_of_evaluations + self._seconds_of_drift

    def _evaluate_greedily(self, when: Literal["before", "after"]) -> None:
        for eval_set in self._sets if self._settings.eval_greedy else ():
            evaluate_greedily(
                self._run.greedy_file(eval_set.name, when), eval_set, self._sampler, self._progress
            )

    def is_out_of_patience(self, step: int) -> bool:
        patience, span = self._settings.early_stopping_patience, self._timeline.at(step)
        # A stage that only prepares the model, such as a warm start, may lower the measure on its way.
        may_stop = span.stage.rewarded or span is self._timeline.stages[-1]
        if not (patience and self.selector and may_stop and self._latest.get("step") == step):
            return False
        # A run is also evaluated where it is stopped. That must not change how it goes on.
        return self.selector.evaluations_since_best(self.is_due) >= patience

    @contextmanager
    def _as_the_model(self) -> Iterator[None]:
        self._learner.swap_with_average()
        try:
            yield
        finally:
            self._learner.swap_with_average()

    def _tally(self, eval_set: Task, step: int) -> Tally:
        # Each evaluation draws afresh: an audit takes its two sides for independent.
        purpose = "eval again" if self._run.selection_file(eval_set.name, step).exists() else "eval"
        seed = derive_seed(self._settings.seed, purpose, eval_set.name, step)
        return evaluate_step(self._run, step, eval_set, self._learner, self._sampler, self._progress, seed)
