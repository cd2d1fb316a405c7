"""A run is evaluated on the sets that it names, or else on problems that are held out of training.

Those evaluations may also choose its model.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from offleash.data.overlap import ProblemIndex, hashes_of
from offleash.engine.sampling.base import SamplingParams
from offleash.environments.base import PosedProblems
from offleash.errors import OffleashError
from offleash.grading.verifiers.base import Verifier
from offleash.plan.problem_sets import read_problems, set_names, suits_labels, with_verifier, without_trained
from offleash.plan.sources import (
    COLUMNS,
    PROMPTS,
    prompts_of_task,
    settings_of_like_source,
    sources_of,
    with_own,
)
from offleash.records.problem import Problem
from offleash.records.rollout import TRUE_ACCURACY
from offleash.records.seeds import digest
from offleash.records.tally import doubling
from offleash.settings import EnvironmentSettings, EvalSet, Layer, TrainSettings, layer, resolve
from offleash.training.progress import Progress
from offleash.training.selection import Criterion, Highest, MostConcise
from offleash.training.task import Task

HELD_OUT = "held-out"
_MOST_HELD_OUT = 64
_NONE_LEFT = "Give --eval-data with other problems, or --no-eval"
_INHERITED = (
    "verifier",
    "json_schema",
    "verifier_threshold",
    "true_check",
    *EnvironmentSettings.model_fields,
)


@dataclass(frozen=True)
class EvalProblems:
    name: str
    problems: PosedProblems
    verifier: Verifier | None
    own: EvalSet | None = None
    prompts: Layer = field(default_factory=dict)
    """The prompt settings in which a named set differs from the run."""


def named_eval_sets(
    settings: TrainSettings,
    labels: Sequence[str],
    had: Mapping[str | None, str],
    progress: Progress,
    stack: ExitStack,
    trained: ProblemIndex | None = None,
) -> Iterator[EvalProblems]:
    """Yield the sets of --eval-data, without the problems that the starting model was `trained` on.

    A set whose golds are among the training's `labels` is graded with all of those.
    """
    names = set_names(settings.eval_data, "Give --eval-data NAME=FILE")
    sources = {each.name: each.own for each in sources_of(settings) if each.name}
    for name, own in zip(names, settings.eval_data, strict=True):
        remedy = (
            f"Name the set {name} after the source that it is like ({', '.join(sources)}), as --eval-data NAME=FILE, "
            "or give it these settings in a --config file"
        )
        like = settings_of_like_source(sources, dict(settings), name, own, remedy)
        own, layout = _with_inherited(own, settings, like)
        prompts = {key: choice for key, choice in own.layer().items() if key in PROMPTS}
        try:
            problems = read_problems(
                resolve(EvalSet, own.layer(), layout), "test", settings.hiding_templates()
            )
        except OffleashError:  # It need not have the training file's columns.
            problems = read_problems(own, "test", settings.hiding_templates())
        may_be_labels = own.verifier in (None, "label") and not (own.labels or own.json_schema)
        if labels and may_be_labels and not problems.environment.judges and suits_labels(problems, labels):
            own = resolve(EvalSet, layer("the run", {"labels": list(labels)}), own.layer())
        optional = bool(settings.reward)
        problems, verifier = with_verifier(
            problems,
            own,
            progress,
            stack,
            optional=optional,
            golds_are_optional=optional,
            had=had.get(f"evals/{name}", had.get(None)),
        )
        yield EvalProblems(name, without_trained(problems, trained, _NONE_LEFT), verifier, own, prompts)


def _with_inherited(
    own: EvalSet, settings: TrainSettings, of_source: Mapping[str, Any]
) -> tuple[EvalSet, Layer]:
    """Return the set with what it takes from its source and the run, and apart from that the columns to try."""
    not_inherited = {"labels", *(("verifier", "json_schema") if own.verifier or own.labels else ())}
    offered = {key: getattr(settings, key) for key in (*_INHERITED, *COLUMNS)} | dict(of_source)
    inherited = {key: value for key, value in offered.items() if key not in not_inherited}
    columns = layer("the run", {key: inherited.pop(key) for key in COLUMNS})
    return resolve(
        EvalSet, own.layer(), layer("the run", inherited), prompts_of_task(own.task, settings)
    ), columns


def held_out(
    name: str,
    settings: TrainSettings,
    problems: PosedProblems,
    verifier: Verifier | None,
    progress: Progress,
    trained: ProblemIndex | None = None,
) -> list[EvalProblems]:
    """Choose the problems to hold out, among those that the starting model was not `trained` on."""
    if verifier is None and not settings.reward:
        progress.note("Without golds there is nothing to evaluate, so no problem is held out.")
        return []
    if settings.task:
        size = layer("--eval-limit", {"task_size": settings.eval_limit or _MOST_HELD_OUT})
        generated = read_problems(with_own(settings, size), "test")
        return [EvalProblems(name, without_trained(generated, trained, _NONE_LEFT), verifier)]
    count = settings.eval_limit or max(1, min(_MOST_HELD_OUT, len(problems.problems) // 10))
    if count >= len(problems.problems):
        raise OffleashError(
            f"Holding out {count} of the {len(problems.problems)} problems of {problems.name} leaves none "
            "to train on. Lower --eval-limit, or give --eval-data or --no-eval."
        )
    unseen = without_trained(replace(problems, notes=()), trained, _NONE_LEFT)
    candidates = [
        problem for problem in unseen.problems if verifier is None or verifier.accepts(problem.answer)
    ]
    chosen = in_order_of_holding_out(candidates)[:count]
    return [EvalProblems(name, replace(unseen, problems=tuple(chosen)), verifier)]


def in_order_of_holding_out(problems: Sequence[Problem]) -> list[Problem]:
    """Sort by id alone, so that neither the seed nor the order of the rows changes which are held out."""
    return sorted(problems, key=lambda problem: digest(HELD_OUT, problem.id))


def without_eval_sets(problems: PosedProblems, eval_sets: Sequence[EvalProblems]) -> PosedProblems:
    """Return the training problems without those of the evaluations, however either side puts them."""
    if not eval_sets:
        return problems
    hashes = hashes_of(problems.problems, problems.environment)
    kept, notes = list(zip(problems.problems, hashes, strict=True)), list(problems.notes)
    for eval_set in eval_sets:
        ids = {problem.id for problem in eval_set.problems.problems}
        split_off = [] if eval_set.own else [each for problem, each in kept if problem.id in ids]
        asked = ProblemIndex().add(
            split_off or hashes_of(eval_set.problems.problems, eval_set.problems.environment)
        )
        before, kept = len(kept), [(problem, each) for problem, each in kept if each not in asked]
        if not kept:
            remedy = (
                "Give other --eval-data" if eval_set.own else "Add problems that differ, or give --no-eval"
            )
            raise OffleashError(f"Every problem of {problems.name} is in {eval_set.name}. {remedy}.")
        if shared := before - len(kept) - len(split_off):
            notes.append(f"Problems that are also in {eval_set.name}, and so not trained on: {shared:,}.")
    return replace(problems, problems=tuple(problem for problem, _ in kept), notes=tuple(notes))


def eval_sampling(settings: TrainSettings, own: EvalSet | None) -> tuple[SamplingParams, int, int | None]:
    def setting(name: str) -> Any:
        choices = (getattr(own, name, None), getattr(settings, f"eval_{name}"), getattr(settings, name, None))
        return next((choice for choice in choices if choice is not None), None)

    sampling = SamplingParams(*map(setting, ("max_new_tokens", "temperature", "top_p", "top_k")))
    return sampling, setting("samples"), setting("limit")


def criterion_for(settings: TrainSettings, eval_sets: Sequence[Task]) -> Criterion | None:
    if settings.max_accuracy_loss is not None:
        if settings.metric_for_best_model:
            raise OffleashError(
                "--max-accuracy-loss chooses by length, and not by a best measure. Leave it out, or else "
                "--metric-for-best-model and --early-stopping-patience."
            )
        if not any(each.pipeline.verifier for each in eval_sets):
            raise OffleashError(
                "--max-accuracy-loss needs graded evaluations. Give golds, and leave out --no-eval."
            )
        return MostConcise(settings.max_accuracy_loss)
    if not settings.metric_for_best_model:
        return None
    if not (eval_sets and settings.eval_every):
        raise OffleashError("Choosing the best step takes evaluations along the way. Give --eval-every.")
    criterion = Highest.named(settings.metric_for_best_model)
    choosing = [each for each in eval_sets if criterion.eval_set in (None, each.name)]
    known = (
        [name for name in _measures_of(choosing[0]) if all(name in _measures_of(each) for each in choosing)]
        if choosing
        else []
    )
    if criterion.measure not in known:
        offered = (f"{each.name}/{name}" for each in eval_sets for name in _measures_of(each))
        raise OffleashError(
            f"--metric-for-best-model cannot be {settings.metric_for_best_model!r}. "
            f"Choose from {', '.join(known or offered)}. --eval-samples limits the K of pass@K."
        )
    if not all(each.sampling.temperature for each in choosing):
        raise OffleashError(
            "At temperature 0 the best step would be reported by the very samples that chose it. Raise "
            "--eval-temperature, or choose on another set with --metric-for-best-model SET/pass@1."
        )
    return criterion


def _measures_of(eval_set: Task) -> list[str]:
    if eval_set.pipeline.verifier is None:
        return ["reward"]
    checked = [TRUE_ACCURACY] if eval_set.pipeline.true_check else []
    return [*(f"pass@{k}" for k in doubling(eval_set.samples)), *checked]
