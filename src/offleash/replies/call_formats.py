"""Reading tool calls in the formats that model families write."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

GEMMA, HARMONY = "<|tool_call>", "to=functions."

_MOST_FAILURES = 64
_DECODER = json.JSONDecoder(strict=False)
_NAME = r"[\w.:/-]+(?: [\w.:/-]+){0,8}"
_JSON_CALL = (
    r'\{\s*(?:"(?:type|id)"\s*:\s*"[^"]{0,64}"\s*,\s*){0,2}"(?:name|arguments|parameters)"\s*:'
    r"|\{\s*'name'\s*:\s*'[^']{0,64}'\s*,\s*'(?:arguments|parameters)'"
)
_CONSTANTS = {"true": True, "false": False, "null": None}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    is_untyped: bool = field(default=False, compare=False)
    """The format writes every value as text, so "6" may be a number."""
    mark: str = field(default="", compare=False)
    """The text with which the call's format opened it."""


class _Cursor:
    """Each method moves past what it reads, or raises a ValueError."""

    def __init__(self, text: str, at: int) -> None:
        self.text, self.at = text, at

    def skip(self, pattern: str) -> re.Match[str] | None:
        found = re.compile(rf"\s*+(?:{pattern})").match(self.text, self.at)
        self.at = found.end() if found else self.at
        return found

    def expect(self, pattern: str) -> re.Match[str]:
        if found := self.skip(pattern):
            return found
        raise ValueError(pattern)

    def until(self, end: str) -> str:
        start, stop = self.at, self.text.index(end, self.at)
        self.at = stop + len(end)
        return self.text[start:stop]

    def json(self) -> Any:
        self.skip("")
        value, self.at = _DECODER.raw_decode(self.text, self.at)
        return value


def scan(reply: str) -> Iterator[tuple[int, int, list[Call] | None]]:
    """Yield where each stretch of calls starts and ends, and its calls, or None if they cannot be read."""
    at, failures = 0, 0
    while failures < _MOST_FAILURES and (start := _START.search(reply, at)):
        mark = start[0] if start[0] in _FORMATS else ""
        cursor, at = _Cursor(reply, start.end() if mark else start.start()), start.end()
        try:
            calls = _FORMATS[mark](cursor) if mark else _unmarked(cursor)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            failures += 1
            yield start.start(), at, None
            continue
        if calls:
            at = cursor.at
            yield start.start(), at, [replace(call, mark=mark) for call in calls]


def value_of(text: str) -> Any:
    """Read a value that a template wrote as JSON or as Python prints it. Anything else stays text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        try:
            return _literal(_parsed(text, "eval").body)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return text


def _call(name: Any, arguments: Any) -> Call:
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError
    return Call(name, arguments)


def _from_json(value: Any) -> list[Call]:
    calls = []
    for fields in value if isinstance(value, list) and value else [value]:
        if not isinstance(fields := {**fields}.get("function", fields), dict):
            raise TypeError
        rest: Any = {} if fields.keys() <= {"name", "type", "id"} else None
        calls.append(_call(fields.get("name"), fields.get("arguments", fields.get("parameters", rest))))
    return calls


def _unmarked(cursor: _Cursor) -> list[Call]:
    """Llama 3 writes bare JSON. An object that only has a name is data."""
    fields = cursor.json()
    is_call = "name" in fields and not fields.keys().isdisjoint(("arguments", "parameters"))
    return _from_json(fields) if is_call else []


def _json(cursor: _Cursor) -> list[Call]:
    calls = _from_json(cursor.json())
    while cursor.skip(r"[,;]?\s*(?=\{)"):
        calls += _from_json(cursor.json())
    return calls


def _enclosed(cursor: _Cursor) -> list[Call]:
    """Read what `<tool_call>` holds: Hermes's JSON, Qwen3-Coder's XML or GLM's keys and values."""
    if cursor.skip(r"(?=[{\[])"):
        calls = _json(cursor)
    elif cursor.skip("(?=<function=)"):
        calls = []
        while cursor.skip("<function="):
            calls += _xml(cursor)
    else:
        name, arguments = cursor.expect(rf"({_NAME})\s*(?=<arg_key>|</tool_call>)")[1], {}
        while key := cursor.skip(r"<arg_key>([^<>]+)</arg_key>\s*<arg_value>"):
            arguments[key[1]] = cursor.until("</arg_value>")
        calls = [Call(name, arguments, is_untyped=True)]
    cursor.expect(r"</tool_call>|\Z")
    return calls


