"""`offleash train` plans a run, loads its model, runs the loop and writes the report."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Unpack, overload

from offleash.audits.comparison import Audit
from offleash.audits.concision import Concision
from offleash.audits.tallying import full_tally
from offleash.commands.options import TrainOptions
from offleash.commands.report import report
from offleash.commands.watching import Watcher
from offleash.engine.devices import choose_device
from offleash.engine.distributed.worker_group import WorkerGroup
from offleash.loading import serving
from offleash.loading.engines import run_once, start_engine, start_teacher
from offleash.loading.locating import locate_model
from offleash.loading.memory import training_memory
from offleash.methods.registry import PROGRESS_COLUMNS, AllSettings
from offleash.plan.planning import make_plan
from offleash.plan.recipe_defaults import with_recipe_defaults
from offleash.plan.run_defaults import remember_code
from offleash.plan.task_defaults import task_defaults_note, with_task_defaults
from offleash.plan.tasks import DryRun, describe_dry_run, reward_formulas
from offleash.records.display import Displayed
from offleash.records.files import explaining_disk_errors, locked, whole_rows
from offleash.records.run import RunFolder
from offleash.records.tally import Tally
from offleash.reports.progress import TerminalProgress, reward_lines
from offleash.run import config as run_config
from offleash.run.resuming import fall_back_to_whole_checkpoint
from offleash.run.saved_model import write_model
from offleash.run.shared_evaluation import copy_first_evaluations
from offleash.run.starting_model import keep_start, with_adapter_shape, with_kept_start
from offleash.settings import TrainSettings, resolve
from offleash.training.loop import Callback, Loop
from offleash.user_code.time_limit import time_limit


@dataclass(frozen=True, repr=False)
class TrainResult(Displayed):
    run: Path
    model: Path
    steps: int
    evaluations: dict[str, dict[int, Tally]]
    """By set, and then by step."""
    metrics: list[dict[str, Any]]
    """A row for each step."""
    report: Path
    audit: Audit | None
    """None where the run has no graded evaluations."""
    concision: Concision | None = None
    """Set where the run aims at shorter answers."""
    warnings: Sequence[str] = ()
    """The alarms that the run raised."""
    summaries: Sequence[str] = ()
    """How the run ended, and whether each of its methods acted."""
    kept_step: int = 0
    """The model has the weights of this step, which is the last unless the run chose another."""

    def before_and_after(self) -> dict[str, dict[str, Tally]]:
        """Return each set's first evaluation, and the one that the verdict compares it with."""
        return {
            name: {"before": tallies[0], "after": tallies.get(self.kept_step or -1) or tallies[max(tallies)]}
            for name, tallies in self.evaluations.items()
        }

    def summary(self) -> list[tuple[str, object]]:
        kept = f", of which the model has {self.kept_step:,}" if self.kept_step != self.steps else ""
        evaluations = (
            (name, f"{ends['before'].headline} → {ends['after'].headline}")
            for name, ends in self.before_and_after().items()
        )
        return [
            ("run", self.run),
            ("steps", f"{self.steps:,}{kept}"),
            ("verdict", self.audit and self.audit.verdict.headline),
            *evaluations,
            *(("summary", each) for each in self.summaries),
        ]


@overload
def train(
    recipe: str | Callable[..., Any],
    *,
    config: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    callbacks: Sequence[Callback] = (),
    eval_callbacks: Sequence[Callback] = (),
    quiet: bool = False,
    dry_run: Literal[False] = False,
    **options: Unpack[TrainOptions],
) -> TrainResult: ...


@overload
def train(
    recipe: str | Callable[..., Any],
    *,
    config: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    callbacks: Sequence[Callback] = (),
    eval_callbacks: Sequence[Callback] = (),
    quiet: bool = False,
    dry_run: Literal[True],
    **options: Unpack[TrainOptions],
) -> DryRun: ...


@overload
def train(
    recipe: str | Callable[..., Any],
    *,
    config: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    callbacks: Sequence[Callback] = (),
    eval_callbacks: Sequence[Callback] = (),
    quiet: bool = False,
    dry_run: bool | None,
    **options: Unpack[TrainOptions],
) -> TrainResult | DryRun: ...


def train(
    recipe: str | Callable[..., Any],
    *,
    config: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    callbacks: Sequence[Callback] = (),
    eval_callbacks: Sequence[Callback] = (),
    quiet: bool = False,
    dry_run: bool | None = None,
    **options: Unpack[TrainOptions],
) -> TrainResult | DryRun:
    """Train by a recipe, such as "grpo" or a function of your own. Repeating the call resumes the run in `out`.

    The options are the flags of `offleash train`, with underscores. `model` may also be a loaded model, which is
    copied, `data` a list of dicts or a `Dataset`, and `verifier` and `reward` functions. Each of `callbacks` gets
    each step's metrics, and each of `eval_callbacks` each evaluation's. Either may raise `StopTraining`.

    Example:
        sums = [{"prompt": f"What is {n} + 17?", "answer": n + 17} for n in range(100)]
        run = offleash.train(
            "grpo", model="Qwen/Qwen2.5-0.5B-Instruct", data=sums, steps=10, max_new_tokens=24, out="runs/sums"
        )
        print(run.model, run.audit.verdict.headline)
    """
    given = {**options, "recipe": recipe, "dry_run": dry_run}
    return run_once(
        lambda workers: _train(
            workers, resolve(AllSettings, config, given), tokenizer, callbacks, eval_callbacks, quiet
        )
    )


