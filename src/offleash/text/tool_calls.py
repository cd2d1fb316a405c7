"""This module parses the tool calls in a reply, in chat templates' formats and in Offleash's own."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from offleash.records.problem import Message
from offleash.text.reasoning import reasoning_bounds, reply_of, split_reasoning

Schema = dict[str, Any]
"""A schema holds a function's name, description and parameters, as chat templates take them."""

MOST_CALLS = 8
_MOST_CANDIDATES = 64
_JSON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_MARKS = ("<tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "<|tool_call_start|>", "<function_calls>")
_JSON_START = re.compile(r'\{\s*"(?:name|arguments|parameters)"\s*:')
_NAME_THEN_JSON = re.compile(r"\[TOOL_CALLS\](\w+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*")
_PYTHON_START = re.compile(r"(<\|tool_call_start\|>|<function_calls>)")
_ENCLOSED_CALL = re.compile(
    r"\n?(?:<tool_call>.*?(?:</tool_call>|\Z)|<function=.*?(?:</function>|\Z)"
    r"|<\|tool_call_start\|>.*?(?:<\|tool_call_end\|>|\Z)|<function_calls>.*?(?:</function_calls>|\Z)"
    r"|(?:\[TOOL_CALLS\]|<\|tool_call\|>|<\|python_tag\|>).*)",
    re.DOTALL,
)


@dataclass(frozen=True)
class Call:
    """A call names a tool and gives its arguments."""

    name: str
    arguments: dict[str, Any]


def manual(tools: Sequence[Schema]) -> str:
    """Return a prompt that describes the tools, for a model whose chat template does not."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return (
        f"You can call these tools:\n{listed}\nTo call one, reply with "
        '<tool_call>{"name": NAME, "arguments": {...}}</tool_call> and wait for its result. '
        "A reply without a call is your final answer."
    )


def calls_in(reply: str) -> list[Call]:
    """Return the reply's tool calls, from the first format that yields any."""
    for read in (_tagged_calls, _keyed_calls, _python_calls, _named_json_calls, _json_calls):
        if calls := list(islice(read(reply), MOST_CALLS)):
            return calls
    return []


def parsed_message(completion: str, in_reasoning: bool, tools: Sequence[Schema]) -> Message:
    """Return a completion as an assistant's message, with its reasoning and tool calls apart from its content."""
    message: Message = {"role": "assistant"}
    reply = reply_of(completion, in_reasoning)
    if in_reasoning or split_reasoning(completion)[0] is not None:
        if thought := completion[slice(*reasoning_bounds(completion, in_reasoning))].strip():
            message["reasoning_content"] = thought
        completion = reply.lstrip()
    return message | with_tool_calls(completion, reply, tools)


def with_tool_calls(content: str, reply: str, tools: Sequence[Schema]) -> Message:
    """Return a message's `content` and `tool_calls`, if any. `reply` is the part of the content that may call."""
    if not (calls := calls_in(reply)):
        return {"content": content}
    content, enclosed = _ENCLOSED_CALL.subn("", content)
    parameters = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    return {
        "content": (content if enclosed else _JSON_START.split(content, maxsplit=1)[0]).rstrip(),
        "tool_calls": [
            {
                "type": "function",
                "function": {"name": call.name, "arguments": _typed(call, parameters.get(call.name, {}))},
            }
            for call in calls
        ],
    }


def written_call(function: Mapping[str, Any]) -> str:
    """Render a message's structured tool call as text in Offleash's own format, which is also Qwen's."""
    arguments: Any = function.get("arguments") or {}
    with suppress(TypeError, ValueError):
        arguments = json.loads(arguments)
    return f"<tool_call>\n{json.dumps({'name': function.get('name'), 'arguments': arguments})}\n</tool_call>"


def tries_to_call(reply: str) -> bool:
    """Return whether the reply has a tool-call marker, even if no call can be parsed."""
    return any(mark in reply for mark in _MARKS)


def _typed(call: Call, parameters: Schema) -> dict[str, Any]:
    """Give the arguments their parameters' types, since some formats write every value as text."""
    arguments = dict(call.arguments)
    for name, value in call.arguments.items():
        schema = parameters.get("properties", {}).get(name, {})
        types = {each.get("type") for each in schema.get("anyOf", [schema])}
        if isinstance(value, str) and types.isdisjoint(("string", None)):
            with suppress(ValueError, RecursionError):
                arguments[name] = json.loads(_JSON_CONSTANTS.get(value, value))
    return arguments


def _json_calls(reply: str) -> Iterator[Call]:
    """Yield calls that are one JSON object each, whatever markers Qwen, Llama or others put around it."""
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


def _named_json_calls(reply: str) -> Iterator[Call]:
    """Yield calls in Mistral's newer format, where JSON arguments follow the name."""
    for start in islice(_NAME_THEN_JSON.finditer(reply), _MOST_CANDIDATES):
        with suppress(TypeError, ValueError, RecursionError):
            yield Call(start[1], dict(json.JSONDecoder(strict=False).raw_decode(reply, start.end())[0]))


def _python_calls(reply: str) -> Iterator[Call]:
    """Yield calls in the Python syntax of LFM and OLMo. They are parsed and never executed."""
    for _, text in islice(
        _sections(_PYTHON_START, reply, r"<\|tool_call_end\|>|</function_calls>"), MOST_CALLS
    ):
        with suppress(SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
            for node in ast.walk(ast.parse(text.strip())):
                if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
                    yield Call(node.func.id, {str(each.arg): _literal(each.value) for each in node.keywords})


def _literal(node: ast.expr) -> Any:
    return json.loads(node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)


def _tagged_calls(reply: str) -> Iterator[Call]:
    """Yield calls in Qwen3-Coder's format, in which every value is a string."""
    for name, body in _sections(r"<function=([\w.-]+)>", reply, "</function>"):
        yield Call(name, dict(_sections(r"<parameter=(\w+)>\n?", body, r"\n?</parameter>")))


def _keyed_calls(reply: str) -> Iterator[Call]:
    """Yield calls in GLM's format, in which every value is a string."""
    for name, body in _sections(r"<tool_call>(\w+)\s*(?=<arg_key>|</tool_call>)", reply, "</tool_call>"):
        yield Call(name, dict(_sections(r"<arg_key>(\w+)</arg_key>\s*<arg_value>", body, "</arg_value>")))


def _sections(start: str | re.Pattern[str], text: str, end: str) -> Iterator[tuple[str, str]]:
    """Yield what each match of `start` captures, with the text from there to `end`."""
    _, *parts = re.split(start, text)
    for name, rest in zip(parts[::2], parts[1::2], strict=True):
        if ending := re.search(end, rest):
            yield name, rest[: ending.start()]
