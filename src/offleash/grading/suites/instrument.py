"""Rewriting a test script so that all of its tests run, and each check reports to `__tests__`.

That object is the sandbox's `TestSession`.
"""

import ast
from functools import lru_cache

from offleash.grading.suites.checks import always_fails, checks_in, is_comparison
from offleash.grading.suites.syntax import Function, called_names, parse, used_names

_CATCH_ALL = {"AssertionError", "Exception", "BaseException"}
_SIMPLE = (ast.Assert, ast.Expr, ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return, ast.Raise)


@lru_cache(maxsize=32)
def instrumented(text: str, entry_point: str) -> str:
    """In the rewritten script, `candidate` refers to the entry point."""
    tree = parse(text)
    uses_candidate = "candidate" in used_names(ast.walk(tree))
    _Rewriter(tree, entry_point).visit(tree)
    if entry_point and uses_candidate:
        futures = [
            index for index, node in enumerate(tree.body) if getattr(node, "module", "") == "__future__"
        ]
        tree.body.insert(max(futures, default=-1) + 1, parse(f"candidate = {entry_point}").body[0])
    return ast.unparse(ast.fix_missing_locations(tree))


def candidate_parameter(function: Function, used: set[str]) -> str | None:
    """Return the parameter that stands for the solution in a `check(candidate)` that nothing calls."""
    parameters = function.args.args
    if function.name in used or function.decorator_list or len(parameters) != 1 or function.args.defaults:
        return None
    name = parameters[0].arg
    if function.name == "check" or name == "candidate":
        return name
    if function.name.startswith("test"):
        return None  # The parameter is a fixture.
    return name if name in called_names(ast.walk(function)) and checks_in(function) else None


class _Rewriter(ast.NodeTransformer):
    def __init__(self, tree: ast.Module, entry_point: str) -> None:
        self._entry_point = entry_point
        self._used = used_names(ast.walk(tree))
        self._checks = set(checks_in(tree))
        self._swallowed: set[ast.AST] = set()
        # A script's own runner may catch what its tests raise, and only print it.
        self._has_lenient_runner = any(
            isinstance(node, ast.Try) and _swallows_failures(node) and not checks_in(node)
            for node in ast.walk(tree)
        )
        self._methods: set[ast.AST] = set()
        self._returned_to_a_caller: set[ast.AST] = set()

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.expr):
            return node  # An expression contains no statements.
        if self._has_lenient_runner and isinstance(node, Function) and node.name.startswith("test"):
            self._swallowed.update(node.body, checks_in(node))
        if isinstance(node, ast.ClassDef):
            self._methods.update(node.body)
            node.decorator_list.insert(0, _expression("__tests__.collect_class"))
        elif isinstance(node, Function) and node not in self._methods:
            self._collect(node)
        elif isinstance(node, ast.Try) and _swallows_failures(node):
            for statement in node.body:
                self._swallowed.update(checks_in(statement))
            self._swallowed.update(each for each in node.body if always_fails(each))
        self.generic_visit(node)
        if isinstance(node, ast.stmt) and (isinstance(node, _SIMPLE) or node in self._checks):
            return self._reporting(node)
        return node

    def _collect(self, function: Function) -> None:
        """Have the session run a test function later, unless the script has run it by then."""
        is_used = function.name in self._used
        has_parameters = len(function.args.args) > len(function.args.defaults)
        if is_used:
            self._returned_to_a_caller.add(function.body[-1])
        if parameter := candidate_parameter(function, self._used):
            decorator = f"__tests__.collect_with(lambda: {self._entry_point or parameter})"
        elif function.name.startswith("test"):
            if is_used and (has_parameters or not checks_in(function)):
                return
            decorator = "__tests__.collect"
        elif not (is_used or has_parameters or function.decorator_list) and checks_in(function):
            decorator = "__tests__.collect"
        else:
            return
        function.decorator_list.insert(0, _expression(decorator))

    def _reporting(self, node: ast.stmt) -> ast.stmt:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            return node  # A docstring may have to precede `from __future__`.
        is_check, body = node in self._checks, [node]
        if is_check and isinstance(node, ast.Expr | ast.Return) and node.value and is_comparison(node.value):
            values = node.value.elts if isinstance(node.value, ast.Tuple) else [node.value]
            body = [ast.Assert(value) for value in values if is_comparison(value)]
            if node in self._returned_to_a_caller and isinstance(node, ast.Return):
                body.append(ast.Return(ast.Constant(True)))
        marker = f"__tests__.statement({node.lineno}, {is_check}, {node in self._swallowed})"
        return ast.With([ast.withitem(_expression(marker))], body)


def _swallows_failures(node: ast.Try) -> bool:
    """Return whether a failed check would be caught, and then only printed or counted."""
    for handler in node.handlers:
        if handler.type is None or used_names(ast.walk(handler.type)) & _CATCH_ALL:
            passes_it_on = any(isinstance(each, ast.Return | ast.Raise) for each in ast.walk(handler))
            return not (passes_it_on or checks_in(handler))
    return False


def _expression(source: str) -> ast.expr:
    return ast.parse(source, mode="eval").body
