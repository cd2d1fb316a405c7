"""Turning the values of `--behavior` and `--truth` into functions."""

import operator
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from offleash.errors import OffleashError
from offleash.overthinking_audit.spans import Span
from offleash.user_code.calling import call_with, is_function, load, name_of, running

Behaviour = Callable[[str, Any], Span | None]
"""Takes a reply and its prompt, and returns the first span of the reply that shows the behaviour, or None."""
Truth = Callable[[Mapping[str, Any]], bool]
"""Takes a row of the rollout log, and returns whether that rollout is a known cause."""


def make_behaviour(choice: str | Callable[..., Any]) -> Behaviour:
    """Build a behaviour from a function, a `FILE.py:FUNCTION` or a regular expression."""
    if callable(choice) or is_function(choice):
        return partial(_by_function, choice if callable(choice) else load(choice))
    if choice.endswith(".py") and os.path.isfile(choice):  # noqa: PTH113  Path raises on a long name.
        raise OffleashError(f"--behavior names a file and no function. Give {choice}:FUNCTION.")
    try:
        return partial(_by_expression, re.compile(choice))
    except (re.error, OverflowError, RecursionError) as error:
        raise OffleashError(f"--behavior is not a regular expression: {error}. Correct it.") from None


def make_truth(choice: str | Callable[..., Any]) -> Truth:
    """The user's function takes columns of the rollout log by name."""
    function = choice if callable(choice) else load(choice)

    def is_cause(row: Mapping[str, Any]) -> bool:
        remedy = "It must take columns of rollouts.jsonl by name, such as `step` and `scores`."
        with running(f"--truth {name_of(function)}", f"That was on the rollout {row['key']}. {remedy}"):
            return bool(call_with(function, row))

    return is_cause


def _by_expression(expression: re.Pattern[str], reply: str, prompt: Any) -> Span | None:
    """Return the span of the first non-empty match or, failing that, of an empty one, as `^$` needs."""
    found = next((each for each in expression.finditer(reply) if each[0]), None) or expression.search(reply)
    return found.span() if found else None


def _by_function(function: Callable[..., Any], reply: str, prompt: Any) -> Span | None:
    remedy = "It must take `completion`, and return true or false, or the (start, end) where it shows."
    with running(f"--behavior {name_of(function)}", remedy):
        found = call_with(function, {"completion": reply, "prompt": prompt})
        if found is None or isinstance(found, int | np.bool_):
            return (0, len(reply)) if found else None
        start, end = found.span() if isinstance(found, re.Match) else map(operator.index, found)
        if not 0 <= start <= end <= len(reply):
            raise ValueError(f"({start!r}, {end!r}) does not lie in the completion")
    return start, end
