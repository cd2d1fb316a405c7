"""Calling a function on arguments from JSON, and comparing results with allowance for JSON's lossy types."""

from __future__ import annotations

import json
import math
import re

from .session import TestSession

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LARGEST_EXACT_FLOAT = 2**53
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,30}")


def run_calls(part: dict[str, Any], session: TestSession) -> None:
    """Expected results are unwrapped from their one-item lists in all cases, or in none."""
    wrappings = [True, False] if part["wrapped"] else [False]
    for index, (arguments, keywords, expected) in enumerate(part["cases"]):
        session.restart_clock()
        with session.statement(index, is_check=True, is_fatal=True):
            with_integer_keys = _with_integer_keys(arguments)
            try:
                wrappings = _fitting(part, session, wrappings, arguments, keywords, expected)
            except Exception:
                if with_integer_keys == arguments:
                    raise
                # JSON may have turned the keys of an argument from integers into text.
                wrappings = _fitting(part, session, wrappings, with_integer_keys, keywords, expected)


def _fitting(
    part: dict[str, Any],
    session: TestSession,
    wrappings: list[bool],
    arguments: list[Any],
    keywords: dict[str, Any],
    expected: Any,
) -> list[bool]:
    """Make one call, and return the wrappings under which its result is right."""
    result = session.solution.call_by_name(part["function"], arguments, keywords)
    fitting = [each for each in wrappings if _same(result, expected[0] if each else expected, part)]
    if not fitting:
        raise AssertionError
    return fitting


def _same(result: Any, expected: Any, part: dict[str, Any]) -> bool:
    if isinstance(expected, list):
        if not isinstance(result, (list, tuple)) or len(result) != len(expected):
            return False
        return all(_same(ours, theirs, part) for ours, theirs in zip(result, expected))  # noqa: B905
    if isinstance(expected, dict):
        if not isinstance(result, dict) or len(result) != len(expected):
            return False
        result = {_json_key(key): value for key, value in result.items()}
        return all(key in result and _same(result[key], value, part) for key, value in expected.items())
    if isinstance(expected, float) and isinstance(result, float):
        return math.isclose(result, expected, rel_tol=part["relative"], abs_tol=part["absolute"])
    if type(expected) is int and isinstance(result, float) and abs(expected) < _LARGEST_EXACT_FLOAT:
        return bool(abs(result - expected) <= part["absolute"])  # JSON may write 2.0 as 2.
    return bool(result == expected)


def _json_key(key: Any) -> Any:
    return json.dumps(key) if key is None or isinstance(key, (int, float)) else key


def _with_integer_keys(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_integer_keys(each) for each in value]
    if isinstance(value, dict):
        convert = int if all(map(_INTEGER.fullmatch, value)) else str
        return {convert(key): _with_integer_keys(each) for key, each in value.items()}
    return value
