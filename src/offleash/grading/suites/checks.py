"""Recognising checks: the statements of a test script that fail when the solution is wrong."""

import ast
from collections.abc import Iterable

from offleash.grading.suites.syntax import Function, called_name
from offleash.grading.suites.types import Script

_CLOSENESS = ("isclose", "allclose", "array_equal", "isinstance")


def checks_in(tree: ast.AST) -> list[ast.stmt]:
    """In the order of the source."""
    found: list[ast.stmt] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt) and is_check(node):
            found.append(node)
        elif isinstance(node, Function) and node.name.startswith("test") and returns_comparison(node):
            found.append(node.body[-1])
    return sorted(found, key=lambda node: (node.lineno, node.col_offset))


def is_check(node: ast.stmt) -> bool:
    if isinstance(node, ast.Assert):
        return not isinstance(node.test, ast.Constant)
    if isinstance(node, ast.Expr):
        return is_comparison(node.value) or called_name(node.value).startswith("assert")
    if isinstance(node, ast.With):
        return any("raises" in called_name(item.context_expr).lower() for item in node.items)
    if isinstance(node, ast.If):
        is_main_guard = "__name__" in {each.id for each in ast.walk(node.test) if isinstance(each, ast.Name)}
        return not is_main_guard and _any_fails([*node.body, *node.orelse])
    if isinstance(node, ast.Try):
        handling = [each for handler in node.handlers for each in handler.body]
        return _any_fails([*node.body, *node.orelse, *handling])
    return False


def is_comparison(node: ast.expr | None) -> bool:
    """Return whether an expression is only there for its truth, as in `f(1) == 2` or `f(1) == 2, "message"`."""
    if isinstance(node, ast.BoolOp):
        return all(map(is_comparison, node.values))
    if isinstance(node, ast.Tuple):
        return bool(node.elts) and is_comparison(node.elts[0])
    if isinstance(node, ast.UnaryOp):
        return isinstance(node.op, ast.Not)
    return isinstance(node, ast.Compare) or called_name(node) in _CLOSENESS


def returns_comparison(function: Function) -> bool:
    last = function.body[-1]
    return isinstance(last, ast.Return) and is_comparison(last.value)


def always_fails(node: ast.stmt) -> bool:
    """Return whether a statement fails whenever it is reached, as `assert False` and `self.fail()` do."""
    if isinstance(node, ast.Assert):
        return isinstance(node.test, ast.Constant) and not node.test.value
    if isinstance(node, ast.Expr):
        return called_name(node.value) in ("fail", "exit")
    return isinstance(node, ast.Raise) and node.exc is not None


def _any_fails(statements: Iterable[ast.stmt]) -> bool:
    return any(map(always_fails, statements))


def last_line_shown(script: Script, tree: ast.Module) -> int:
    """Return the last line of the script that the model may see."""
    if script.private:
        return 0
    if not script.hides_last:
        return script.text.count("\n") + 1
    ends = [check.end_lineno or 0 for check in checks_in(tree)]
    last_end = max(ends)
    # The last test is the last call that a check follows, with every check of its result.
    calls = (node.lineno for node in ast.walk(tree) if isinstance(node, ast.Call) and node.lineno <= last_end)
    last_call = max(calls, default=0)
    return max((end for end in ends if end < last_call), default=0)
