"""Building a row's test suite. If any of the row's tests is unusable, the whole suite is."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

from offleash.grading.suites.built_ins import built_ins_under_test
from offleash.grading.suites.cases import has_named_arguments, read_cases
from offleash.grading.suites.cells import Cell, Found, Visibility, find_tests, pairs_in
from offleash.grading.suites.checks import checks_in
from offleash.grading.suites.scripts import ScriptReader
from offleash.grading.suites.starter import (
    entry_point_of,
    only_function,
    preamble_of,
    reference_functions,
    stub_of,
)
from offleash.grading.suites.syntax import as_lines, defined_names, parsed
from offleash.grading.suites.tolerance import Tolerance, stated_tolerance
from offleash.grading.suites.types import Calls, Runs, Script, Suite, UnusableTests
from offleash.records.columns import structured
from offleash.records.problem import Prompt

LAYOUTS = "test_list (MBPP), test with entry_point (HumanEval), or inputs with outputs"
_OTHER_LANGUAGES = {"c", "cpp", "c++", "java", "javascript", "typescript", "go", "rust", "kotlin"}
_SEEDED = "import random; random.seed(0)"
# A completion is never among these, or a model could state its own tolerance.
_STATEMENTS = ("prompt", "question", "problem", "question_content", "description", "query", "output_format")


def suite_of(columns: Mapping[str, Any], prompt: Prompt = "") -> Suite | None:
    """None if the row has no tests, or has any that cannot be used."""
    try:
        return read_suite(columns, prompt)
    except UnusableTests:
        return None


def read_suite(columns: Mapping[str, Any], prompt: Prompt = "") -> Suite | None:
    """Return the row's suite, or None if it has no tests. Raise `UnusableTests` if any cannot be used.

    The prompt, like the row's own problem statement, may give a numeric tolerance or name the function.
    """
    try:
        row = find_tests(columns)
        return _assemble(row, prompt) if row.cells else None
    except RecursionError:
        raise UnusableTests("Its tests are nested too deeply.") from None


def _assemble(row: Found, prompt: Prompt) -> Suite | None:
    _check_supported(row)
    entry_point, stub = entry_point_of(row), stub_of(row)
    scripts = (cell.content for cell in row.cells if isinstance(cell.content, str))
    if not entry_point and any("(candidate)" in script for script in scripts):
        entry_point = only_function(row)
    preamble = "" if stub else preamble_of(row)
    setup = _joined(_SEEDED, as_lines(structured(row.get("test_imports") or "")), preamble, stub)
    statements = [row.get(name) for name in _STATEMENTS]
    statement = _text_of(statements) or _text_of([prompt])
    cells = _cells_to_run(row, entry_point, statement)
    reader = ScriptReader(setup, entry_point, reference_functions(row))
    parts: list[Script | Calls | Runs] = []
    for cell in cells:
        part: Script | Calls | Runs
        if isinstance(cell.content, str):
            text = cell.content if parts else _joined(row.text("test_setup_code"), cell.content)
            part = Script(text, reader.read(text, cell.column))
        else:
            part = read_cases(cell, cell.content, row, entry_point)
        hides_last = cell.visibility is not Visibility.PUBLIC or cell is cells[-1]
        parts.append(replace(part, private=cell.visibility is Visibility.PRIVATE, hides_last=hides_last))
    if not parts:
        return None
    has_cases = not all(isinstance(part, Script) for part in parts)
    tolerance = _tolerance(row, [*statements, prompt]) if has_cases else None
    if all(isinstance(part, Runs) for part in parts):
        return Suite((*_examples(row), *parts), tolerance=tolerance)
    if any(isinstance(part, Runs) for part in parts):
        raise UnusableTests("Some of its tests call a function, and others give a program its input.")
    calls = [part for part in parts if isinstance(part, Calls)]
    names = reader.names | {"Solution" if part.in_class else part.function for part in calls}
    taken = tuple(sorted(built_ins_under_test(reader.trees, statement, bool(names)) - names))
    if not (names or taken):
        raise UnusableTests("Its tests use nothing of the solution's. Name the function in `entry_point`.")
    return Suite(
        tuple(
            replace(part, names=part.names + taken) if isinstance(part, Script) else part for part in parts
        ),
        tuple(sorted({*names, *taken})),
        entry_point,
        _joined(setup, *(f"import {module}" for module in sorted(reader.missing_imports))),
        _joined(preamble, *reader.node_sources),
        stub,
        row.text("starter_code"),
        tuple(sorted(reader.modules)),
        tuple(sorted(reader.node_classes)),
        leetcode_imports=bool(calls or "Solution" in names),
        tolerance=tolerance,
    )


def _check_supported(row: Found) -> None:
    if row.text("language").lower() in _OTHER_LANGUAGES:
        raise UnusableTests(f"Its language is {row.text('language')}, and only Python is run.")
    if row.get("generated_checker", "checker"):
        raise UnusableTests("Its outputs need the problem's own checker, which is not run.")
    if row.get("interaction_format") or row.text("input_mode") == "file":
        raise UnusableTests("It is interactive, or reads its input from a file.")


def _cells_to_run(row: Found, entry_point: str, statement: str) -> list[Cell]:
    """Return the cells of tests, without those that add nothing to the others."""
    has_script = any(isinstance(cell.content, str) for cell in row.cells)
    cells: list[Cell] = []
    for cell in row.cells:
        if any(cell.content == earlier.content for earlier in cells):
            continue
        if isinstance(cell.content, list):
            # LeetCodeDataset's `input_output` repeats its script's asserts, in a form that loses their types.
            if has_script and cell.column == "input_output" and has_named_arguments(cell.content):
                continue
        elif cell.is_gold:
            if not _gold_is_script(cell.content, row, entry_point, statement):
                continue
        elif cell.column.startswith("example") and cell is not row.cells[-1]:
            # Example tests come from a docstring, and may check nothing. The full tests follow anyway.
            tree = parsed(cell.content)
            if tree is None or not checks_in(tree):
                continue
        cells.append(cell)
    return cells


def _gold_is_script(text: str, row: Found, entry_point: str, statement: str) -> bool:
    """Return whether a gold is a test script, rather than a solution with asserts or prose that quotes one."""
    tree = parsed(text)
    if tree is None:
        return text.lstrip().startswith(("assert", "def test", "def check"))
    if not checks_in(tree):
        return False
    functions = defined_names(each for each in tree.body if hasattr(each, "body"))
    reader = ScriptReader("", entry_point, reference_functions(row))
    reader.read(text, "The gold")
    return bool(reader.names - functions or built_ins_under_test([tree], statement, bool(reader.names)))


def _examples(row: Found) -> Sequence[Runs]:
    """Return Codeforces' `examples`. Other datasets use that name freely, so it counts only beside other tests."""
    pairs = pairs_in(structured(row.get("examples")))
    if not pairs or not all(isinstance(pair.input, str) and isinstance(pair.output, str) for pair in pairs):
        return ()
    return (Runs(tuple((pair.input, pair.output) for pair in pairs), hides_last=False),)


def _tolerance(row: Found, statements: Sequence[Any]) -> Tolerance | None:
    given = row.get("tolerance", "atol")
    if isinstance(given, float) and 0 < given < 1:
        return Tolerance(absolute=Decimal(str(given)))
    return stated_tolerance(_text_of(statements))


def _text_of(statements: Sequence[Any]) -> str:
    texts = []
    for statement in map(structured, statements):
        if isinstance(statement, str):
            texts.append(statement)
        elif isinstance(statement, list):
            messages = (each for each in statement if isinstance(each, Mapping))
            texts += [str(each.get("content")) for each in messages if each.get("role") != "assistant"]
    return "\n\n".join(dict.fromkeys(texts))


def _joined(*sources: str) -> str:
    return "\n".join(filter(None, sources))