def train_beside(
    others: Sequence[RunFolder], options: Mapping[str, Any], verifiers: Mapping[str | None, str]
) -> None:
    """Train quietly, and take the starting model's evaluation from one of the other runs where it is the same.

    A new run has the default `verifiers` that they had.
    """
    settings = resolve(AllSettings, None, options)
    run_once(
        lambda workers: _train(
            workers, settings, None, (), (), quiet=True, others=others, verifiers=verifiers
        )
    )


def _train(
    workers: WorkerGroup,
    settings: TrainSettings,
    tokenizer: Any,
    callbacks: Sequence[Callback],
    eval_callbacks: Sequence[Callback],
    quiet: bool,
    others: Sequence[RunFolder] = (),
    verifiers: Mapping[str | None, str] | None = None,
) -> TrainResult | DryRun:
    run = RunFolder((settings.out or Path()).expanduser())
    device = choose_device(settings.device)
    with ExitStack() as stack:
        progress = stack.enter_context(TerminalProgress(quiet, PROGRESS_COLUMNS))
        stack.enter_context(time_limit(settings.function_timeout))
        settings = with_kept_start(settings, run, progress.note)
        source = locate_model(settings.model, tokenizer, settings.revision, progress)
        settings = with_adapter_shape(settings, source)
        of_task = run_config.defaults_of_task(settings, run)
        settings = with_task_defaults(with_recipe_defaults(settings), of_task)
        settings = run_config.with_stored_defaults(settings, run)
        if note := task_defaults_note(settings, settings.task, of_task):
            progress.note(note)
        planned_steps = run_config.planned_steps(run) if settings.out else None
        had = (run_config.verifiers_had(run) if settings.out else None) or verifiers or {}
        plan = make_plan(settings, source, planned_steps, had, progress, stack)
        settings = plan.settings
        described = run_config.describe(plan, source) | {"task_defaults": list(of_task)}
        if settings.out:
            run_config.check_folder(run, described, plan, progress)
        serving.check_serving(settings, source)
        if settings.dry_run:
            memory = training_memory(plan, source, device)
            return describe_dry_run(
                source.name,
                (plan.task, *plan.eval_sets),
                memory,
                plan.timeline.stages,
                plan.setup.first_context,
            )

        is_finished = run_config.is_finished(run, settings)
        sampled = [] if is_finished else serving.sampled_tasks(plan)
        pool = (
            serving.running_servers(settings, sampled, progress, stack)
            if settings.server and sampled
            else None
        )
        stack.enter_context(explaining_disk_errors(run.path))
        run.path.mkdir(parents=True, exist_ok=True)
        stack.enter_context(locked(run.path / ".lock", run.path))
        engine = start_engine(workers, source, settings, progress)
        teacher = (
            start_teacher(workers, plan.setup.teacher, settings, progress) if plan.setup.teacher else None
        )
        run_config.check_weights(run, engine, teacher)
        if is_finished:
            progress.note(f"{run.path} has finished its {run.model_step():,} steps, and stays as it is.")
        else:
            fall_back_to_whole_checkpoint(run, plan.timeline, progress)
            run_config.record(run, described, engine, teacher, str(device), progress)
            remember_code(run, settings)
            keep_start(run, source, settings)
            copy_first_evaluations(run, others)
            sampler = engine.sampler
            if settings.uses_servers and sampled:
                sampler = serving.training_sampler(plan, run, source, engine.learner, pool, progress, stack)
            loop = Loop(plan, run, engine.learner, sampler, teacher.learner if teacher else None, progress)
            for line in reward_lines(reward_formulas(plan.task.pipeline, plan.timeline.stages)):
                progress.say(line)
            watcher = Watcher(run, progress)
            ending = loop.run([watcher.after_step, *callbacks], [watcher.after_evaluation, *eval_callbacks])
            if not ending.is_written:
                write_model(run, engine, source, plan.task)
            run_config.record_model(run, ending)
        progress.working("writing the report", 0, 0)
        page = report(run.path)

    evaluations = {
        name: {
            step: replace(
                full_tally(whole_rows(file)), seconds_per_answer=run.seconds_per_answer(step, [name])
            )
            for step, file in files.items()
        }
        for name, files in run.evaluations().items()
    }
    return TrainResult(
        run.path,
        run.model_folder,
        run.logged_steps(),
        evaluations,
        list(run.metrics()),
        page.report,
        page.audit,
        page.concision,
        page.warnings,
        page.summaries,
        run.config().get("kept_step", run.logged_steps()),
    )
