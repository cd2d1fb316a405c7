"""A Countdown answer must reach a target with + − × ÷, using each of the given numbers exactly once."""

import ast
import operator
import re
import warnings
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from offleash.answers.notation import plain_punctuation, rewriter
from offleash.answers.puzzles import Puzzle, read_puzzle
from offleash.answers.run_on import own_reply
from offleash.answers.statements import Form, statements_in
from offleash.grading.verifiers.base import Attempt, Verdict, Verifier

_OPERATIONS: dict[type[ast.operator], Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_plain_signs = rewriter(
    (r"\\times|\\cdot|[×·]|(?<=[\d) ])x(?=[\d( ])", "*"),
    (r"\\div|÷", "/"),
    ("[−–]", "-"),
    (r"\\left|\\right|\$|\\[()\[\],;]", ""),
    (r"\[", "("),
    (r"\]", ")"),
)
_ARITHMETIC = re.compile(r"[\d(][\d()+\-*/ ]*")
_LONGEST_EXPRESSION = 300


class CountdownVerifier(Verifier):
    name, rules_version = "countdown", 3

    def accepts(self, gold: Any) -> bool:
        return read_puzzle(gold) is not None

    def verify_one(self, attempt: Attempt) -> Verdict:
        expression = _expression(attempt)
        return Verdict(solves(expression, read_puzzle(attempt.problem.answer)), expression)


def _expression(attempt: Attempt) -> str | None:
    """Return the last expression stated as the answer, without its "= 24", or else the last one in the reply."""
    reply = own_reply(plain_punctuation(attempt.reply), attempt.question)
    for statement in statements_in(reply, attempt.truncated):
        text = _plain_signs(statement.text)
        if statement.form in (Form.BOX, Form.FIELD):
            return max(text.split("="), key=len).strip()
        # A sentence may have words around the expression, or name only the target.
        if expressions := _expressions_in(text):
            return expressions[-1]
    expressions = [] if attempt.truncated else _expressions_in(_plain_signs(reply))
    return expressions[-1] if expressions else None


def _expressions_in(text: str) -> list[str]:
    return [run.strip(" *") for run in _ARITHMETIC.findall(text) if re.search(r"[-+*/][ (]*\d", run)]


def solves(expression: str | None, puzzle: Puzzle | None) -> bool:
    if not puzzle or not expression or len(expression) > _LONGEST_EXPRESSION:
        return False
    used = sorted(int(digits) for digits in re.findall(r"\d+", expression))
    if not _ARITHMETIC.fullmatch(expression) or used != sorted(puzzle.numbers):
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            return _value(ast.parse(expression, mode="eval").body) == puzzle.target
    except (SyntaxError, ValueError, ZeroDivisionError):
        return False


def _value(node: ast.expr) -> Fraction:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATIONS:
        return _OPERATIONS[type(node.op)](_value(node.left), _value(node.right))
    raise ValueError("Only + − × ÷ are allowed.")
