"""The built-in tools, and making a tool of a Python function by its signature and docstring."""

import ast
import inspect
import json
import operator
from collections.abc import Callable, Mapping
from contextlib import closing
from fractions import Fraction
from typing import Any, NamedTuple

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from offleash.errors import OffleashError
from offleash.records.problem import Schema
from offleash.sandbox.process import Sandbox
from offleash.sandbox.shell import Shell
from offleash.user_code.calling import awaited, name_of, running
from offleash.user_code.logged_values import plain

_LONGEST_EXPRESSION, _MOST_BITS = 1000, 10_000
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
# As in a notebook, the value of a last expression is printed.
_RUNNER = """
import ast, sys
tree, names = ast.parse(sys.stdin.read(), "code"), {"__name__": "__main__"}
last = [tree.body.pop()] if tree.body and isinstance(tree.body[-1], ast.Expr) else []
for part, mode in ((tree, "exec"), (ast.Interactive(last), "single")):
    exec(compile(part, "code", mode), names)
"""


class Result(NamedTuple):
    text: str
    """What the model reads."""
    returned: Any
    """TRL gives this to reward functions: a list as it is, and anything else through `str`."""

    @classmethod
    def error(cls, text: str, message: str) -> "Result":
        return cls(f"Error: {text}", str({"error": message}))


class Tool:
    """A function with the JSON schema that the model sees. Each call's arguments are validated."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = name_of(function)
        if not self.name.isidentifier():
            raise OffleashError(f"A tool needs a name, and {self.name} is none. Define it with def.")
        try:
            self._checked = TypeAdapter[Any](function, config=ConfigDict(coerce_numbers_to_str=True))  # type: ignore[arg-type]
            parameters = self._checked.json_schema()
        except PydanticUserError as error:
            raise OffleashError(
                f"The tool {self.name} takes something that JSON cannot hold: {error.message.split('.')[0]}. "
                "Give its parameters plain types."
            ) from None
        for each in parameters.get("properties", {}).values():
            each.pop("title", None)
        parameters.pop("additionalProperties", None)
        description = inspect.getdoc(getattr(function, "func", function)) or ""
        self.schema: Schema = {
            "type": "function",
            "function": {"name": self.name, "description": description, "parameters": parameters},
        }

    def __call__(self, arguments: Mapping[str, Any]) -> Result:
        """Errors are returned too, for the model to correct."""
        try:
            with running(f"The tool {self.name}"):
                result = awaited(self._checked.validate_python(self._typed(arguments)))
        except OffleashError:
            raise
        except ValidationError as error:
            faults = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            return Result.error(faults, faults)
        except Exception as error:
            return Result.error(f"{type(error).__name__}: {error}", str(error))
        try:
            text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        except (TypeError, ValueError):  # JSON has no tuples as keys, and no cycles.
            return Result(str(result), str(result))
        return Result(text, plain(result) if isinstance(result, list) else str(result))

    def _typed(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Parse list and object arguments from JSON, since some tool-call formats give every value as text."""
        typed, properties = dict(arguments), self.schema["function"]["parameters"].get("properties", {})
        for name, value in arguments.items():
            if isinstance(value, str) and properties.get(name, {}).get("type") in ("array", "object"):
                typed[name] = json.loads(value)
        return typed


def calculator(expression: str) -> str:
    """Evaluates arithmetic with + - * / % ** and brackets."""
    if len(expression) > _LONGEST_EXPRESSION:
        raise ValueError("the expression is too long")
    for sign, usual in (("^", "**"), ("×", "*"), ("÷", "/"), ("−", "-")):
        expression = expression.replace(sign, usual)
    value = _value(ast.parse(expression.strip(), mode="eval").body)
    return str(value) if value.denominator == 1 else f"{float(value):.12g}"


def _value(node: ast.expr) -> Fraction:
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return Fraction(str(node.value))
    if isinstance(node, ast.UnaryOp) and type(node.op) in _OPERATORS:
        return Fraction(_OPERATORS[type(node.op)](_value(node.operand)))
    if not (isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS):
        raise ValueError("only numbers, + - * / % ** and brackets are allowed")
    left, right = _value(node.left), _value(node.right)
    bits, more = (max(each.numerator.bit_length(), each.denominator.bit_length()) for each in (left, right))
    if (bits * abs(right) if isinstance(node.op, ast.Pow) else bits + more) > _MOST_BITS:
        raise ValueError("the result is too large")
    if not right and isinstance(node.op, ast.Div | ast.FloorDiv | ast.Mod):
        raise ZeroDivisionError("division by zero")
    return Fraction(_OPERATORS[type(node.op)](left, right))


def python_runner(sandbox: Sandbox) -> Callable[[str], str]:
    """Each call of the tool runs in a new sandbox."""
    sandbox.check()

    def python(code: str) -> str:
        """Runs Python code afresh, and gives what it prints."""
        with closing(Shell(sandbox)) as shell:
            return shell.run(("python3", "-u", "-c", _RUNNER), stdin=code).report

    return python
