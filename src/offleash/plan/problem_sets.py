"""Building a set of problems, their environment and their verifier from the settings."""

import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

from offleash.data.formats.tables import SUFFIXES, source_name
from offleash.data.generated import generate_problems
from offleash.data.layouts.reader import Layout
from offleash.data.layouts.templates import names_in
from offleash.data.overlap import ProblemIndex, hashes_of
from offleash.data.problems import filter_problems, load_problems, without_repeats
from offleash.environments.base import Environment, EpisodeVerifier, PosedProblems
from offleash.environments.choices import make_environment, sandbox_of
from offleash.environments.task_folders import read_task_folders
from offleash.environments.terminal import Terminal
from offleash.errors import OffleashError
from offleash.grading.suites import holds_tests, suite_of
from offleash.grading.verifiers.base import Verifier
from offleash.grading.verifiers.builtin import NAMES, make_verifier, named_verifier
from offleash.grading.verifiers.choosing import Choice, choose_verifier, labels_among
from offleash.grading.verifiers.golds import UnmatchableGolds, with_matchable_golds
from offleash.grading.verifiers.label import LabelVerifier
from offleash.grading.verifiers.stories import StoryVerifier
from offleash.loading.assistants import make_assistant
from offleash.records.problem import Problem, ProblemSet
from offleash.settings import DataSource, EvalSet, ProblemSettings
from offleash.training.progress import Progress


def read_problems(settings: ProblemSettings, split: str, privileged: Sequence[str] = ()) -> PosedProblems:
    """Load a split's problems, and prepare them for their environment.

    Columns that the --privileged templates name are for the teacher alone, so they are kept out of the
    prompts.
    """
    environment = make_environment(settings)
    templates = [*privileged, *settings.hiding_templates()]
    withheld = [*environment.own_columns, *(name for template in templates for name in names_in(template))]
    posed = environment.pose(_load(settings, split, environment, withheld))
    return PosedProblems(**vars(posed), environment=environment)


def with_verifier(
    problems: PosedProblems,
    settings: ProblemSettings,
    progress: Progress,
    stack: ExitStack,
    *,
    optional: bool,
    golds_are_optional: bool = False,
    had: str | None = None,
) -> tuple[PosedProblems, Verifier | None]:
    """Return the problems that can be graded, and their verifier.

    With `optional`, there is no default verifier unless some problem has a gold. With `golds_are_optional`, a
    column of prose that was taken for golds is not an error, since the run can do without a verifier.
    A set that has been graded before keeps the verifier that it `had` as its default.
    """
    has_golds = any(problem.answer is not None for problem in problems.problems)
    named = named_verifier(settings.verifier, settings.labels, settings.json_schema)
    if problems.environment.judges and named is None:
        return without_repeats(problems), EpisodeVerifier(problems.environment)
    if named == "none" or (optional and named is None and not has_golds):
        return without_repeats(problems), None
    choice = None if named or problems.verifier else _choice_for(problems, had)
    verifier = _verifier(
        named or (choice.verifier if choice else problems.verifier), problems, settings, progress, stack
    )

    example = problems.problems[0]
    remedy = "Name the gold's column with --answer-column, or give a --verifier that suits it."
    if holds_tests(example.answer) or (not has_golds and suite_of(example.columns)):
        remedy = "It has tests: give --env code, or --verifier code to keep its prompts as they are."

    def has_gold(problem: Problem) -> bool:
        if problem.answer is None:
            is_missing = has_golds and settings.task is None
            return not is_missing and verifier.accepts(None)
        return not (named is None and settings.task is None and holds_tests(problem.answer))

    with_golds = filter_problems(problems, has_gold, "a usable gold", remedy)
    try:
        usable = verifier.check(without_repeats(with_matchable_golds(with_golds, verifier)))
    except UnmatchableGolds as finding:
        if not (golds_are_optional and named is None):
            raise OffleashError(f"{finding} {remedy}") from None
        progress.note(f"{finding} So no verifier is used.")
        return without_repeats(problems), None
    if choice:
        progress.note(choice.sentence(problems.name))
    return usable, verifier


def labels_of(verifiers: Iterable[Verifier | None]) -> list[str]:
    return sorted({label for each in verifiers if each for label in each.options.get("labels", ())})


def suits_labels(problems: ProblemSet, labels: Sequence[str]) -> bool:
    golds = [problem.answer for problem in problems.problems if problem.answer is not None]
    return 2 * sum(map(LabelVerifier(labels).accepts, golds)) >= len(golds) > 0


