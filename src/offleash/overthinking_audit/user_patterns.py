"""Turning each `--pattern`, a regular expression or a user's function, into a detector."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from offleash.errors import OffleashError
from offleash.overthinking_audit.patterns import BUILT_IN, Detector, Patterns
from offleash.overthinking_audit.spans import Span
from offleash.overthinking_audit.trace import ReasoningTrace
from offleash.user_code.calling import call_with, is_function, load, name_of, running

Choice = str | Callable[..., Any]


def with_patterns(choices: Choice | Iterable[Choice]) -> Patterns:
    patterns = dict(BUILT_IN)
    for choice in [choices] if isinstance(choices, str) or callable(choices) else choices:
        name, detect = _named(choice)
        if name.lower() in map(str.lower, patterns):
            raise OffleashError(
                f"There is already a pattern called {name}. Give that --pattern another name."
            )
        patterns[name] = detect
    return patterns


def _named(choice: Choice) -> tuple[str, Detector]:
    if callable(choice) or is_function(choice):
        function = choice if callable(choice) else load(choice)
        return name_of(function), partial(_by_function, function)
    name, _, expression = str(choice).partition("=")
    if not (expression and re.fullmatch(r"\w[\w -]{0,39}", name.strip())):
        raise OffleashError(f"--pattern cannot be {choice!r}. Give NAME=REGEX or FILE.py:FUNCTION.")
    try:
        return name.strip(), partial(_by_expression, name.strip(), re.compile(expression, re.IGNORECASE))
    except (re.error, OverflowError, RecursionError) as error:
        raise OffleashError(f"--pattern {name} is not a regular expression: {error}. Correct it.") from None


def _by_expression(name: str, expression: re.Pattern[str], trace: ReasoningTrace) -> list[Span]:
    with running(f"The pattern {name}"):  # An expression can backtrack without end.
        return [found.span() for found in expression.finditer(trace.reasoning) if found[0].strip()]


def _by_function(function: Callable[..., Any], trace: ReasoningTrace) -> list[Span]:
    offered = {name: getattr(trace, name) for name in ("reasoning", "question", "answer", "arrival", "gold")}
    remedy = "It must take `reasoning`, and return a list of (start, end) places in it."
    with running(f"The pattern {name_of(function)}", remedy):
        found = call_with(function, offered) or ()
        spans = [each.span() if isinstance(each, re.Match) else each for each in found]
        for start, end in spans:
            are_offsets = isinstance(start, int) and isinstance(end, int)
            if not (are_offsets and 0 <= start <= end <= len(trace.reasoning)):
                raise ValueError(f"({start!r}, {end!r}) does not lie in the reasoning")
    return [(start, end) for start, end in spans if start < end]
