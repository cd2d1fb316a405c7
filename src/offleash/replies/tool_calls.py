"""Finding the tool calls in a reply, and setting them apart from its text."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from offleash.records.columns import structured
from offleash.records.problem import Message, Schema
from offleash.records.tool_use import calls_of, calls_of_message
from offleash.replies.call_formats import Call as Call
from offleash.replies.call_formats import scan, value_of
from offleash.replies.reasoning import reasoning_bounds, reply_of, split_reasoning

MOST_CALLS = 8
_MARKS = (
    "<tool_call>",
    "<|tool_call|>",
    "[TOOL_CALLS]",
    "<|tool_call_start|>",
    "<function_calls>",
    "<|tool_call>",
)
_HEADER = re.compile(r"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)?\s*\Z")
_RESPONSE = re.compile(r"\s*<response>.*</response>\s*", re.DOTALL)  # ToolRL's reply without a call


def manual(tools: Sequence[Schema]) -> str:
    """Return a prompt that describes the tools, for a model whose chat template does not."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return (
        f"You can call these tools:\n{listed}\nTo call one, reply with "
        '<tool_call>{"name": NAME, "arguments": {...}}</tool_call> and wait for its result. '
        "A reply without a call is your final answer."
    )


def calls_in(reply: str) -> list[Call]:
    """Return the calls that an environment runs, which are the first few that can be read."""
    return list(islice((call for _, _, calls in scan(reply) for call in calls or ()), MOST_CALLS))


def every_call(reply: str) -> list[Call] | None:
    """None if any call cannot be read."""
    made = []
    for _, _, calls in scan(reply):
        if calls is None:
            return None
        made += calls
    return made


def parsed_message(completion: str, in_reasoning: bool, tools: Sequence[Schema]) -> Message:
    """Return a completion as an assistant's message, with its reasoning and tool calls apart from its content."""
    message: Message = {"role": "assistant"}
    reply = reply_of(completion, in_reasoning)
    if in_reasoning or split_reasoning(completion)[0] is not None:
        if thought := completion[slice(*reasoning_bounds(completion, in_reasoning))].strip():
            message["reasoning_content"] = thought
        completion = reply.lstrip()
    return message | with_tool_calls(completion, calls_in(reply), tools)


def with_tool_calls(content: str, calls: Sequence[Call], tools: Sequence[Schema]) -> Message:
    """Return a message's `content`, without the text of its calls, and its `tool_calls`, if any."""
    if not calls:
        return {"content": content}
    kept, at = "", 0
    for start, end, read in scan(content):
        if read:
            before = content[at:start]
            kept += _HEADER.sub("", before) if "<|" in before else before.removesuffix("\n")
            at = end
    parameters = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    return {
        "content": (kept + content[at:]).rstrip(),
        "tool_calls": [
            {
                "type": "function",
                "function": {"name": call.name, "arguments": _typed(call, parameters.get(call.name, {}))},
            }
            for call in calls
        ],
    }


def tries_to_call(reply: str) -> bool:
    """Return whether the reply has a tool-call marker, even if no call can be parsed."""
    return any(mark in reply for mark in _MARKS)


def _typed(call: Call, parameters: Schema) -> dict[str, Any]:
    """Give the arguments their parameters' types, since some formats write every value as text."""
    arguments = dict(call.arguments)
    for name, value in call.arguments.items():
        schema = parameters.get("properties", {}).get(name)
        if isinstance(value, str) and isinstance(schema, dict):
            options = (each.get("type") for each in schema.get("anyOf", [schema]))
            types = [kind for each in options for kind in (each if isinstance(each, list) else [each])]
            if "string" not in types and None not in types:
                arguments[name] = value_of(value)
    return arguments


def calls_in_gold(gold: Any) -> list[Call] | None:
    """Return the gold's calls, or None if it is something else. An empty list says that no call is right."""
    held = structured(gold)
    last = held[-1] if isinstance(held, list) and held else held
    is_reply = isinstance(last, Mapping) and (last.get("role") == "assistant" or "tool_calls" in last)
    if is_reply and not (held := calls_of_message(last)):
        return every_call(reply_of(str(last.get("content") or "")))
    if (calls := calls_of(held)) is not None:
        return [Call(call["name"], call["arguments"]) for call in calls]
    if not isinstance(gold, str):
        return None
    reply = reply_of(gold)
    if tries_to_call(reply) and not isinstance(held, Mapping):
        return every_call(reply) or None
    return [] if _RESPONSE.fullmatch(reply) and reply != gold else None
