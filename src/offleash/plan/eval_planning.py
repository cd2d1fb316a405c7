"""Deciding what `eval` asks a model, under which settings, and what each sample records about that."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offleash.data.overlap import ProblemIndex
from offleash.engine.models import ModelSource
from offleash.engine.sampling.base import SamplingParams
from offleash.environments.base import PosedProblems
from offleash.errors import OffleashError
from offleash.grading.verifiers.base import Verifier
from offleash.loading.chat_endpoint import chat_task
from offleash.loading.trained_on import trained_on
from offleash.plan import eval_defaults
from offleash.plan.defaults import of_job_size, task_defaults_note
from offleash.plan.problem_sets import (
    first,
    read_problems,
    suits_labels,
    true_check_of,
    unseen_problems,
    with_verifier,
    without_trained,
)
from offleash.plan.sources import Source, sources_of
from offleash.plan.tasks import make_task, penalised, pipeline_for, try_functions
from offleash.records.problem import Problem
from offleash.records.run import RunFolder, run_of
from offleash.settings import EvalSettings, as_json, layer, resolve
from offleash.training.evaluation import provenance_columns
from offleash.training.progress import Progress
from offleash.training.task import Task


@dataclass(frozen=True)
class EvalPlan:
    settings: EvalSettings
    task: Task
    problems: Sequence[Problem]
    """All of the source's problems, including those that are not asked."""
    stamp: dict[str, Any]
    """The columns that every sample has."""
    warnings: list[str]


def plan_evaluation(
    given: EvalSettings,
    model: ModelSource | None,
    compared: Sequence[ModelSource],
    first_rows: Mapping[str | None, Mapping[str, Any]],
    progress: Progress,
    stack: ExitStack,
) -> list[EvalPlan]:
    """Plan each source. `model` is None for a chat endpoint, and `first_rows` are of the file to extend.

    All `compared` models get the same plan: the settings of the first that is a run, and problems that none has seen.
    """
    if given.markers and not given.logit_penalty:
        raise OffleashError("--markers is for --logit-penalty. Add it, or leave them out.")
    trained = ProblemIndex().add(map(trained_on, compared))
    runs = (run_of(Path(each.name)) for each in compared if each.loaded is None)
    run, begun = next(filter(None, runs), None), first_rows.get(None)
    # A file that does not say whether it includes trained problems goes on as it began: with the flags alone.
    as_begun = begun is not None and "include_trained" not in begun
    defaults_from = None if as_begun or given.no_run_settings else run
    common = eval_defaults.with_defaults(given, model, defaults_from, first_rows)
    if not common.dry_run and (note := task_defaults_note(common)):
        progress.note(note)

    sources, plans, taken = sources_of(common), [], set[str]()
    for source in sources:
        had = (first_rows[source.name].get("verifier") or "math") if source.name in first_rows else None
        settings, problems, verifier = _problems(source, defaults_from, had, progress, stack)
        problems = source.labelled(problems, taken)
        asked, warnings = _asked(problems, trained, settings, as_begun)
        task = _task(
            source.name or Path(problems.name).name, asked, verifier, model, settings, progress, stack
        )
        if model:
            most_tokens = len(task.problems) * task.samples * settings.max_new_tokens
            settings = resolve(EvalSettings, settings.layer(), of_job_size(settings, model, most_tokens))
        stamp = provenance_columns(task, seed=settings.seed)
        graders = {name: getattr(settings, name) for name in ("judge", "judge_model", "true_check")}
        stamp |= as_json({name: value for name, value in graders.items() if value})
        if (not begun or begun["precision"]) and not settings.uses_servers:
            stamp["precision"] = settings.precision
        if (trained or run) and not as_begun:
            stamp["include_trained"] = settings.include_trained
        plans.append(EvalPlan(settings, task, problems.problems, stamp, warnings))
    try_functions(*(plan.task for plan in plans))
    return plans


def _asked(
    problems: PosedProblems, trained: ProblemIndex, settings: EvalSettings, as_begun: bool
) -> tuple[PosedProblems, list[str]]:
    """Return the problems to ask, with a warning if the model was `trained` on some of them."""
    if not (as_begun or settings.include_trained):
        return first(
            without_trained(problems, trained, "Give --data with other problems"), settings.limit
        ), []
    asked = first(problems, settings.limit)
    seen = len(asked.problems) - len(unseen_problems(asked, trained))
    warning = (
        f"This is not held-out accuracy: the model was trained on {seen:,} of these {len(asked.problems):,} problems."
        + " A new --out leaves them out." * as_begun
    )
    return asked, [warning] if seen else []


def _task(
    name: str,
    problems: PosedProblems,
    verifier: Verifier | None,
    model: ModelSource | None,
    settings: EvalSettings,
    progress: Progress,
    stack: ExitStack,
) -> Task:
    for note in problems.notes:
        progress.note(note)
    if verifier is None:
        progress.note("With no golds or no verifier, the samples are not graded.")
    sampling = SamplingParams(settings.max_new_tokens, settings.temperature, settings.top_p, settings.top_k)
    pipeline = pipeline_for(verifier, (), true_check_of(settings, problems, progress, stack))
    if model is None:
        return chat_task(name, problems, pipeline, settings, sampling)
    task = make_task(name, problems, pipeline, model, settings, sampling, settings.samples, progress)
    return penalised(task, settings.logit_penalty, settings, progress)


def _problems(
    source: Source[EvalSettings], run: RunFolder | None, had: str | None, progress: Progress, stack: ExitStack
) -> tuple[EvalSettings, PosedProblems, Verifier | None]:
    """Read the problems under as many of the run's settings as fit them."""
    given = source.settings
    choices = eval_defaults.defaults_from(run, given, source.name) if run else [{}]
    faults = []
    for defaults in choices:
        try:
            settings = resolve(EvalSettings, layer("the run", defaults), given.layer())
            problems = read_problems(settings, "test")
            if "labels" in defaults and not suits_labels(problems, settings.labels):
                raise OffleashError(f"Most golds of {problems.name} are none of those labels.")
            problems, verifier = with_verifier(problems, settings, progress, stack, optional=True, had=had)
        except OffleashError as fault:
            faults.append(fault)
            continue
        for note in eval_defaults.described(run, defaults, choices[0], faults) if run else ():
            progress.note(note)
        return settings, problems, verifier
    raise faults[-1]
