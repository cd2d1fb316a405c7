"""The tool calls in a reply, in the formats that chat templates teach and in Offleash's own."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

Schema = dict[str, Any]
"""A function's name, description and parameters, as chat templates take them."""

MOST_CALLS = 8
_MOST_CANDIDATES = 64
_MARKS = ("<tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "<|python_tag|>")
_JSON_START = re.compile(r'\{\s*"(?:name|arguments|parameters)"\s*:')
_XML_START, _XML_ARGUMENT = re.compile(r"<function=([\w.-]+)>"), re.compile(r"<parameter=(\w+)>\n?")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


def manual(tools: Sequence[Schema]) -> str:
    """For a model whose chat template does not describe tools."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return (
        f"You can call these tools:\n{listed}\nTo call one, reply with "
        '<tool_call>{"name": NAME, "arguments": {...}}</tool_call> and wait for its result. '
        "A reply without a call is your final answer."
    )


def calls_in(reply: str) -> list[Call]:
    return list(islice(_xml_calls(reply) if _XML_START.search(reply) else _json_calls(reply), MOST_CALLS))


def written_call(function: Mapping[str, Any]) -> str:
    """A call that a conversation holds as data, in Offleash's own format, which is also Qwen's."""
    arguments: Any = function.get("arguments") or {}
    with suppress(TypeError, ValueError):
        arguments = json.loads(arguments)
    return f"<tool_call>\n{json.dumps({'name': function.get('name'), 'arguments': arguments})}\n</tool_call>"


def tries_to_call(reply: str) -> bool:
    return any(mark in reply for mark in _MARKS)


def _json_calls(reply: str) -> Iterator[Call]:
    """Qwen, Llama, Mistral and Granite put different marks around one JSON object."""
    decoder, read = json.JSONDecoder(strict=False), 0
    for start in islice(_JSON_START.finditer(reply), _MOST_CANDIDATES):
        if start.start() >= read:
            with suppress(ValueError, RecursionError):
                fields, end = decoder.raw_decode(reply, start.start())
                arguments = fields.get("arguments", fields.get("parameters"))
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                if isinstance(fields.get("name"), str) and isinstance(arguments, dict):
                    read = end
                    yield Call(fields["name"], arguments)


def _xml_calls(reply: str) -> Iterator[Call]:
    """Qwen3-Coder's format, in which every value is text."""
    for name, body in _sections(_XML_START, reply, "</function>"):
        values = _sections(_XML_ARGUMENT, body, "</parameter>")
        yield Call(name, {key: value.removesuffix("\n") for key, value in values})


def _sections(start: re.Pattern[str], text: str, end: str) -> Iterator[tuple[str, str]]:
    _, *parts = start.split(text)
    for name, rest in zip(parts[::2], parts[1::2], strict=True):
        if end in rest:
            yield name, rest.partition(end)[0]
