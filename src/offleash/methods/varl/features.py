"""A feature space decides what the discriminator sees of a reply, be it an output or a demonstration."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from offleash.assistants.base import Assistant, escape_brackets
from offleash.environments.bugfix import BUGGY_NAMES, buggy_code, edit_in
from offleash.environments.countdown_code import files_in
from offleash.errors import OffleashError
from offleash.records.problem import Problem
from offleash.replies.edits import edit_shape
from offleash.user_code.calling import call_with, load, name_of, running

Reply = tuple[Problem, str]
"""With its problem, and without its reasoning."""
Features = Callable[[Sequence[Reply]], list[str | None]]
"""Returns None for a reply that it cannot describe."""

SPACES = ("text", "edit", "files", "summary")
_TOKENS_OF_A_SUMMARY = 64


def make_features(choice: Any, summariser: Callable[[], Assistant]) -> Features:
    name = choice.lower() if isinstance(choice, str) else None
    if name == "summary":
        return partial(_summaries, summariser())
    if name in SPACES:
        return partial(_each, {"text": _text, "edit": _edit, "files": _files}[name])
    if callable(choice) or ".py:" in str(choice):
        return partial(_each, partial(_users, choice if callable(choice) else load(choice)))
    raise OffleashError(f"--features cannot be {choice!r}. Give {', '.join(SPACES)} or FILE.py:FUNCTION.")


def _each(describe_one: Callable[[Problem, str], str | None], replies: Sequence[Reply]) -> list[str | None]:
    return [describe_one(*reply) for reply in replies]


def _text(problem: Problem, reply: str) -> str:
    return reply.strip()


def _edit(problem: Problem, reply: str) -> str:
    if not buggy_code(problem.columns):
        raise OffleashError(
            f"--features edit needs the code before the edit, and {problem.origin} has none. "
            f"Call that column {' or '.join(BUGGY_NAMES)}."
        )
    return edit_shape(*edit_in(problem.columns, reply))


def _files(problem: Problem, reply: str) -> str | None:
    """Normalise the files, so that neither the JSON's layout nor the words around it give the author away."""
    return json.dumps(files) if (files := files_in(reply)) else None


def _summaries(summariser: Assistant, replies: Sequence[Reply]) -> list[str | None]:
    requests = [
        f"<text>\n{escape_brackets(reply.strip())}\n</text>\n\nSummarise that text in two sentences."
        for _, reply in replies
    ]
    return [(each or "").strip() or None for each in summariser.write(requests, _TOKENS_OF_A_SUMMARY)]


def _users(function: Callable[..., Any], problem: Problem, reply: str) -> str | None:
    remedy = "It must take `reply`, and return text, or None for what it cannot describe."
    with running(f"--features {name_of(function)}", f"That was on a reply to {problem.origin}. {remedy}"):
        result = call_with(function, {**problem.columns, "reply": reply, "prompt": problem.prompt})
    return None if result is None else str(result)
