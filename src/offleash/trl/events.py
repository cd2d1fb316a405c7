"""Telling transformers' callbacks about a run, in optimiser steps, and keeping their state and log."""

import math
import re
from typing import Any

from transformers import DefaultFlowCallback, TrainerCallback, TrainerControl, TrainerState
from transformers.integrations.integration_utils import get_reporting_integration_callbacks
from transformers.trainer_callback import CallbackHandler

from offleash.errors import OffleashError, StopTraining
from offleash.processes import process_rank
from offleash.records.run import RunFolder
from offleash.records.tally import known_mean
from offleash.trl.config import Batches, GRPOConfig

_Metrics = dict[str, Any]
_UNSEEN = ("on_substep_end", "on_pre_optimizer_step", "on_optimizer_step")
_NOT_AVERAGED = ("learning_rate", "grad_norm", "num_tokens", "generated_tokens")
_NOT_LOGGED = re.compile("step|epoch|stage|role|round|accuracy|outcomes/.*")
_STATE = "trainer_state.json"


class ReportingTrainer:
    """The half of the trainer that callbacks see."""

    def __init__(self, args: GRPOConfig, model: Any, processing_class: Any) -> None:
        self.args, self.model, self.processing_class = args, model, processing_class
        self.state, self.control = TrainerState(), TrainerControl()
        usual = [DefaultFlowCallback, *get_reporting_integration_callbacks(args.report_to)]
        self.callback_handler = CallbackHandler(usual, model, processing_class, None, None)
        self._has_own_callbacks = False

    def add_callback(self, callback: Any) -> None:
        kind = callback if isinstance(callback, type) else type(callback)
        if not issubclass(kind, TrainerCallback):
            raise OffleashError(f"{callback!r} is no TrainerCallback. Subclass that, from transformers.")
        for event in _UNSEEN:
            if getattr(kind, event) is not getattr(TrainerCallback, event):
                raise OffleashError(f"Offleash would never call {kind.__name__}.{event}. Use on_step_end.")
        self.callback_handler.add_callback(callback)
        self._has_own_callbacks = True

    def log(self, logs: _Metrics, start_time: float | None = None) -> None:
        logs["epoch"] = self.state.epoch
        self.state.log_history.append(logs | {"step": self.state.global_step})
        self._fire("on_log", logs=logs)

    def _start_state(self, batches: Batches, run: RunFolder) -> None:
        self._batches, self._unlogged, self._has_begun = batches, list[_Metrics](), False
        file = run.path / _STATE
        self.state = state = TrainerState.load_from_json(str(file)) if file.is_file() else TrainerState()
        state.max_steps = batches.total * batches.steps
        state.num_train_epochs = math.ceil(batches.total / batches.per_epoch)
        state.train_batch_size = self.args.per_device_train_batch_size
        state.is_world_process_zero = state.is_local_process_zero = not process_rank()
        state.compute_steps(self.args, state.max_steps)
        self._reach(max(run.checkpoints(), default=0) * batches.steps)
        self._save_every = batches.every(self.args.save_strategy, state.save_steps)

    def _save_state(self, run: RunFolder) -> None:
        if self.state.is_world_process_zero:
            self.state.save_to_json(str(run.path / _STATE))

    def _before_batch(self, done: int) -> None:
        self._reach(done * self._batches.steps)
        if not self._has_begun or done % self._batches.per_epoch == 0:
            self._fire("on_epoch_begin")
        self._has_begun = True
        self._fire("on_step_begin")

    def _after_batch(self, metrics: _Metrics) -> None:
        """Fire the events of the batch's optimiser steps, which have all been taken."""
        done, self.state.num_input_tokens_seen = metrics["step"], metrics["num_tokens"]
        for index in range(self._batches.steps):
            if index:
                self._fire("on_step_begin")
            self._reach(self.state.global_step + 1)
            self._unlogged.append(metrics)
            self._fire_and_log("on_step_end")
        if self._save_every and (done % self._save_every == 0 or done == self._batches.total):
            self._fire("on_save")
        if done % self._batches.per_epoch == 0 or self.control.should_training_stop:
            self._fire_and_log("on_epoch_end")
        self._stop_if_asked()

    def _after_evaluation(self, figures: _Metrics, *, are_named: bool) -> None:
        args, state, metrics = self.args, self.state, {}
        if not (self._has_begun or args.eval_on_start):
            return
        for key, value in figures.items():
            if found := re.fullmatch("eval/(.+)/(reward|mean_tokens)", key):
                prefix = f"eval_{found[1]}" if are_named else "eval"
                metrics[f"{prefix}_{found[2].replace('mean_tokens', 'completions/mean_length')}"] = value
        name = args.metric_for_best_model
        chosen = metrics.get(f"eval_{name.removeprefix('eval_')}") if name else None
        if name and chosen is None:
            raise OffleashError(f"metric_for_best_model is {name!r}. Choose from {', '.join(metrics)}.")
        self.log(metrics)
        self._fire("on_evaluate", metrics=metrics)
        sign = 1 if args.greater_is_better else -1
        if chosen is not None and (state.best_metric is None or sign * chosen > sign * state.best_metric):
            state.best_metric, state.best_global_step = chosen, state.global_step
        self._stop_if_asked()

    def _fire_and_log(self, event: str) -> None:
        self._fire(event)
        if self.control.should_log and (rows := self._unlogged):
            names = dict.fromkeys(name for row in rows for name in row if not _NOT_LOGGED.fullmatch(name))
            means = {name: known_mean(row.get(name) for row in rows) for name in names}
            self._unlogged = []
            self.log(means | {name: rows[-1][name] for name in _NOT_AVERAGED})

    def _fire(self, event: str, **more: Any) -> None:
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control, **more)
        if self.control.should_epoch_stop:
            raise OffleashError("offleash.trl lacks control.should_epoch_stop. Set should_training_stop.")

    def _stop_if_asked(self) -> None:
        if self.control.should_training_stop and self.state.global_step < self.state.max_steps:
            raise StopTraining

    def _reach(self, step: int) -> None:
        self.state.global_step = step
        self.state.epoch = step / (self._batches.per_epoch * self._batches.steps)
