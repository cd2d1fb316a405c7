"""Splitting a mixture into its sources, and joining their tasks into one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Generic, TypeVar

from offleash.environments.base import PosedProblems
from offleash.errors import OffleashError
from offleash.grading.verifiers.base import Verifier
from offleash.grading.verifiers.mixed import MixedVerifier
from offleash.plan.defaults import offered_by_task
from offleash.plan.problem_sets import read_problems, set_names
from offleash.records.seeds import digest
from offleash.settings import (
    DEFAULT,
    GIVEN,
    DataSource,
    EvalSettings,
    Layer,
    Mixture,
    ProblemSettings,
    TrainSettings,
    flag,
    layer,
    resolve,
    values_of,
)
from offleash.settings.base import SomeSettings
from offleash.training.task import Task

TRAINING = "training"
PROMPTS = ("instruction", "raw_prompts", "stop_token")
"""The prompt settings that a source or an evaluation set may have of its own."""
COLUMNS = ("prompt_column", "answer_column", "prompt_template")
_NOT_PASSED_ON = {"name", "weight", "data", "task", "task_size", "demonstration_column"}
_Settings = TypeVar("_Settings", TrainSettings, EvalSettings)


@dataclass(frozen=True)
class Source(Generic[_Settings]):
    """The command's settings, with one source's own in their place."""

    name: str | None
    """None unless there is a mixture."""
    weight: float | None
    settings: _Settings
    own: Mapping[str, Any] = field(default_factory=dict)
    """The settings that are its own, or its task's."""

    def labelled(self, problems: PosedProblems, taken: set[str]) -> PosedProblems:
        """Return the problems as this source's, without any that an earlier one has `taken`, and take them."""
        if self.name is None:
            return problems
        own = tuple(replace(each, source=self.name) for each in problems.problems if each.id not in taken)
        if not own:
            raise OffleashError(
                f"Every problem of {problems.name} is in an earlier source of --data. Leave it out."
            )
        taken.update(each.id for each in own)
        notes = list(problems.notes)
        if repeats := len(problems.problems) - len(own):
            notes.append(
                f"Problems of {problems.name} that an earlier source has too, and skipped: {repeats:,}."
            )
        return replace(problems, problems=own, notes=tuple(notes))


def sources_of(settings: _Settings) -> list[Source[_Settings]]:
    if not isinstance(settings.data, Mixture):
        return [Source(None, None, settings)]
    entries: Sequence[DataSource] = settings.data
    is_weighted = any(entry.weight for entry in entries)
    names = set_names(entries, "Give it a `name` in a --config file")
    # A source's held-out set takes its name, beside the training set's.
    names = [f"{name}-set" if name == TRAINING else name for name in names]
    sources: list[Source[_Settings]] = []
    for name, entry in zip(names, entries, strict=True):
        own = {**prompts_of_task(entry.task, settings), **_given(entry)}
        weight = (entry.weight or 1) if is_weighted else None
        sources.append(Source(name, weight, with_own(settings, own), values_of(own)))
    return sources


def prompts_of_task(task: str | None, settings: TrainSettings | EvalSettings) -> Layer:
    """Return the defaults that say how a task is asked, where it is not the command's only one."""
    offered, given = offered_by_task(settings, task), settings.given()
    return {name: offered[name] for name in PROMPTS if name in offered and name not in given}


def with_own(settings: SomeSettings, own: Layer) -> SomeSettings:
    """Resolve the settings of one source or evaluation set, whose own rank above the command's."""
    chosen = {name for name, (value, _) in own.items() if value}
    # The command's template options are for its chat template, and its labels and schema for its verifier.
    without_template = layer(DEFAULT, {"template_option": {}} if "raw_prompts" in chosen else {})
    without_options = layer(DEFAULT, {"labels": [], "json_schema": None} if "verifier" in chosen else {})
    return resolve(type(settings), without_template, own, without_options, settings.layer())


