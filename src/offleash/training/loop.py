"""The training loop collects rollouts, turns them into terms, updates and logs. It never asks which recipe it runs."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from offleash.engine.averaging import MovingAverage
from offleash.engine.devices import forget_shapes
from offleash.engine.learner import Learner, Update
from offleash.engine.sampling.base import Request, Sampler
from offleash.engine.terms import Term
from offleash.errors import StopTraining
from offleash.grading.verifiers.base import Verifier, verifier_columns
from offleash.grading.verifiers.functions import TrainerState
from offleash.records.files import append_rows
from offleash.records.graded_by import GRADED_BY
from offleash.records.rollout import STUDENT, Group
from offleash.records.run import RunFolder
from offleash.records.seeds import derive_seed
from offleash.records.sketches import BUCKETS, SketchFile
from offleash.training.checkpoints import SECONDS_BETWEEN_CHECKPOINTS, Checkpoints, TrainState
from offleash.training.evaluator import Evaluator
from offleash.training.interrupts import Interrupts
from offleash.training.metrics import best_and_worst, rollout_metrics, update_metrics, why_no_signal
from offleash.training.optimising import train_on
from offleash.training.plan import Plan
from offleash.training.progress import Progress
from offleash.training.rewards.base import LearningReward, RewardMaker
from offleash.training.schedule import scheduled_factor
from offleash.training.stage import Models
from offleash.training.step import LoopStep
from offleash.training.task import Task
from offleash.training.timeline import ScheduledStage
from offleash.training.trackers import Tracker, tracking

Callback = Callable[[dict[str, Any]], object]
StoppedBy = Literal["patience", "callback", "minutes"] | None
_SHARE_OF_THE_TIME_FOR_SAVING = 0.03


@dataclass(frozen=True)
class Ending:
    step: int
    stopped_by: StoppedBy
    kept_step: int | None = None
    """None if the model is simply the last step's."""
    best_step: int | None = None
    """A step that was better than the kept one, and whose weights are gone."""
    is_written: bool = False
    """`model/` has the kept step's weights already, and the learner does not."""


