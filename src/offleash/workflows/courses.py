"""From settings to courses, with every check that needs no weights."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from offleash.engine.draws import Sampling
from offleash.engine.memory import Memory
from offleash.engine.models import ModelSource
from offleash.engine.prompts import Prompter
from offleash.errors import OffleashError
from offleash.records.problem import Problem, ProblemSet
from offleash.rewards.base import Reward
from offleash.rewards.judge import Judge
from offleash.settings import ProblemSettings, PromptSettings
from offleash.tasks.generated import make_task
from offleash.tasks.sources import Layout, load_problems, usable
from offleash.tasks.verifiers.base import Verifier
from offleash.tasks.verifiers.builtin import make_verifier
from offleash.training.course import Course
from offleash.training.progress import Progress
from offleash.training.timeline import Span


@dataclass(frozen=True)
class DryRun:
    """What a command would do."""

    model: str
    problems: dict[str, int]
    """How many, by set."""
    verifier: str | None
    prompt: str
    """The first one, as the model would read it."""
    prompt_tokens: int
    answer: Any
    demonstration: str | None = None
    stages: dict[str, int] = field(default_factory=dict)
    """The steps of each."""
    memory: Memory | None = None


def dry_run(
    source: ModelSource, courses: Sequence[Course], memory: Memory | None, spans: Sequence[Span] = ()
) -> DryRun:
    first = courses[0]
    problem, verifier = first.problems[0], first.judge.verifier
    prompt = first.prompter.render(problem)
    sizes = {course.name: len(course.problems) for course in courses}
    shown = problem.demonstration if any(span.stage.imitates for span in spans) else None
    return DryRun(
        source.name,
        sizes,
        verifier.name if verifier else None,
        prompt.text,
        len(prompt.ids),
        problem.answer,
        shown,
        {span.stage.name: span.steps for span in spans},
        memory,
    )


def read_problems(settings: ProblemSettings, split: str) -> ProblemSet:
    if settings.task is not None:
        return make_task(settings.task, split=split, size=settings.task_size, options=settings.task_option)
    layout = Layout(
        settings.prompt_column,
        settings.answer_column,
        settings.demonstration_column,
        settings.prompt_template,
    )
    return load_problems(settings.data, layout, split)


def with_verifier(
    problems: ProblemSet, settings: ProblemSettings, stack: ExitStack, *, optional: bool
) -> tuple[ProblemSet, Verifier | None]:
    """The problems that can be judged, and their verifier. Where that is `optional`, it takes golds to have one."""
    has_golds = any(problem.answer is not None for problem in problems.problems)
    if settings.verifier == "none" or (optional and settings.verifier is None and not has_golds):
        return usable(problems, lambda problem: True, "a prompt", ""), None
    verifier = stack.enter_context(
        make_verifier(settings.verifier or problems.verifier, settings.verifier_threshold)
    )

    def can_be_judged(problem: Problem) -> bool:
        forgotten = has_golds and problem.answer is None and settings.task is None
        return verifier.accepts(problem.answer) and not forgotten

    remedy = "Name the gold's column with --answer-column, or give a --verifier that suits it."
    return usable(problems, can_be_judged, "a usable gold", remedy), verifier


def make_course(
    name: str,
    problems: ProblemSet,
    judge: Judge,
    source: ModelSource,
    settings: PromptSettings,
    sampling: Sampling,
    samples: int,
    progress: Progress,
    *,
    imitates: bool = False,
) -> Course:
    prompter = Prompter(source, settings, problems.instruction)
    fitting, longest = [], 0
    for index, problem in enumerate(problems.problems):
        progress.working(f"checking {name}", index, len(problems.problems))
        new_tokens = None if imitates else sampling.max_new_tokens
        if tokens := _tokens_if_it_fits(problem, prompter, source, settings.max_prompt_tokens, new_tokens):
            fitting.append(problem)
            longest = max(longest, tokens)
    if not fitting:
        raise OffleashError(f"Every prompt of {problems.name} is over --max-prompt-tokens. Raise it.")
    if skipped := len(problems.problems) - len(fitting):
        progress.note(f"Problems of {name} over --max-prompt-tokens, and skipped: {skipped:,}.")
    course = Course(name, tuple(fitting), prompter, judge, sampling, samples, longest)
    if judge.functions:
        try_functions(course)
    return course


def judge_for(verifier: Verifier | None, rewards: Sequence[Reward], stack: ExitStack) -> Judge:
    judge = Judge(verifier, tuple(rewards))
    stack.callback(judge.close)
    return judge


def first(problems: ProblemSet, limit: int | None) -> ProblemSet:
    return replace(problems, problems=problems.problems[:limit])


def _tokens_if_it_fits(
    problem: Problem, prompter: Prompter, source: ModelSource, most: int | None, new_tokens: int | None
) -> int | None:
    prompt = prompter.render(problem)
    if most is not None and len(prompt.ids) > most:
        return None
    reply = new_tokens or len(prompter.encode_reply(problem.demonstration or "", prompt))
    if source.context and len(prompt.ids) + reply > source.context:
        room = source.context - reply
        skip = f", or skip long prompts with --max-prompt-tokens {room}" if room > 0 else ""
        remedy = f"Lower --max-new-tokens{skip}" if new_tokens else "Shorten or remove the row"
        raise OffleashError(
            f"{problem.origin}: a prompt of {len(prompt.ids):,} tokens and a reply of {reply:,} "
            f"do not fit the {source.context:,} that {source.name} reads. {remedy}."
        )
    return len(prompt.ids) + reply


def try_functions(course: Course) -> None:
    """A function that raises or miscounts is better found now than after the model has loaded."""
    problem = course.problems[0]
    replies = ("The answer is 1.", "I do not know.")
    course.judge([tuple(course.scripted("trial", problem, reply) for reply in replies)])
