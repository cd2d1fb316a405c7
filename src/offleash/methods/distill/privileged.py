"""Privileged context is what a teacher is told about a problem, and its student is not."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from offleash.answers import gold_text
from offleash.audits.samples import shortened
from offleash.data.problems import fill_template
from offleash.errors import OffleashError
from offleash.records.problem import Problem
from offleash.records.rollout import Group, Rollout
from offleash.replies.reasoning import reply_of

if TYPE_CHECKING:
    from offleash.training.task import Task

ATTEMPTS_SUMMARISED = 6
_CHARACTERS_OF_AN_EVENT = 200
_NEARLY_ALL = 0.9
_UNPROMPTED = "Work the problem out in your own words, check your work, and do not mention this note."


@dataclass(frozen=True)
class Evidence:
    task: Task
    problem: Problem
    group: Group = ()
    """The student's attempts in this step."""
    earlier: Callable[[], Sequence[Rollout]] = tuple
    """Returns the attempts of earlier steps, which it has to read from the log."""
    scored: Rollout | None = None
    """The teacher will score this attempt. Without one, it will write attempts of its own."""


def _answer(evidence: Evidence) -> str | None:
    gold = evidence.problem.answer
    known = not isinstance(gold, Mapping) and gold_text(gold)
    return f"The correct answer is {known}. {_UNPROMPTED}" if known else None


def _solution(evidence: Evidence) -> str | None:
    problem = evidence.problem
    solution = "\n\n".join(map(reply_of, (*problem.earlier_replies, problem.demonstration or ""))).strip()
    worked = solution and solution != gold_text(problem.answer)
    return f"A correct solution:\n{solution}\n\n{_UNPROMPTED}" if worked else None


def _sibling(evidence: Evidence) -> str | None:
    """Show the shortest other attempt that passed, or else how the scored one failed."""
    scored = evidence.scored
    if passed := [rollout for rollout in evidence.group if rollout.correct and rollout is not scored]:
        replies = map(reply_of, min(passed, key=lambda rollout: rollout.length).replies)
        return "This attempt passed:\n" + "\n\n".join(replies) + f"\n\n{_UNPROMPTED}"
    if failed := [
        rollout
        for rollout in ([scored] if scored else evidence.group)
        if rollout.feedback and not rollout.correct
    ]:
        telling = max(failed, key=lambda rollout: rollout.extracted is not None)
        shown = (
            f"This attempt failed:\n{telling.extracted}\n" if telling.extracted else "An attempt failed.\n"
        )
        return f"{shown}{telling.feedback}\n\n{_UNPROMPTED}"
    return None


def _attempts(evidence: Evidence) -> str | None:
    """List the latest distinct attempts, successes first. A success is not scored with itself as the example."""
    others = [each for each in evidence.group if not (each is evidence.scored and each.correct)]
    latest = [*reversed(others), *reversed(evidence.earlier())]
    summaries = dict.fromkeys(map(_summary, sorted(latest, key=lambda rollout: not rollout.correct)))
    listed = "\n".join(list(summaries)[:ATTEMPTS_SUMMARISED])
    return f"Earlier attempts at this problem:\n{listed}\n\n{_UNPROMPTED}" if listed else None


def _summary(rollout: Rollout) -> str:
    outcome = {"correct": "Right", "truncated": "Unfinished", "unknown": "Not graded"}.get(
        rollout.outcome, "Wrong"
    )
    events = [
        f"did {reply_of(each['content'])}" if each["role"] == "assistant" else f"saw {each['content']}"
        for each in rollout.history
    ]
    events += filter(None, (rollout.extracted and f"answered {rollout.extracted}", rollout.feedback))
    brief = (shortened(" ".join(each.split()), _CHARACTERS_OF_AN_EVENT) for each in events)
    return f"- {outcome}: {'; '.join(brief) or 'gave no answer'}"


def _verifier(evidence: Evidence) -> str | None:
    verifier = evidence.task.pipeline.verifier
    source = verifier and verifier.source(evidence.problem)
    return f"This code will judge your work:\n{source}\n\n{_UNPROMPTED}" if source else None


_FIXED = {"answer": _answer, "solution": _solution, "verifier": _verifier}
_KINDS = {**_FIXED, "sibling": _sibling, "attempts": _attempts}


def context(choices: Sequence[str], evidence: Evidence) -> str | None:
    parts = (
        _KINDS[choice.lower()](evidence)
        if choice.lower() in _KINDS
        else fill_template(choice, evidence.problem)
        for choice in choices
    )
    return "\n\n".join(filter(None, parts)) or None


def is_built_in(choice: str) -> bool:
    return choice.lower() in _KINDS


def depends_on_attempts(choice: str) -> bool:
    return choice.lower() in _KINDS.keys() - _FIXED


def default_choices(task: Task) -> list[str]:
    """Choose solutions if nearly all problems have them, since a problem without a context is not taught."""
    if task.environment.default_context:
        return [task.environment.default_context]
    solutions, answers = (problems_with(kind, task) for kind in ("solution", "answer"))
    if solutions and solutions >= _NEARLY_ALL * answers:
        return ["solution"]
    return ["answer" if answers else "sibling"]


def check_choices(choices: Sequence[str], task: Task, note: Callable[[str], None]) -> None:
    for choice in choices:
        if choice.lower() not in _KINDS and "{" not in choice:
            raise OffleashError(
                f"--privileged cannot be {choice!r}. Give {', '.join(_KINDS)}, or a template with a column in braces."
            )
        if depends_on_attempts(choice):
            if task.pipeline.verifier is None:
                raise OffleashError(
                    f"--privileged {choice} needs to know what is correct. Give golds or a --verifier."
                )
        elif not (covered := problems_with(choice, task)):
            raise OffleashError(
                f"No problem has anything for --privileged {choice!r}. Give another kind, or a template of one of "
                f"these columns: {', '.join(task.problems[0].columns)}."
            )
        elif lacking := len(task.problems) - covered:
            note(f"Problems with nothing for --privileged {choice!r}: {lacking:,}.")


def problems_with(choice: str, task: Task) -> int:
    return sum(context([choice], Evidence(task, problem)) is not None for problem in task.problems)
