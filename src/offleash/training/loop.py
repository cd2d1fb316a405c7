"""The one loop: collect, turn rollouts into terms, step, log. It never asks which recipe it runs."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from offleash.engine.draws import Sampler
from offleash.engine.learner import Learner
from offleash.engine.terms import Term
from offleash.records.files import append_rows
from offleash.records.rollout import Group
from offleash.records.run import RunFolder
from offleash.records.seeds import derive_seed
from offleash.settings import TrainSettings
from offleash.training.checkpoints import Position, restore, save_checkpoint
from offleash.training.collection import Collection
from offleash.training.course import Course
from offleash.training.evaluation import evaluate_step
from offleash.training.interrupts import Interrupts
from offleash.training.metrics import rollout_metrics, update_metrics, why_no_signal
from offleash.training.optimising import lr_factor, optimise
from offleash.training.progress import Progress
from offleash.training.stage import Stage
from offleash.training.trackers import Track, tracking

Callback = Callable[[dict[str, Any]], object]

_SECONDS_BETWEEN_CHECKPOINTS = 300


@dataclass(frozen=True)
class Plan:
    """A run, checked and ready but for its weights."""

    settings: TrainSettings
    stage: Stage
    course: Course
    exams: tuple[Course, ...]
    lr: float


class Loop:
    def __init__(
        self, plan: Plan, run: RunFolder, learner: Learner, sampler: Sampler, progress: Progress
    ) -> None:
        self._plan, self._settings, self._run = plan, plan.settings, run
        self._learner, self._sampler, self._progress = learner, sampler, progress
        self._reference = learner.frozen_copy() if plan.stage.needs_reference else None
        self._position = restore(run, learner)
        self._saved_step, self._saved_at = self._position.step, time.monotonic()
        self._between_steps = True
        self._interrupts = Interrupts(progress.note)

    def run(self, callbacks: Sequence[Callback] = ()) -> None:
        if self._position.step:
            self._progress.note(f"Resuming after step {self._position.step}.")
        with (
            self._interrupts.listening(),
            tracking(self._settings.log_to, self._run, self._position.step) as track,
        ):
            try:
                self._evaluate_if_due(track)
                while self._position.step < self._settings.steps:
                    metrics = self._step()
                    self._progress.stepped(metrics, self._settings.steps)
                    track(
                        metrics["step"],
                        {
                            name: value
                            for name, value in metrics.items()
                            if name != "step" and value is not None
                        },
                    )
                    if self._checkpoint_is_due():
                        self._save()
                    for callback in callbacks:
                        callback(metrics)
                    self._evaluate_if_due(track)
            finally:
                if self._between_steps:
                    self._save()

    def _step(self) -> dict[str, Any]:
        settings, stage, course, before = self._settings, self._plan.stage, self._plan.course, self._position
        step, started = before.step + 1, time.perf_counter()
        for function in course.judge.functions:
            vars(function.trainer_state).update(global_step=before.step, max_steps=settings.steps)
        collection = Collection(
            course,
            self._sampler,
            self._progress,
            stage=stage.name,
            seed=settings.seed,
            step=step,
            cursor=before.cursor,
            prompts=settings.prompts_per_step,
        )
        terms = stage.objective(stage.collect(collection))
        collected = time.perf_counter()

        with self._interrupts.held():
            self._between_steps = False
            self._progress.working("updating", 0, 0)
            lr = self._plan.lr * lr_factor(step, settings)
            updates = optimise(
                self._learner, self._reference, terms, lr, settings.minibatches, settings.passes
            )
            seconds = time.perf_counter() - started
            rollouts = [rollout for group in collection.groups for rollout in group]
            tokens = before.tokens + sum(len(rollout.prompt_ids) + len(rollout.ids) for rollout in rollouts)
            metrics = {
                "step": step,
                **rollout_metrics(collection.groups),
                **update_metrics(updates),
                **{
                    name: value
                    for function in course.judge.functions
                    for name, value in function.logged.items()
                },
                "learning_rate": lr,
                "epoch": collection.cursor / len(course.problems),
                "num_tokens": tokens,
                "step_time": seconds,
                "sampling_time": collected - started,
                "tokens_per_second": sum(rollout.length for rollout in rollouts) / seconds,
            }
            append_rows(self._run.rollouts_file, _log_rows(step, collection.groups, terms))
            append_rows(self._run.metrics_file, [metrics])
            sizes = (log.stat().st_size for log in (self._run.metrics_file, self._run.rollouts_file))
            self._position = Position(step, collection.cursor, tokens, *sizes)
            self._between_steps = True

        if advice := why_no_signal(collection.groups):
            self._progress.note(advice)
        if not all(math.isfinite(update.grad_norm) for update in updates):
            self._progress.note(
                "A gradient was not finite, so it was not applied. If that goes on, lower --lr."
            )
        return metrics

    def _evaluate_if_due(self, track: Track) -> None:
        step, every = self._position.step, self._settings.eval_every
        if step in (0, self._settings.steps) or (every and step % every == 0):
            for exam in self._plan.exams:
                # Each evaluation draws afresh: an audit takes its two sides for independent.
                seed = derive_seed(self._settings.seed, "eval", exam.name, step)
                tally = evaluate_step(self._run, step, exam, self._sampler, self._progress, seed)
                self._progress.evaluated(exam.name, step, tally)
                values = {f"pass@{k}": value for k, value in tally.pass_at_k.items()} | tally.outcomes
                track(step, {f"eval/{exam.name}/{name}": value for name, value in values.items()})

    def _checkpoint_is_due(self) -> bool:
        step, every = self._position.step, self._settings.save_every
        overdue = (
            step % every == 0 if every else time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS
        )
        return overdue or step == self._settings.steps

    def _save(self) -> None:
        if self._position.step > self._saved_step:
            with self._interrupts.held():
                self._saved_step = self._position.step
                self._progress.working("saving", 0, 0)
                save_checkpoint(self._run, self._learner, self._position, self._settings.keep_checkpoints)
                self._saved_at = time.monotonic()


def _log_rows(step: int, groups: Sequence[Group], terms: Sequence[Term]) -> Iterator[dict[str, Any]]:
    described = defaultdict(list)
    for term in terms:
        loss = {"loss": type(term.loss).__name__, **vars(term.loss)}
        described[term.rollout.key].append(
            {**loss, "weight": term.weight, "size": term.size, "context": term.context}
        )
    return (
        {"step": step, **rollout.log_row(), "terms": described[rollout.key]}
        for group in groups
        for rollout in group
    )
