"""The trainer turns TRL's arguments into one call of `offleash.train`."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import stdev
from typing import Any

import torch
from transformers import set_seed
from transformers.trainer_utils import TrainOutput

from offleash.commands.train import train
from offleash.engine.weights import WEIGHTS, read_tensors
from offleash.errors import OffleashError
from offleash.processes import process_rank
from offleash.records.problem import Problem
from offleash.records.rollout import Group
from offleash.records.run import RunFolder
from offleash.records.tally import known_mean
from offleash.settings.base import listed
from offleash.training.setup import Setup
from offleash.training.stage import Stage, Step
from offleash.trl.config import Batches, GRPOConfig, check_settings
from offleash.trl.events import ReportingTrainer
from offleash.trl.inputs import Row, call_reward, completion_of, in_order, load, problems_of
from offleash.trl.loss import objective, rewards
from offleash.user_code.calling import name_of

# TRL would call a subclass's methods of these names.
_HOOKS = re.compile(
    "_?(compute_loss|training_step|evaluate|(prepare|calculate|generate|get|create)_.*|generate)"
)


class GRPOTrainer(ReportingTrainer):
    """Takes the arguments of TRL's trainer, and trains `model` in place with TRL's loss.

    Each `train()` makes a run in `output_dir`: `run-1`, then `run-2`. Its report is `report.html` there.

    Example:
        trainer = GRPOTrainer(
            model="HuggingFaceTB/SmolLM2-135M-Instruct",
            reward_funcs=lambda completions, **columns: [-len(text) for text in completions],
            args=GRPOConfig("runs/brief", max_steps=10, max_completion_length=32),
            train_dataset=[{"prompt": f"{n} + 17 ="} for n in range(100)],
        )
        trainer.train()
        trainer.save_model()
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        callbacks: Sequence[Any] | None = None,
        peft_config: Any = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        **others: Any,
    ) -> None:
        lacking = [name for name, value in others.items() if value not in (None, (None, None))]
        for name in (*lacking, *filter(_HOOKS.fullmatch, dir(type(self)))):
            raise OffleashError(f"offleash.trl lacks {name}. Leave it out, or write a recipe: offleash.kit.")
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else model.config.name_or_path
        args = args or GRPOConfig(f"{Path(name).name}-GRPO")
        check_settings(args)
        self.reward_funcs = functions = listed(reward_funcs)
        if not functions or any(
            isinstance(each, torch.nn.Module) or not callable(each) for each in functions
        ):
            raise OffleashError("Give functions as reward_funcs. For a reward model, write one to call it.")
        self.train_dataset, self.eval_dataset, self.tools = train_dataset, eval_dataset, list(tools or ())
        set_seed(args.seed)
        super().__init__(args, *load(model, processing_class, peft_config, args))
        for callback in callbacks or ():
            self.add_callback(callback)
        self._fire("on_init_end")

    def train(self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None) -> TrainOutput:
        """`resume_from_checkpoint` is True for the latest run in `output_dir`, or else a run's folder."""
        args, started = self.args, time.monotonic()
        check_settings(args)
        problems = problems_of(self.train_dataset, "train_dataset")
        run = _run_folder(Path(args.output_dir or ""), resume_from_checkpoint)
        self._start_state(Batches.of(args, len(problems)), run)
        self._order: Iterator[list[Problem]] | None = None
        self._trained: Mapping[str, torch.Tensor] = {}
        options = self._options(problems)

        def prepare(setup: Setup) -> None:
            # The run merges equal prompts, and TRL draws every row. Only those of the evaluations stay out.
            kept, tools = {each.id for each in setup.task.problems}, setup.task.environment.tools
            self._order = in_order([replace(each, tools=tools) for each in problems if each.id in kept], args)

        def grpo_trainer(settings: object) -> Stage:
            name, loss = f"trl-{args.loss_type}", partial(objective, args)
            return Stage(name, loss, self._collect, prepare, needs_reference=bool(args.beta))

        self._fire("on_train_begin")
        try:
            model = run.starting_model() if resume_from_checkpoint else self.model
            result = train(grpo_trainer, model=model, out=run.path, **options)
            run = RunFolder(result.run)  # Under torchrun, the first process chose it.
        finally:
            self._trained = {}
            if checkpoints := run.checkpoints():
                self._take_weights(read_tensors(checkpoints[max(checkpoints)] / WEIGHTS))
                self._save_state(run)
        self.model.to(args.device)
        self._reach(result.steps * self._batches.steps)
        loss = known_mean(row["loss"] for row in result.metrics) or 0.0
        metrics = {"train_runtime": time.monotonic() - started, "train_loss": loss}
        self.log(metrics)
        self._fire("on_train_end")
        return TrainOutput(self.state.global_step, loss, metrics)

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        if not process_rank():
            self.model.save_pretrained(output_dir or self.args.output_dir)
            self.processing_class.save_pretrained(output_dir or self.args.output_dir)

    def _options(self, problems: list[Problem]) -> Row:
        args, batches, state = self.args, self._batches, self.state
        weights = args.reward_weights or [1.0] * len(self.reward_funcs)
        if len(weights) != len(self.reward_funcs):
            raise OffleashError("Give reward_weights one weight for each of reward_funcs.")
        are_named, evaluates = isinstance(self.eval_dataset, Mapping), args.eval_strategy != "no"
        datasets = self.eval_dataset if are_named else {"eval": self.eval_dataset}
        sets = {name: problems_of(each, "eval_dataset") for name, each in datasets.items() if evaluates}
        is_text = {isinstance(each.prompt, str) for rows in (problems, *sets.values()) for each in rows}
        if len(is_text) > 1 or (self.tools and any(is_text)):
            raise OffleashError("Some prompts are text, beside tools or conversations. Make them messages.")
        template = "" if any(is_text) else str(self.processing_class.chat_template or "")
        if not (template or any(is_text)):
            raise OffleashError("The tokenizer has no chat template. Give it one, or make the prompts text.")
        schedule, turns = args.lr_scheduler_type, args.max_tool_calling_iterations
        warmup = 0 if schedule == "constant" else args.get_warmup_steps(state.max_steps)
        switches = args.chat_template_kwargs or {}
        return {
            "tokenizer": self.processing_class,
            "data": list({each.id: each.columns for each in problems}.values()),
            "eval_data": [{"name": name, "data": [each.columns for each in sets[name]]} for name in sets],
            "no_eval": not sets,
            "include_trained": True,
            "eval_every": batches.every(args.eval_strategy, state.eval_steps),
            "eval_samples": args.num_generations_eval or args.num_generations,
            "verifier": "none",
            "reward": [(self._reward(place), weight) for place, weight in enumerate(weights)],
            "function_timeout": 0,
            "raw_prompts": not template,
            "template_option": {name: value for name, value in switches.items() if name in template},
            "tool": self.tools,
            "max_turns": (1000 if turns is None else turns + 1) if self.tools else None,
            "max_observation_tokens": max(16, args.max_completion_length),
            "max_new_tokens": args.max_completion_length,
            "temperature": args.temperature,
            "steps": batches.total,
            "prompts_per_step": batches.prompts,
            "group_size": args.num_generations,
            "minibatches": batches.steps // args.num_iterations,
            "passes": args.num_iterations,
            "lr": args.learning_rate,
            "schedule": next((each for each in ("linear", "cosine") if each == schedule), "constant"),
            "warmup_steps": batches.every("steps", warmup) or 0,
            "weight_decay": args.weight_decay,
            "adam_beta2": args.adam_beta2,
            "max_grad_norm": args.max_grad_norm or 0,
            "activation_checkpointing": args.activation_checkpointing or None,
            "precision": "float16" if args.fp16 else "float32" if args.bf16 is False else None,
            "device": args.device.type,
            "seed": args.seed,
            "save_every": self._save_every,
            "keep_checkpoints": args.save_total_limit or 0,
            "log_completions_every": batches.every("steps", state.logging_steps * args.log_completions) or 0,
            "quiet": args.disable_tqdm,
            "callbacks": [lambda _: self._take_weights(self._trained.items()), self._after_batch],
            "eval_callbacks": [partial(self._after_evaluation, are_named=are_named)],
        }

    def _reward(self, place: int) -> Callable[..., Any]:
        function, names = self.reward_funcs[place], list(map(name_of, self.reward_funcs))

        def reward(
            row: list[Row], completions: list[Any], completion_ids: list[list[int]], **more: Any
        ) -> Any:
            if self._order is None:  # This is Offleash's trial on two replies, and TRL's are whole groups.
                return [0.0] * len(row)
            if not self.tools:
                pairs, tokenizer = zip(completion_ids, row, strict=True), self.processing_class
                completions = [
                    completion_of(ids, each["prompt"], tokenizer, self.args) for ids, each in pairs
                ]
            given = {name: more[name] for name in ("log_metric", "log_extra")} | {"trainer_state": self.state}
            return call_reward(function, row, completions=completions, completion_ids=completion_ids, **given)

        reward.__name__ = names[place] + (f"_{place + 1}" if names[place] in names[:place] else "")
        return reward

    def _collect(self, step: Step) -> list[Group]:
        assert self._order
        skipped = 0 if self._has_begun else step.number - 1
        self._before_batch(step.number - 1)
        if self._has_own_callbacks:
            self._trained = step.models.policy.trained
        step.next_problems()  # The run's `epoch` counts these.
        groups = step.sample(next(islice(self._order, skipped, None)))
        known = [each for group in groups for each in rewards(self.args, group) if each is not None]
        step.record({"reward": known_mean(known), "reward_std": stdev(known) if len(known) > 1 else None})
        return groups

    def _take_weights(self, trained: Iterable[tuple[str, torch.Tensor]]) -> None:
        """They stay in float32, since bfloat16 would round most of the training away."""
        for name, tensor in trained:
            weight = self.model.get_parameter(name)
            if weight.dtype != tensor.dtype and not hasattr(self.model, "peft_config"):
                self.model.float()
            weight.data = tensor.detach().to(weight.device)


def _run_folder(output_dir: Path, resume: str | os.PathLike[str] | bool | None) -> RunFolder:
    """The run has a folder of its own, since `save_model` writes another config.json into `output_dir`."""
    numbers = [
        int(found[1]) for path in output_dir.glob("run-*") if (found := re.fullmatch(r"run-(\d+)", path.name))
    ]
    latest = max(numbers, default=0)
    if not resume:
        return RunFolder(output_dir / f"run-{latest + 1}")
    run = RunFolder(output_dir / f"run-{latest}" if resume is True else Path(resume))
    if not run.is_run():
        raise OffleashError(
            f"There is no run to resume in {run.path}. Give True or a run's folder, or leave it out."
        )
    return run