def _xml(cursor: _Cursor) -> list[Call]:
    name, arguments = cursor.expect(f"({_NAME})>")[1], {}
    while key := cursor.skip(r"<parameter=([^<>]+)>"):
        arguments[key[1]] = cursor.until("</parameter>").removeprefix("\n").removesuffix("\n")
    # Llama 3.1 may put JSON in these tags.
    is_json = not arguments and cursor.skip(r"(?=\{)")
    call = _call(name, cursor.json()) if is_json else Call(name, arguments, is_untyped=True)
    cursor.expect("</function>")
    return [call]


def _mistral(cursor: _Cursor) -> list[Call]:
    if named := cursor.skip(rf"({_NAME})(?:\[CALL_ID\]\w+)?(?:\[ARGS\]|(?=\{{))"):
        return [_call(named[1], cursor.json())]
    return _json(cursor)


def _harmony(cursor: _Cursor) -> list[Call]:
    name = cursor.expect(r"([\w.-]+)(?:\s|<\|(?:channel|constrain|message)\|>|commentary|analysis|json)*")[1]
    call = _call(name, cursor.json())
    cursor.expect(r"<\|call\|>|(?![,{])")
    return [call]


def _gemma(cursor: _Cursor) -> list[Call]:
    """Gemma 4's arguments are JSON with bare keys, and with a token in place of quotation marks."""
    name = cursor.expect(f"call:({_NAME})")[1]
    parts = cursor.until("<tool_call|>").split('<|"|>')
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = (
        re.sub(r"(?<=[{,])\s*+([^{}\[\],:\"]++):", r'"\1":', re.sub(r"\bNone\b(?!:)", "null", part))
        for part in parts[::2]
    )
    return [_call(name, "".join(parts))]


def _python(end: str) -> Callable[[_Cursor], list[Call]]:
    """LFM and OLMo write calls in Python's syntax. They are parsed and never executed."""

    def read(cursor: _Cursor) -> list[Call]:
        lines = [each.value for each in _parsed(cursor.until(end), "exec").body if isinstance(each, ast.Expr)]
        nodes = [node for line in lines for node in (line.elts if isinstance(line, ast.List) else [line])]
        if not nodes:
            raise ValueError
        return list(map(_python_call, nodes))

    return read


def _parsed(text: str, mode: str) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text.strip(), mode=mode)


def _python_call(node: ast.expr) -> Call:
    call = node.right if isinstance(node, ast.BinOp) else node  # A name with a hyphen reads as a subtraction.
    if not isinstance(call, ast.Call) or call.args:
        raise ValueError
    name = ast.unparse(node).partition("(")[0].replace(" ", "")
    return Call(name, {str(each.arg): _literal(each.value) for each in call.keywords})


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Name) and node.id in _CONSTANTS:
        return _CONSTANTS[node.id]
    if isinstance(node, ast.List | ast.Tuple):
        return list(map(_literal, node.elts))
    if isinstance(node, ast.Dict):
        return {
            str(key and _literal(key)): _literal(each)
            for key, each in zip(node.keys, node.values, strict=True)
        }
    if not isinstance(value := ast.literal_eval(node), str | int | float | None):
        raise TypeError
    return value


def _unopened(cursor: _Cursor) -> list[Call]:
    raise ValueError


_FORMATS: dict[str, Callable[[_Cursor], list[Call]]] = {
    "<tool_call>": _enclosed,
    "<function=": _xml,
    "[TOOL_CALLS]": _mistral,
    "<|tool_call|>": _json,  # Granite
    "<|python_tag|>": _json,  # Llama 3.1
    "<|tool_call_start|>": _python("<|tool_call_end|>"),
    "<function_calls>": _python("</function_calls>"),
    GEMMA: _gemma,
    HARMONY: _harmony,
    **dict.fromkeys(("</tool_call>", "<tool_call|>", "<|tool_call_end|>", "</function_calls>"), _unopened),
}
_START = re.compile("|".join((*map(re.escape, _FORMATS), _JSON_CALL)))
