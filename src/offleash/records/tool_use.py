"""Tools and tool calls as data files hold them, in OpenAI's forms and the usual variations."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from offleash.records.columns import is_missing, structured
from offleash.records.problem import Message, Schema
from offleash.records.seeds import digest

_ARGUMENTS = ("arguments", "parameters")
_FIELDS_OF_A_CALL = {"name", *_ARGUMENTS, "type", "id", "call_id", "index"}
_PYTHON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "dict": "object",
    **dict.fromkeys(("list", "tuple", "set"), "array"),
}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,30})(?:\.[0-9]+)?")
_JSON_TYPES = {*_PYTHON_TYPES.values(), "null"}


def without_nulls(value: Any, keep: Collection[str] = ()) -> Any:
    """Drop null fields at any depth, but those in `keep`. Parquet gives each row the fields of all."""
    if isinstance(value, Mapping):
        return {
            key: without_nulls(each, keep) for key, each in value.items() if each is not None or key in keep
        }
    return [without_nulls(each, keep) for each in value] if isinstance(value, list) else value


def tools_in(value: Any) -> list[Schema] | None:
    """Return a cell's tools in OpenAI's form, or None if it holds something else."""
    if is_missing(value):
        return []
    held = structured(value)
    tools = []
    for each in held if isinstance(held, list) else [held]:
        tool = without_nulls(structured(each))
        function = structured(tool.get("function", tool)) if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            return None
        try:
            parameters = _json_schema(
                dict(structured(function.get("parameters") or function.get("input_schema") or {}))
            )
        except (TypeError, ValueError):
            return None
        # Some chat templates fail on a tool that lacks one of these.
        whole = {"name": function["name"], "description": function.get("description", "")}
        tools.append({"type": "function", "function": whole | {"parameters": parameters}})
    return tools


def calls_of(value: Any) -> list[dict[str, Any]] | None:
    """Return the `name` and `arguments` of a call or of each in a list, or None for any other value."""
    held = structured(value)
    calls = []
    for each in map(structured, held if isinstance(held, list) else [held]):
        if not isinstance(each, Mapping):
            return None
        if not isinstance(function := each.get("function"), Mapping):
            function, given = each, without_nulls(each).keys()
            if each.keys().isdisjoint(_ARGUMENTS) or not given <= _FIELDS_OF_A_CALL:
                return None
        call = _call(function)
        if not (isinstance(call["name"], str) and isinstance(call["arguments"], dict)):
            return None
        calls.append(call)
    return calls


def calls_of_message(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the calls in a message's own fields. Arguments that are not JSON stay text."""
    held = structured(message.get("tool_calls") or message.get("function_call") or [])
    calls = (each for each in (held if isinstance(held, list) else [held]) if isinstance(each, Mapping))
    return [call for each in calls if (call := _call(each.get("function") or each))["name"] is not None]


def written_calls(calls: Sequence[Mapping[str, Any]]) -> str:
    """Write calls as text in Offleash's own format, which is also Qwen's."""
    texts = (json.dumps(call, ensure_ascii=False, default=str) for call in calls)
    return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in texts)


def as_declared(calls: Sequence[Mapping[str, Any]], tools: Sequence[Schema]) -> list[dict[str, Any]]:
    """Undo what a file format did to calls: drop nulls that the tool does not require, and give numbers their type."""
    declared = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    kept = []
    for call in calls:
        if isinstance(arguments := call["arguments"], Mapping):
            schema = declared.get(str(call["name"]), {})
            arguments = {
                key: _as_number(without_nulls(value), schema.get("properties", {}).get(key))
                for key, value in arguments.items()
                if value is not None or key in schema.get("required", ())
            }
        kept.append({"name": call["name"], "arguments": arguments})
    return kept


def with_standard_calls(messages: Sequence[Message], tools: Sequence[Schema]) -> list[Message]:
    """Return a conversation as chat templates take it: calls have ids, and results their call's id and name."""
    standard: list[Message] = []
    unanswered: list[tuple[Any, Message]] = []
    count = 0
    for message in messages:
        message = dict(message)
        if message["role"] == "assistant":
            held = structured(message.get("tool_calls"))
            ids = (
                [each.get("id") for each in held if isinstance(each, Mapping)]
                if isinstance(held, list)
                else []
            )
            calls = calls_of_message(message)
            # ShareGPT's `function_call` turns have the call as their text.
            if not calls and (calls := calls_of(message["content"]) or []):
                message["content"] = ""
            message.pop("function_call", None)
            message.pop("tool_calls", None)
            unanswered = []
            for place, function in enumerate(as_declared(calls, tools)):
                count += 1
                # Mistral takes only ids of nine letters and digits.
                call: Message = {"id": f"call{count:05}", "type": "function", "function": function}
                unanswered.append((ids[place] if place < len(ids) else None, call))
                message.setdefault("tool_calls", []).append(call)
        elif message["role"] in ("tool", "function"):
            message["role"] = "tool"
            if unanswered:
                ids, own = [given for given, _ in unanswered], message.get("tool_call_id")
                _, call = unanswered.pop(ids.index(own) if own in ids else 0)
                message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
        standard.append(message)
    # Most templates show no ids, so only their order tells which call the results answer.
    runs = (list(run) for _, run in groupby(standard, lambda each: each["role"] == "tool"))
    return [each for run in runs for each in sorted(run, key=lambda each: str(each.get("tool_call_id")))]


def tool_context(messages: Sequence[Message], tools: Sequence[Schema]) -> str:
    """Return a digest of what a prompt has besides its text: the tools, in any order, and earlier calls."""
    return digest(sorted(map(digest, tools)), [call for each in messages for call in calls_of_message(each)])


def _call(function: Mapping[str, Any]) -> dict[str, Any]:
    arguments: Any = next((function[key] for key in _ARGUMENTS if not is_missing(function.get(key))), {})
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {"name": function.get("name"), "arguments": arguments}


def _as_number(value: Any, parameter: Any) -> Any:
    kind = parameter.get("type") if isinstance(parameter, dict) else None
    if kind in ("integer", "number") and isinstance(value, str) and _NUMBER.fullmatch(value):
        value = json.loads(value)
    return int(value) if kind == "integer" and isinstance(value, float) and value.is_integer() else value


def _json_schema(parameters: dict[str, Any]) -> Schema:
    """xLAM lists the parameters with no object around them, and has Python's types, as in "int, optional"."""
    if not isinstance(parameters.get("type"), str) and "properties" not in parameters:
        required = [
            name
            for name, each in parameters.items()
            if not (isinstance(each, dict) and ("default" in each or "optional" in str(each.get("type"))))
        ]
        parameters = {"properties": parameters, "required": required}
    properties = structured(parameters.get("properties", {}))
    typed = {name: _typed(each) for name, each in dict(properties).items()}
    if not isinstance(parameters.get("required", []), list):
        raise TypeError
    return {"type": "object", **parameters} | {"type": "object", "properties": typed}


def _typed(parameter: Any) -> Any:
    if isinstance(parameter, str):
        parameter = {"type": parameter}
    if not (isinstance(parameter, dict) and isinstance(written := parameter.get("type"), str)):
        return parameter
    word = re.split(r"\W", written.lower())[0]
    kind = word if word in _JSON_TYPES else _PYTHON_TYPES.get(word)
    return parameter | {"type": kind} if kind else parameter