class Loop:
    def __init__(
        self,
        plan: Plan,
        run: RunFolder,
        learner: Learner,
        sampler: Sampler,
        teacher: Learner | None,
        progress: Progress,
    ) -> None:
        self._plan, self._settings, self._timeline, self._run = plan, plan.settings, plan.timeline, run
        self._learner, self._sampler, self._progress = learner, sampler, progress
        self._teacher, self._lasting = teacher, dict[str, LearningReward]()
        self._extensions = run.config().extensions
        self._evaluator = Evaluator(plan, run, learner, sampler, progress)
        self._selector = self._evaluator.selector
        self._checkpoints = Checkpoints(run, learner, plan.timeline, plan.settings.keep_checkpoints)
        if self._selector or 0 in plan.timeline.origins_after(max(run.checkpoints(), default=0)):
            self._checkpoints.save_start()
        reference_step = plan.timeline.reference_step
        if plan.timeline.needs_reference and reference_step and reference_step in run.checkpoints():
            self._checkpoints.start_from(reference_step)
        self._take_reference()
        self._state = self._checkpoints.restore()
        self._enter(plan.timeline.at(self._state.step))
        self._checkpoints.restore_rewards(self._state.step, self._rewards_with_state())
        self._start_average()
        self._checkpoints.restore_average(self._state.step, self._average)
        self._saved_step, self._saved_at = self._state.step, time.monotonic()
        self._save_seconds = 0.0
        self._between_steps = True
        self._interrupts = Interrupts(progress.note)

    def run(
        self,
        callbacks: Sequence[Callback] = (),
        eval_callbacks: Sequence[Callback] = (),
        deadline: float | None = None,
    ) -> Ending:
        """Train to the end or to an early stop, and leave the learner with the weights of the run's model.

        The `deadline` is a time on the monotonic clock.
        """
        if self._state.step:
            self._progress.note(f"Resuming after step {self._state.step}.")
        stopped_by: StoppedBy = None
        with (
            self._interrupts.listening(self._save_finished_steps),
            tracking(self._settings.log_to, self._run, self._state.step) as tracker,
        ):
            try:
                self._evaluator.regrade()
                self._evaluate_if_due(tracker, eval_callbacks)
                if not self._state.step:
                    self._evaluator.before_training()
                while self._state.step < self._settings.steps:
                    if self._evaluator.is_out_of_patience(self._state.step):
                        stopped_by = "patience"
                        break
                    metrics, groups = self._step()
                    self._show(metrics, groups, tracker)
                    if self._checkpoint_is_due():
                        self._save()
                    for callback in callbacks:
                        callback(metrics)
                    self._evaluate_if_due(tracker, eval_callbacks)
                    if (
                        deadline
                        and time.monotonic() + metrics["step_time"] + self._seconds_to_end() > deadline
                    ):
                        stopped_by = "minutes"
                        raise StopTraining
            except StopTraining:
                stopped_by = (stopped_by or "callback") if self._state.step < self._settings.steps else None
                self._save_finished_steps()
                if self._scheduled.stage.role == STUDENT:
                    self._evaluator.evaluate(self._state.step, tracker)
            finally:
                self._save_finished_steps()
        ending = self._take_chosen_weights(Ending(self._state.step, stopped_by))
        if not ending.is_written:
            self._evaluator.after_training(ending.step if ending.kept_step is None else ending.kept_step)
        return ending

    def _seconds_to_end(self) -> float:
        """Estimate the last evaluations and the saving, which may take a third of --minutes at most."""
        seconds = self._evaluator.seconds_at_the_end + 2 * self._save_seconds
        return min(seconds, 20 * (self._settings.minutes or 0))

    def _show(self, metrics: dict[str, Any], groups: Sequence[Group], tracker: Tracker) -> None:
        step, every = metrics["step"], self._settings.log_completions_every
        self._progress.stepped(metrics, self._settings.steps, len(self._timeline.stages) > 1)
        tracker.log(step, metrics)
        if every and (step % every == 0 or step == 1) and (pairs := best_and_worst(groups)):
            self._progress.sampled(*pairs[0])
            tracker.log_samples(step, [rollout for pair in pairs for rollout in pair])

    def _take_chosen_weights(self, ending: Ending) -> Ending:
        """Load the weights that become the run's model, unless they are the present ones."""
        if self._selector is None:
            if self._scheduled.stage.role == STUDENT or self._state.step == self._settings.steps:
                self._learner.swap_with_average()
                return ending
            origin = self._scheduled.origin  # The run was stopped in an explorer's stage.
            self._checkpoints.load_model(origin)
            return replace(ending, kept_step=origin)
        while (chosen := self._selector.best_saved()) and self._checkpoints.discard_if_damaged(chosen):
            pass
        best = self._selector.best()
        ending = replace(ending, kept_step=chosen, best_step=None if best == chosen else best)
        again = self._evaluator.steps_to_evaluate_again()
        for step in again or [chosen]:
            if step not in self._run.checkpoints():
                return replace(ending, is_written=True)
            self._checkpoints.load_model(step)
            if again:
                self._evaluator.evaluate_again(step)
        return ending

    def _take_reference(self) -> None:
        """Freeze a copy of the present weights as the reference, if any stage needs one."""
        self._reference = self._learner.frozen_copy() if self._timeline.needs_reference else None

    def _start_average(self) -> None:
        rate = self._scheduled.stage.average_rate
        self._average = None if rate is None else MovingAverage.of(self._learner, rate)

    def _enter(self, scheduled: ScheduledStage) -> None:
        stage, whole = scheduled.stage, self._plan.task
        self._scheduled = scheduled
        for name, maker in self._timeline.lasting_rewards(scheduled.first).items():
            if name not in self._lasting:
                self._lasting[name] = maker.start(self._learner, derive_seed(self._settings.seed, "", name))
        self._learning_rewards = [
            self._lasting.get(each.name)
            or each.start(self._learner, derive_seed(self._settings.seed, stage.name, each.name))
            for each in stage.rewards
            if isinstance(each, RewardMaker)
        ]
        fixed = (each for each in stage.rewards if not isinstance(each, RewardMaker))
        rewards = (*whole.pipeline.rewards, *fixed, *self._learning_rewards)
        pipeline = replace(
            whole.pipeline, rewards=rewards, wrong=stage.wrong_reward, pass_or_fail=stage.pass_or_fail
        )
        self._task = replace(whole.shard(*stage.shard), pipeline=pipeline)

    def _rewards_with_state(self) -> list[LearningReward]:
        return list((self._lasting | {each.name: each for each in self._learning_rewards}).values())

    def _trainer_state(self) -> TrainerState:
        settings, state, problems = self._settings, self._state, len(self._plan.task.problems)
        return TrainerState(
            global_step=state.step,
            max_steps=settings.steps,
            epoch=state.cursor / problems,
            num_train_epochs=math.ceil(settings.steps * settings.prompts_per_step / problems),
            num_input_tokens_seen=state.tokens,
            metrics_file=self._run.metrics_file,
        )

    def _step(self) -> tuple[dict[str, Any], list[Group]]:
        settings, before = self._settings, self._state
        step, started = before.step + 1, time.perf_counter()
        if step > self._scheduled.last:
            self._enter(self._timeline.at(step))
            self._checkpoints.start_from(self._scheduled.origin)
            self._start_average()
            if before.step == self._timeline.reference_step:
                self._take_reference()
        stage, task = self._scheduled.stage, self._task
        current = self._loop_step(before)
        for function in task.pipeline.functions:
            function.trainer_state = current.trainer_state
        groups = stage.collect(current)
        sampled = current.state_after().generated_tokens > before.generated_tokens
        waiting = [reward.name for reward in self._learning_rewards if sampled and not reward.ready]
        terms = [] if waiting else stage.objective(list(map(task.pipeline.normalised, groups)))
        self._sampler.before_update(self._upcoming(before, current), task.sampling)
        collected = time.perf_counter()

        with self._interrupts.deferred():
            self._between_steps = False
            self._progress.working("updating", 0, 0)
            steering = None if current.opens_stage else before.steering
            lr, updates, steering = train_on(
                terms, current, stage, settings, self._scheduled_factor(step), steering
            )
            if self._average:
                self._average.update()
            for reward in self._learning_rewards if sampled else ():
                current.record(reward.update(groups))
            append_rows(self._run.rollouts_file, _log_rows(step, current.groups, terms, task))
            seconds, after = time.perf_counter() - started, current.state_after()
            metrics = {
                "step": step,
                "stage": stage.name,
                "role": stage.role,
                "round": stage.round,
                **rollout_metrics(current.groups),
                **update_metrics(updates),
                **current.recorded,
                "learning_rate": lr,
                "epoch": after.cursor / len(self._plan.task.problems),
                "num_tokens": after.tokens,
                "generated_tokens": after.generated_tokens,
                "step_time": seconds,
                "sampling_time": collected - started,
                "tokens_per_second": sum(each.length for group in current.groups for each in group) / seconds,
            }
            append_rows(self._run.metrics_file, [metrics])
            sizes = [log.stat().st_size for log in (self._run.metrics_file, self._run.rollouts_file)]
            self._state = replace(
                after,
                steering=steering,
                metrics_bytes=sizes[0],
                rollouts_bytes=sizes[1],
                sketches_bytes=self._log_sketch(updates),
            )
            self._between_steps = True
        forget_shapes(self._learner.policy.device)

        # A weight for each token comes from a teacher or the like, and teaches even where the rewards are equal.
        has_token_weights = any(term.matters and isinstance(term.weight, tuple) for term in terms)
        if waiting:
            self._progress.note(f"The {waiting[0]} learns alone at first, while the policy stays as it is.")
        elif (
            stage.updates_weights
            and not has_token_weights
            and (advice := why_no_signal(current.groups, settings.verifier_weight))
        ):
            self._progress.note(advice)
        if not all(math.isfinite(update.grad_norm) for update in updates):
            self._progress.note(
                "A gradient was not finite, so it was not applied. If that goes on, lower --lr."
            )
        return metrics, current.groups

    def _scheduled_factor(self, step: int) -> float:
        planned = self._timeline.planned_length(self._scheduled)
        return scheduled_factor(step, self._scheduled, planned, self._settings, self._extensions)

    def _log_sketch(self, updates: Sequence[Update]) -> int:
        """Append the step's gradient sketch to the log, and return the log's size."""
        if not self._settings.sketch:
            return 0
        applied = (update.sketch for update in updates if update.applied and update.sketch is not None)
        SketchFile(self._run.sketches_file).append(sum(applied, np.zeros(BUCKETS, np.float32)))
        return self._run.sketches_file.stat().st_size

    def _loop_step(self, before: TrainState) -> LoopStep:
        return LoopStep(
            self._scheduled,
            before,
            self._task,
            Models(self._learner, self._reference, self._teacher, self._average),
            self._sampler,
            self._run,
            self._progress,
            self._trainer_state(),
            seed=self._settings.seed,
            prompts_per_step=self._settings.prompts_per_step,
            method_metrics=self._plan.method_metrics,
        )

    def _upcoming(self, before: TrainState, current: LoopStep) -> list[Request]:
        """Return what to sample while this step trains, which is what the next step is expected to draw."""
        after = current.state_after()
        sampled = after.generated_tokens > before.generated_tokens
        if not (self._settings.overlap and sampled and after.step < self._scheduled.last):
            return []
        return self._loop_step(after).requests_if_drawing(current.expected_draws())

    def _evaluate_if_due(self, tracker: Tracker, callbacks: Sequence[Callback]) -> None:
        if self._evaluator.is_due(self._state.step):
            figures = self._evaluator.evaluate(self._state.step, tracker)
            for callback in callbacks:
                callback(figures)

    def _checkpoint_is_due(self) -> bool:
        step, every = self._state.step, self._settings.save_every
        pause = max(SECONDS_BETWEEN_CHECKPOINTS, self._save_seconds / _SHARE_OF_THE_TIME_FOR_SAVING)
        overdue = step % every == 0 if every else time.monotonic() - self._saved_at > pause
        # An evaluation may choose this step. It also swaps in the average, which a signal must not find unsaved.
        is_needed = bool(self._selector or self._settings.average_weights) and self._evaluator.is_due(step)
        return overdue or step == self._scheduled.last or is_needed

    def _save_finished_steps(self) -> None:
        if self._between_steps:
            self._save()

    def _save(self) -> None:
        if self._state.step > self._saved_step:
            with self._interrupts.deferred():
                self._saved_step, started = self._state.step, time.monotonic()
                self._progress.working("saving", 0, 0)
                kept = (0, self._selector.best_saved()) if self._selector else ()
                self._checkpoints.save(self._state, self._rewards_with_state(), kept, self._average)
                self._saved_at = time.monotonic()
                self._save_seconds = self._saved_at - started


def _log_rows(
    step: int, groups: Sequence[Group], terms: Sequence[Term], task: Task
) -> Iterator[dict[str, Any]]:
    described = defaultdict(list)
    for order, term in enumerate(terms):
        loss = {"loss": type(term.loss).__name__, **term.loss.logged_fields()}
        described[term.rollout.key].append(
            {**loss, "weight": term.weight, "size": term.size, "context": term.context, "order": order}
        )
    for group in filter(None, groups):
        graded_with = _graded_with(task.of(group[0].problem).pipeline.verifier)
        for rollout in group:
            yield {"step": step, **rollout.log_row(), **graded_with, "terms": described[rollout.key]}


def _graded_with(verifier: Verifier | None) -> dict[str, Any]:
    if verifier is None:
        return {}
    return verifier_columns(verifier) | {GRADED_BY: {"verifier": verifier.fingerprint}}