def true_check_of(
    settings: ProblemSettings, problems: ProblemSet, progress: Progress, stack: ExitStack
) -> Verifier | None:
    try:
        return (
            _verifier(settings.true_check, problems, settings, progress, stack)
            if settings.true_check
            else None
        )
    except OffleashError as error:
        raise OffleashError(str(error).replace("--verifier", "--true-check")) from None


def _choice_for(problems: ProblemSet, had: str | None) -> Choice:
    choice = choose_verifier(problems.problems)
    if had in (None, choice.verifier) or had not in NAMES or choice.verifier == "countdown":
        return choice
    return Choice(had, f"that is what it began with. A new --out would have {choice.verifier}")


def _verifier(
    choice: Any, problems: ProblemSet, settings: ProblemSettings, progress: Progress, stack: ExitStack
) -> Verifier:
    if choice != StoryVerifier.name:
        verifier = make_verifier(
            choice,
            settings.verifier_threshold,
            sandbox_of(settings),
            labels=chain(settings.labels, labels_among(problems.problems)),
            json_schema=settings.json_schema,
        )
        return stack.enter_context(verifier)
    if settings.judge is None:
        raise OffleashError("Stories need a --judge: a model, or the URL of an OpenAI-compatible endpoint.")
    return StoryVerifier(make_assistant(settings.judge, settings, progress, stack))


def unseen_problems(problems: PosedProblems, trained: ProblemIndex | None) -> tuple[Problem, ...]:
    if not trained:
        return problems.problems
    hashes = hashes_of(problems.problems, problems.environment)
    return tuple(
        problem for problem, each in zip(problems.problems, hashes, strict=True) if each not in trained
    )


def without_trained(problems: PosedProblems, trained: ProblemIndex | None, remedy: str) -> PosedProblems:
    """Leave out the problems that a model was `trained` on, and count them in the notes."""
    unseen = unseen_problems(problems, trained)
    if not unseen:
        raise OffleashError(
            f"The model was trained on every problem of {problems.name}, so none is held out. {remedy}. "
            "For training accuracy, give --include-trained."
        )
    if seen := len(problems.problems) - len(unseen):
        note = (
            f"Problems of {problems.name} that the model was trained on, and is not evaluated on: {seen:,}."
        )
        return replace(problems, problems=unseen, notes=(*problems.notes, note))
    return problems


def set_names(sets: Sequence[EvalSet | DataSource], remedy: str) -> list[str]:
    """Return a distinct name for each set or source, which is safe as a folder's."""
    names: list[str] = []
    for index, own in enumerate(sets, 1):
        name = as_folder_name(own.name or _usual_name(own, sets) or f"set-{index}")
        if not name or name.casefold() in map(str.casefold, names):
            raise OffleashError(f"Each set needs a name of its own, and {name!r} is not. {remedy}.")
        names.append(name)
    return names


def as_folder_name(name: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", name).strip(".-")


def _usual_name(own: ProblemSettings, sets: Sequence[ProblemSettings]) -> str | None:
    """Name a set after its task or file, and add the file's folder where the name alone says nothing."""
    if own.task or not isinstance(own.data, str | Path):
        return own.task
    path = Path(own.data)
    if path.suffix.lower() not in SUFFIXES:
        return path.name
    shared = sum(Path(source_name(other.data)).stem == path.stem for other in sets) > 1
    generic = path.stem in ("test", "dev", "val", "validation", "train")
    return f"{path.parent.name}-{path.stem}" if shared or generic else path.stem


def first(problems: PosedProblems, limit: int | None) -> PosedProblems:
    return replace(problems, problems=problems.problems[:limit])


def _load(
    settings: ProblemSettings, split: str, environment: Environment, withheld: Sequence[str]
) -> ProblemSet:
    if settings.task is not None:
        return generate_problems(
            settings.task, split=split, size=settings.task_size, options=settings.task_option
        )
    folder = Path(settings.data).expanduser() if isinstance(settings.data, str | PathLike) else None
    if isinstance(environment, Terminal) and folder and folder.is_dir():
        return read_task_folders(folder)
    columns = settings.prompt_column, settings.answer_column, settings.demonstration_column
    return load_problems(
        settings.data,
        Layout(
            *columns, settings.prompt_template, bool(environment.name), environment.other_prompts, withheld
        ),
        split,
    )