def settings_of_like_source(
    sources: Mapping[str, Mapping[str, Any]],
    common: Mapping[str, Any],
    name: str | None,
    given: ProblemSettings,
    remedy: str,
) -> dict[str, Any]:
    """Return what other problems take from the source that they are like. `sources` has each one's own settings.

    That is the source of their name, task or file. Failing that, all that can read them must agree.
    """
    same = [own for each, own in sources.items() if each == name or _is_same_data(own, given)]
    alike = same or [own for own in sources.values() if not (own.get("task") or given.task)]
    left_open = {key for own in alike for key in own} - given.model_fields_set - _NOT_PASSED_ON
    if not given.task:
        left_open.discard("task_option")
    differing = [] if len(alike) < 2 else _differing(alike, common, left_open & set(COLUMNS))
    if differing:
        read = [_read_with(given, {**common, **own}) for own in alike]
        alike = [own for own, each in zip(alike, read, strict=True) if each] or alike
        differing = differing if len({*read} - {None}) > 1 else []
    if differing := differing + _differing(alike, common, left_open - set(COLUMNS)):
        raise OffleashError(f"The run's sources differ in {', '.join(map(flag, differing))}. {remedy}.")
    return {key: value for own in alike[:1] for key, value in own.items() if key in left_open}


def mixed(name: str, sources: Sequence[Source[TrainSettings]], tasks: Sequence[Task]) -> Task:
    """Return one task with the problems of all, in which each keeps its prompts, environment and verifier."""
    first = tasks[0]
    if sources[0].name is None:
        return first
    parts = {
        str(source.name): replace(task, weight=source.weight)
        for source, task in zip(sources, tasks, strict=True)
    }
    pipeline = replace(
        first.pipeline,
        verifier=_joined({name: part.pipeline.verifier for name, part in parts.items()}, "verifier"),
        true_check=_joined({name: part.pipeline.true_check for name, part in parts.items()}, "true_check"),
    )
    problems = tuple(problem for task in tasks for problem in task.problems)
    longest = max(task.longest for task in tasks)
    return replace(first, name=name, problems=problems, pipeline=pipeline, longest=longest, parts=parts)


def _given(entry: DataSource) -> Layer:
    names = {*entry.model_fields_set, "data", "task"} - {"name", "weight"}
    return layer(GIVEN, {name: getattr(entry, name) for name in names})


def _is_same_data(own: Mapping[str, Any], given: ProblemSettings) -> bool:
    if given.task:
        return str(own.get("task")).lower() == given.task.lower()
    if not (isinstance(own.get("data"), str | PathLike) and isinstance(given.data, str | PathLike)):
        return False
    ours, theirs = (Path(each).expanduser() for each in (own["data"], given.data))
    # A run stores a path as it was typed, perhaps in another folder.
    is_its_end = not ours.exists() and theirs.resolve().parts[-len(ours.parts) :] == ours.parts
    return is_its_end or ours.resolve() == theirs.resolve()


def _differing(sources: Sequence[Mapping[str, Any]], common: Mapping[str, Any], names: set[str]) -> list[str]:
    def differs(name: str) -> bool:
        first, *others = (own.get(name, common.get(name)) for own in sources)
        return DataSource.trait(name, "on_change") != "allow" and any(each != first for each in others)

    return sorted(filter(differs, names))


def _read_with(given: ProblemSettings, settings: Mapping[str, Any]) -> str | None:
    """Return a digest of the problems as these settings' columns give them, or None if they lack those columns."""
    columns = layer("a source", {name: settings.get(name) for name in COLUMNS})
    try:
        problems = read_problems(resolve(type(given), given.layer(), columns), "test").problems
    except OffleashError:
        return None
    return digest([(problem.prompt, problem.answer) for problem in problems])


def _joined(verifiers: dict[str, Verifier | None], name: str) -> Verifier | None:
    present = {source: verifier for source, verifier in verifiers.items() if verifier}
    return MixedVerifier(present, name) if present else None
