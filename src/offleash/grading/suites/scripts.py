"""Working out what Python test scripts take from the solution, and what must be set up for them."""

import ast
import importlib
import sys
from collections.abc import Sequence

from offleash.grading.suites.built_ins import BUILT_INS
from offleash.grading.suites.checks import checks_in
from offleash.grading.suites.instrument import candidate_parameter
from offleash.grading.suites.syntax import (
    PARSE_ERRORS,
    Function,
    called_name,
    called_names,
    defined_names,
    parse,
    used_names,
)
from offleash.grading.suites.types import UnusableTests
from offleash.sandbox.inside.leetcode import STAR_IMPORTED

_SOLUTION_MODULES = {"solution", "solutions", "main", "submission", "your_module", "my_module", "module"}
_PROVIDED = {*BUILT_INS, "__file__"}
_PLACEHOLDERS = {"candidate", "func", "function", "fn", "f", "solution"}


class ScriptReader:
    """Takes a row's scripts in the order in which they run, since they share one namespace."""

    def __init__(self, setup: str, entry_point: str, reference_functions: set[str]) -> None:
        self.names: set[str] = set()
        """What the scripts take from the solution."""
        self.modules: set[str] = set()
        """The names under which the scripts import the solution."""
        self.missing_imports: set[str] = set()
        self.node_classes: set[str] = set()
        self.node_sources: list[str] = []
        """Code that gives the solution the node classes that the scripts define."""
        self.trees: list[ast.Module] = []
        self._entry = entry_point.partition("(")[0]
        self._reference_functions = reference_functions
        statements = _parse(setup, "test_imports").body
        self._known = defined_names(statements) | _star_imported(statements)
        self.node_classes |= {each.name for each in _node_classes(statements)}

    def read(self, text: str, column: str) -> tuple[str, ...]:
        """Return the solution's names that a script uses without importing them."""
        tree = _parse(text, column)
        self.trees.append(tree)
        nodes = list(ast.walk(tree))
        if not checks_in(tree):
            raise UnusableTests(f"`{column}` checks nothing.")
        if any(map(_patches, nodes)):
            raise UnusableTests(f"`{column}` patches objects, which has no effect in the solution's process.")
        used, defined = used_names(nodes), defined_names(nodes)
        if self._entry and "candidate" in used:  # That name stands for the entry point.
            used = used - {"candidate"} | {self._entry}
        # A solution may take a built-in's name, as one of MBPP's does with `sum`.
        solutions_own = self._reference_functions | self.names
        provided = self._known | ((_PROVIDED | _star_imported(nodes)) - solutions_own)
        unknown = used - defined - provided
        modules = (unknown - called_names(nodes) - solutions_own) & {*sys.stdlib_module_names, "pytest"}
        names = (unknown - modules) | ({self._entry} & used) | self._candidates(nodes, used, column)
        self.missing_imports |= modules
        self.names |= names | self._imported(nodes)
        self._known |= defined - self.names
        if classes := _node_classes(tree.body):
            self.node_classes |= {each.name for each in classes}
            self.node_sources += map(ast.unparse, [*filter(_is_standard_import, tree.body), *classes])
        return tuple(sorted(names))

    def _candidates(self, nodes: Sequence[ast.AST], used: set[str], column: str) -> set[str]:
        """Return the names to pass to functions such as `check(candidate)` that the script never calls."""
        names = set()
        for node in nodes:
            parameter = candidate_parameter(node, used) if isinstance(node, Function) else None
            if parameter in _PLACEHOLDERS and not self._entry:
                raise UnusableTests(f"`{column}` tests a `{parameter}`, and no `entry_point` names it.")
            if parameter:
                names.add(self._entry or parameter)
        return names

    def _imported(self, nodes: Sequence[ast.AST]) -> set[str]:
        """Return the names in `from solution import f` and `solution.f`, and note the module's name."""
        names, aliases = set(), set()
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.module:
                taken = {each.name for each in node.names}
                is_ours = taken & {self._entry, *self._reference_functions} and not _is_standard_import(node)
                if node.module in _SOLUTION_MODULES or is_ours:
                    self.modules.add(node.module)
                    names |= taken - {"*"}
            elif isinstance(node, ast.Import):
                ours = [each for each in node.names if each.name in _SOLUTION_MODULES]
                self.modules |= {each.name for each in ours}
                aliases |= {each.asname or each.name for each in ours}
        if not aliases:
            return names
        for node in nodes:
            if (
                isinstance(node, ast.Attribute)
                and isinstance(node.value, ast.Name)
                and node.value.id in aliases
            ):
                names.add(node.attr)
        return names


def _parse(text: str, column: str) -> ast.Module:
    try:
        return parse(text)
    except PARSE_ERRORS as error:
        raise UnusableTests(f"`{column}` is not Python ({error}).") from None


def _star_imported(nodes: Sequence[ast.AST]) -> set[str]:
    """Return the names from lines such as `from math import *`. A row cannot make us import any other module."""
    names: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module in STAR_IMPORTED and node.names[0].name == "*":
            module = importlib.import_module(node.module)
            names.update(getattr(module, "__all__", None) or dir(module))
    return names


def _is_standard_import(node: ast.AST) -> bool:
    if isinstance(node, ast.ImportFrom):
        return (node.module or "").partition(".")[0] in sys.stdlib_module_names - {"__future__"}
    return isinstance(node, ast.Import) and all(each.name in sys.stdlib_module_names for each in node.names)


def _node_classes(statements: Sequence[ast.stmt]) -> list[ast.ClassDef]:
    classes = (each for each in statements if isinstance(each, ast.ClassDef))
    return [each for each in classes if each.name.endswith("Node") and not each.name.startswith("Test")]


def _patches(node: ast.AST) -> bool:
    """Return whether this is a use of `mock.patch` on anything but standard output, which is forwarded."""
    if not isinstance(node, ast.Call) or not node.args:
        return False
    function = ast.unparse(node.func) if called_name(node) in ("patch", "object", "dict") else ""
    if function not in ("patch", "patch.object", "patch.dict") and "mock.patch" not in function:
        return False
    target = node.args[0]
    if function == "patch" and not (isinstance(target, ast.Constant) and "." in str(target.value)):
        return False  # It is the solution's own function of that name.
    return ast.unparse(target) != "'sys.stdout'"
