"""Turning a row's inputs and outputs into runs of a program, or into calls of a function."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from offleash.grading.suites.cells import Cell, Found, Pair
from offleash.grading.suites.syntax import PARSE_ERRORS, as_lines, parse
from offleash.grading.suites.types import Call, Calls, Runs, UnusableTests

_STDIN_KINDS = {"stdin", "stdin_stdout", "stdio"}
_CALL_KINDS = {"functional", "function_call", "function", "call"}
_NAMED_ARGUMENT = re.compile(r"\s*[A-Za-z_]\w* = ")
_RETURNS_FLAT_LIST = re.compile(r"->\s*[Ll]ist\[\w+\]")
_TAKES_NODES = re.compile(r"^[ \t]*+def .*(?:List|Tree)Node", re.MULTILINE)


def has_named_arguments(pairs: Sequence[Pair]) -> bool:
    """Return whether inputs are written as LeetCode's examples are: `nums = [1, 2], k = 3`."""
    return all(isinstance(pair.input, str) and _NAMED_ARGUMENT.match(pair.input) for pair in pairs)


def read_cases(cell: Cell, pairs: Sequence[Pair], row: Found, entry_point: str) -> Calls | Runs:
    kinds = {pair.kind for pair in pairs}
    if unknown := kinds - _STDIN_KINDS - _CALL_KINDS - {""}:
        raise UnusableTests(f"`{cell.column}` has tests of the unknown type {min(unknown)!r}.")
    functions = {pair.function for pair in pairs if pair.function} or {entry_point.rpartition(".")[2]}
    in_class = entry_point.startswith("Solution()")
    all_text = all(isinstance(pair.input, str) for pair in pairs)
    # An entry point alone does not make text inputs into arguments, since it may be a program's `main`.
    means_calls = bool(row.get("fn_name", "func_name") or pairs[0].function or in_class or not all_text)
    means_calls |= cell.in_two_lists and bool(row.get("entry_point"))
    if not kinds & _CALL_KINDS and (kinds <= _STDIN_KINDS or functions == {""} or not means_calls):
        if any(pair.input is None or pair.output is None for pair in pairs):
            raise UnusableTests(f"`{cell.column}` has a test without its input or output.")
        return Runs(tuple((as_lines(pair.input), as_lines(pair.output)) for pair in pairs))
    if len(functions) > 1 or functions == {""} or kinds & _STDIN_KINDS:
        raise UnusableTests(f"`{cell.column}` has calls, and no one `fn_name` or `entry_point` for them all.")
    starter = row.text("starter_code")
    if _TAKES_NODES.search(starter):
        raise UnusableTests(f"`{cell.column}` gives lists to a function of linked lists or trees.")
    as_text = _calls_in_text(pairs, surely=in_class or "functional" in kinds) if all_text else None
    if as_text:
        return Calls(functions.pop(), in_class, as_text, wrapped=False)
    if all_text and "functional" in kinds:
        raise UnusableTests(f"`{cell.column}` has arguments or results that are not JSON.")
    calls = tuple(_call(pair, by_name=not cell.in_two_lists) for pair in pairs)
    wrapped = all(isinstance(call.expected, list) and len(call.expected) == 1 for call in calls)
    if wrapped and _RETURNS_FLAT_LIST.search(starter):
        wrapped = all(isinstance(call.expected[0], list) for call in calls)
    return Calls(functions.pop(), in_class, calls, wrapped)


def _call(pair: Pair, by_name: bool) -> Call:
    if by_name and isinstance(pair.input, dict):
        return Call([], pair.input, pair.output)
    return Call(pair.input if isinstance(pair.input, list) else [pair.input], {}, pair.output)


def _calls_in_text(pairs: Sequence[Pair], surely: bool) -> tuple[Call, ...] | None:
    """Parse arguments that are one line of JSON each, as in LiveCodeBench, or that are given by name."""
    with suppress(*PARSE_ERRORS, TypeError):
        if surely and has_named_arguments(pairs):
            return tuple(Call([], _keywords(pair.input), _value(pair.output)) for pair in pairs)
        # Without one of these signs, an input such as "12" is a string argument.
        if surely or any("\n" in pair.input.strip() or pair.input.startswith(("[", '"')) for pair in pairs):
            read = _value if surely else json.loads
            return tuple(
                Call([read(line) for line in pair.input.strip().split("\n")], {}, read(pair.output))
                for pair in pairs
            )
    return None


def _keywords(text: str) -> dict[str, Any]:
    (statement,) = parse(f"f({text})").body
    if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)):
        raise ValueError("not a list of arguments")
    return {str(each.arg): ast.literal_eval(each.value) for each in statement.value.keywords}


def _value(text: Any) -> Any:
    if not isinstance(text, str):
        return text
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(text.strip())
