"""`offleash train` plans a run, loads its model, runs the loop and writes the report."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Unpack, overload

from offleash.audits.comparison import Audit
from offleash.audits.concision import Concision
from offleash.audits.rewards_only import RewardAudit
from offleash.audits.tallying import full_tally
from offleash.commands.options import TrainOptions
from offleash.commands.report import report
from offleash.commands.watching import Watcher
from offleash.engine.devices import choose_device, device_name, free_bytes
from offleash.engine.distributed.worker_group import WorkerGroup
from offleash.errors import OffleashError
from offleash.loading import serving
from offleash.loading.engines import run_once, start_engine
from offleash.loading.locating import locate_model
from offleash.loading.memory import training_memory
from offleash.methods.registry import PROGRESS_COLUMNS, AllSettings
from offleash.plan.defaults import task_defaults_note, with_defaults
from offleash.plan.fitting import fitted
from offleash.plan.planning import make_plan
from offleash.plan.probing import AUTO, with_auto_choices
from offleash.plan.problem_sets import as_folder_name
from offleash.plan.run_code import remember_code
from offleash.plan.tasks import DryRun, describe_dry_run, reward_formulas
from offleash.records.config import Beginning
from offleash.records.display import Displayed
from offleash.records.files import explaining_disk_errors, locked, whole_rows
from offleash.records.run import RunFolder
from offleash.records.tally import Tally
from offleash.reports.progress import TerminalProgress, reward_lines
from offleash.run import resuming
from offleash.run.config import describe, record
from offleash.run.falling_back import fall_back_to_whole_checkpoint
from offleash.run.saved_model import write_model
from offleash.run.shared_evaluation import copy_first_evaluations
from offleash.run.starting_model import check_can_be_saved, keep_start, kept_start_or
from offleash.settings import DEFAULT, TrainSettings, layer, read_settings, resolve
from offleash.training.loop import Callback, Loop
from offleash.training.plan import Plan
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
    """How the run ended, and whether each of its methods helped."""
    kept_step: int = 0
    """The model has the weights of this step, which is the last unless the run chose another."""
    reward_audit: RewardAudit | None = None
    """Takes the place of `audit` where there is no verifier."""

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
            ("verdict", (judged := self.audit or self.reward_audit) and judged.verdict.headline),
            *evaluations,
            *(("summary", each) for each in self.summaries),
        ]


_Recipe = str | Callable[..., Any]


class _Arguments(TrainOptions, total=False):
    config: str | os.PathLike[str] | None
    tokenizer: Any
    callbacks: Sequence[Callback]
    eval_callbacks: Sequence[Callback]
    quiet: bool


@overload
def train(
    recipe: _Recipe | None = None, *, dry_run: Literal[False] = False, **options: Unpack[_Arguments]
) -> TrainResult: ...
@overload
def train(
    recipe: _Recipe | None = None, *, dry_run: Literal[True], **options: Unpack[_Arguments]
) -> DryRun: ...
@overload
def train(
    recipe: _Recipe | None = None, *, dry_run: bool | None, **options: Unpack[_Arguments]
) -> TrainResult | DryRun: ...
def train(
    recipe: str | Callable[..., Any] | None = None,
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

    Without a recipe, "auto" looks at the problems and the model, and chooses one with its settings.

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
    if not all(map(callable, (*callbacks, *eval_callbacks))):
        raise OffleashError(
            "A callback is a function of the metrics. For a TrainerCallback, use offleash.trl."
        )
    given = {**options, "recipe": recipe, "dry_run": dry_run}
    return run_once(
        lambda workers: _train(
            workers, read_settings(AllSettings, config, given), tokenizer, callbacks, eval_callbacks, quiet
        )
    )


def train_beside(others: Sequence[RunFolder], options: Mapping[str, Any], like: Beginning | None) -> None:
    """Train quietly, and take the starting model's evaluation from one of the other runs where it is the same.

    A new run takes the defaults of the beginning that it is to be `like`.
    """
    given = read_settings(AllSettings, None, options)
    run_once(lambda workers: _train(workers, given, None, (), (), quiet=True, others=others, like=like))


def plan_run(
    given: TrainSettings,
    tokenizer: Any,
    like: Beginning | None,
    progress: TerminalProgress,
    stack: ExitStack,
    workers: WorkerGroup | None = None,
) -> Plan:
    """Find the model, resolve the settings and plan the run, as it began if it has. `auto` probes on the `workers`."""
    run = RunFolder((given.out or Path()).expanduser())
    begun = run.beginning() if given.out else None
    start = kept_start_or(given.model, run, progress.note)
    model = locate_model(start, tokenizer, given.revision, progress, in_4bit=given.load_in_4bit)
    check_can_be_saved(model)
    if given.recipe == AUTO:
        if workers and not begun and free_bytes(choose_device(given.device)) is not None:
            with ExitStack() as trial:  # The probe loads weights, so first see that a run could fit.
                plan_run(given, tokenizer, like, TerminalProgress(quiet=True), trial)
        given = with_auto_choices(given, model, begun, workers, progress)
    settings = with_defaults(given, model, begun or like)
    if not settings.dry_run and (note := task_defaults_note(settings)):
        progress.note(note)
    plan = make_plan(
        settings, model, run.config().fixed_length if begun else None, begun or like, progress, stack
    )
    return fitted(plan, choose_device(settings.device))


def _usual_folder(given: TrainSettings) -> Path:
    problems = given.task or given.data
    if not all(isinstance(each, str | os.PathLike) for each in (problems, given.model)):
        raise OffleashError("Give --out: where to write the results.")
    parts = Path(problems).stem, Path(given.model).name, given.recipe_name
    return Path("runs", as_folder_name("-".join(parts)))


def _train(
    workers: WorkerGroup,
    given: TrainSettings,
    tokenizer: Any,
    callbacks: Sequence[Callback],
    eval_callbacks: Sequence[Callback],
    quiet: bool,
    others: Sequence[RunFolder] = (),
    like: Beginning | None = None,
) -> TrainResult | DryRun:
    deadline = given.minutes and time.monotonic() + 60 * given.minutes
    if not (given.out or given.dry_run):
        given = resolve(AllSettings, given.layer(), layer(DEFAULT, {"out": _usual_folder(given)}))
    run = RunFolder((given.out or Path()).expanduser())
    device = choose_device(given.device)
    with ExitStack() as stack:
        progress = stack.enter_context(TerminalProgress(quiet, PROGRESS_COLUMNS, deadline))
        stack.enter_context(time_limit(given.function_timeout))
        plan = plan_run(
            given, tokenizer, like, progress, stack, None if given.dry_run and not given.probe else workers
        )
        settings, source, config = plan.settings, plan.setup.model, describe(plan)
        if settings.out:
            resuming.check_resumable(run, config, plan, progress)
        serving.check_serving(settings, source)
        if settings.dry_run:
            memory = training_memory(plan, source, device)
            return describe_dry_run(
                settings,
                source.name,
                (plan.task, *plan.eval_sets),
                memory,
                plan.timeline.stages,
                plan.setup.first_context,
            )

        is_finished = resuming.is_finished(run, settings)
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
        other = plan.setup.teacher
        teacher = start_engine(workers, other, settings, progress, frozen=True) if other else None
        resuming.check_weights(run, engine, teacher)
        if is_finished:
            progress.note(f"{run.path} has finished its {run.model_step():,} steps, and stays as it is.")
        else:
            fall_back_to_whole_checkpoint(run, plan.timeline, progress)
            record(run, config, engine, teacher, progress)
            remember_code(run, settings)
            keep_start(run, source, settings)
            copy_first_evaluations(run, others)
            sampler = engine.sampler
            if settings.uses_servers and sampled:
                sampler = serving.training_sampler(plan, run, source, engine.learner, pool, progress, stack)
            loop = Loop(plan, run, engine.learner, sampler, teacher.learner if teacher else None, progress)
            progress.say(f"Training on {device_name(device)}, in {settings.precision}.")
            for line in reward_lines(reward_formulas(plan.task.pipeline, plan.timeline.stages)):
                progress.say(line)
            watcher = Watcher(run, progress)
            ending = loop.run(
                [watcher.after_step, *callbacks], [watcher.after_evaluation, *eval_callbacks], deadline
            )
            if not ending.is_written:
                write_model(run, engine, source, plan.task)
            run.update_config(
                model_step=ending.step,
                kept_step=ending.kept_step,
                best_step=ending.best_step,
                stopped_by=ending.stopped_by,
            )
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
        run.config().kept_step_or(run.logged_steps()),
        page.reward_audit,
    )
