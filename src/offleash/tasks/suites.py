"""A coding problem's tests, from the layouts that public sets use."""

import ast
import builtins
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from offleash.records.columns import Columns, is_blank, structured

LAYOUTS = "test_list (MBPP), test with entry_point (HumanEval), or inputs with outputs"
_REFERENCE = [[name] for name in ("code", "canonical_solution", "solution")]
_CASES = [
    [name] for name in ("test_list", "test", "tests", "test_cases", "public_test_cases", "input_output")
]
_PRELUDE = "import random; random.seed(0)"


@dataclass(frozen=True)
class Asserts:
    tests: str
    names: tuple[str, ...]
    """What the tests take from the solution."""
    setup: str
    stub: str = ""
    """Code that ends in the function's heading, as HumanEval's prompts do."""

    def checks(self) -> list[ast.Assert]:
        """The asserts that call something, in order."""
        found = (node for node in ast.walk(parse(self.tests)) if isinstance(node, ast.Assert))
        calling = (node for node in found if any(isinstance(each, ast.Call) for each in ast.walk(node)))
        return sorted(calling, key=lambda node: node.lineno)


@dataclass(frozen=True)
class Pairs:
    """What a program reads, and what it must print."""

    cases: tuple[tuple[str, str], ...]


class _Row:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values, self._columns = values, Columns("", [values])

    def first(self, tiers: list[list[str]]) -> Any:
        """The first of the columns that has a value."""
        for tier in tiers:
            value = structured(self._values.get(self._columns.find([tier]) or ""))
            if not is_blank(value):
                return value
        return None

    def __getitem__(self, name: str) -> Any:
        return self.first([[name]])


def suite_of(columns: Mapping[str, Any]) -> Asserts | Pairs | None:
    """None for a row without tests, or with tests that are not Python."""
    row = _Row(columns)
    cases = row.first(_CASES)
    with suppress(SyntaxError, ValueError, TypeError, KeyError, RecursionError):
        if isinstance(cases, Mapping) or (cases is None and row["inputs"]):
            return _from_pairs(_Row(cases) if cases else row, row)
        if isinstance(cases, list) and cases and all(isinstance(case, Mapping) for case in cases):
            if any(case.get("testtype", "stdin") != "stdin" for case in cases):
                return None
            return Pairs(tuple((_lines(case["input"]), _lines(case["output"])) for case in cases))
        if cases:
            return _from_asserts(_lines(cases), row)
    return None


def reference_of(columns: Mapping[str, Any]) -> str | None:
    """A solution that passes, as a whole program."""
    row = _Row(columns)
    code = row.first(_REFERENCE)
    return whole_program(_stub(row), code) if isinstance(code, str) else None


def whole_program(stub: str, code: str) -> str:
    """Code that starts indented is the body of the stub's function."""
    return f"{stub.rstrip()}\n{code}" if stub and code.lstrip("\r\n")[:1].isspace() else code


def parse(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Escapes such as "\d" are common in public tests.
        return ast.parse(source)


def _stub(row: _Row) -> str:
    """The prompt, where it is code that defines the entry point."""
    prompt, entry = row["prompt"], row["entry_point"]
    if entry and isinstance(prompt, str):
        for source in (prompt, f"{prompt.rstrip()}\n    pass"):
            with suppress(SyntaxError, ValueError):
                return source if entry in _defined(parse(source).body) else ""
    return ""


def _from_asserts(tests: str, row: _Row) -> Asserts | None:
    entry, stub = row["entry_point"], _stub(row)
    tests = "\n".join(filter(None, (row["test_setup_code"], tests)))
    setup = "\n".join(filter(None, (_PRELUDE, _lines(row["test_imports"] or ""), stub)))
    tree = parse(tests)
    if entry and "check" in _defined(tree.body) and "check" not in _called(tree):
        tree = parse(tests := f"{tests}\ncheck({entry})")
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    unknown = used - _defined(ast.walk(tree)) - _defined(parse(setup).body)
    # A solution may take a built-in's name, as one of MBPP's does with `sum`.
    of_reference: set[str] = set()
    with suppress(SyntaxError, ValueError, TypeError):
        functions = (node for node in parse(row.first(_REFERENCE)).body if isinstance(node, ast.FunctionDef))
        of_reference = {node.name for node in functions}
    modules = (unknown - _called(tree) - of_reference) & sys.stdlib_module_names
    names = unknown - modules - (vars(builtins).keys() - of_reference) | ({entry} & used)
    imports = "".join(f"\nimport {module}" for module in sorted(modules))
    return Asserts(tests, tuple(sorted(names)), setup + imports, stub) if names else None


def _from_pairs(cases: _Row, row: _Row) -> Asserts | Pairs | None:
    pairs = list(zip(cases["inputs"], cases["outputs"], strict=True))
    function = cases["fn_name"] or row["entry_point"]
    if not (pairs and function):
        return Pairs(tuple((_lines(given), _lines(wanted)) for given, wanted in pairs)) if pairs else None
    in_class = "class Solution" in str(row["starter_code"])
    called = f"Solution().{function}" if in_class else function
    listed = (given if isinstance(given, list) else [given] for given, _ in pairs)
    tests = (
        f"assert {called}({', '.join(map(repr, given))}) == {wanted!r}"
        for given, (_, wanted) in zip(listed, pairs, strict=True)
    )
    return Asserts("\n".join(tests), ("Solution" if in_class else function,), _PRELUDE)


def _lines(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _called(tree: ast.AST) -> set[str]:
    calls = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    return {function.id for function in calls if isinstance(function, ast.Name)}


def _defined(nodes: Any) -> set[str]:
    names = set()
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names |= {(each.asname or each.name).partition(".")[0] for each in node.names}
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.ExceptHandler) and node.name:
            names.add(node.name)
    return names
