"""A row may give code beside its tests: a stub, a preamble, the function's name and a reference solution."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from offleash.grading.suites.built_ins import BUILT_INS
from offleash.grading.suites.cells import Found, fields_of
from offleash.grading.suites.syntax import Function, called_names, defined_names, parsed

_REFERENCE = ("code", "canonical_solution", "solution")
_ENTRY_POINT = re.compile(r"(?:(\w+)(?:\(\))?\.)?(\w+)")
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign)


def reference_of(columns: Mapping[str, Any]) -> str | None:
    """Return the row's own solution, as a whole program."""
    row = fields_of(columns)
    code = row.text(*_REFERENCE)
    return whole_program(stub_of(row), code) if code else None


def whole_program(stub: str, code: str) -> str:
    """Return the code, appended to the stub as its function's body if the code starts indented."""
    return f"{stub.rstrip()}\n{code}" if stub and code.lstrip("\r\n")[:1].isspace() else code


def reference_functions(row: Found) -> set[str]:
    """Return the reference's functions, but for helpers such as its own `abs`, where tests mean Python's."""
    tree = parsed(row.text(*_REFERENCE))
    functions = [node for node in tree.body if isinstance(node, Function)] if tree else []
    helpers = {name for each in functions for name in called_names(ast.walk(each)) - {each.name}}
    return {each.name for each in functions} - (helpers & BUILT_INS)


def only_function(row: Found) -> str:
    """Return the name of the one function that the prompt or the reference solution defines, if there is one."""
    for source in (row.text("prompt", "question", "problem"), row.text(*_REFERENCE)):
        if len(names := set(re.findall(r"^def (\w+)\(", source, re.MULTILINE))) == 1:
            return str(names.pop())
    return ""


def stub_of(row: Found) -> str:
    """Return the prompt if it is code that defines the entry point, or else an empty string."""
    entry_point = row.text("entry_point")
    for column in ("prompt", "complete_prompt", "code_prompt") if entry_point else ():
        prompt = row.text(column)
        for source in (prompt, f"{prompt.rstrip()}\n    pass"):
            if (tree := parsed(source)) and entry_point in defined_names(tree.body):
                return source
    return ""


def preamble_of(row: Found) -> str:
    """Return the imports and helpers that the solution may rely on, such as LeetCodeDataset's `prompt`."""
    for column in ("import_prefix", "prefix", "prompt"):
        tree = parsed(source := row.text(column))
        if not tree or not all(isinstance(node, _DEFINITIONS) for node in tree.body):
            continue
        if any(isinstance(node, ast.Import | ast.ImportFrom | ast.ClassDef) for node in tree.body):
            return source
    return ""


def entry_point_of(row: Found) -> str:
    """Return an expression for the function under test, or an empty string if the row names none."""
    starter = row.text("starter_code")
    named = _ENTRY_POINT.fullmatch(row.text("fn_name", "func_name", "entry_point", "function_name").strip())
    if named:
        owner, function = named.groups()
    elif len(headings := re.findall(r"\bdef ([a-zA-Z]\w*)", starter)) == 1:
        owner, function = None, headings[0]
    else:
        return ""
    if not owner and "class Solution" in starter:
        owner = "Solution"
    return f"{owner}().{function}" if owner else function
