"""A file's tools, and the calls that its rows expect."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from offleash.data.formats.tables import Row
from offleash.data.layouts import known
from offleash.errors import OffleashError
from offleash.records.columns import Columns, cell, is_empty, structured
from offleash.records.messages import as_message, is_message
from offleash.records.problem import Message, Schema
from offleash.records.tool_use import as_declared, calls_of, calls_of_message, tools_in

_TOOL_NAME = re.compile(r"""["']name["']: *["']([^"']+)""")


def tools_column(columns: Columns, rows: Sequence[Row]) -> str | None:
    """Return the column of tools. One under an older name may hold code, so it counts only if it has schemas."""
    for name in columns.named(known.TOOL_NAMES):
        cells = [row.values.get(name) for row in rows]
        if name == columns.find([["tools"]]):
            if any(_TOOL_NAME.search(str(each)) for each in cells):
                return name
        elif any("parameters" in str(each) and tools_in(each) for each in cells):
            return name
    return None


def names_its_tools(prompt: str, tools: Any) -> bool:
    return all(name in prompt for name in _TOOL_NAME.findall(str(tools)))


def read_tools(row: Row, column: str) -> list[Schema]:
    if (tools := tools_in(row.values.get(column))) is None:
        raise OffleashError(
            f"{row.origin}: `{column}` does not hold tools. Write them as a JSON list of objects with a name, "
            "a description and parameters, or rename the column if it holds something else."
        )
    return tools


def last_reply(value: Any, origin: str) -> Message | None:
    """Return the assistant's message that a cell holds, or with which its conversation ends."""
    held = structured(value)
    last = held[-1] if isinstance(held, list) and held else held
    if not (is_message(last) or (isinstance(last, Mapping) and "tool_calls" in last)):
        return None
    message = {"role": "assistant"} | as_message(last, origin)
    return message if message["role"] == "assistant" else None


def has_calls(rows: Iterable[Row], column: str) -> bool:
    """Return whether the column of any row has a call, as data or in Qwen's tags."""
    for row in rows:
        value = cell(row.values, column)
        with suppress(OffleashError):  # Most runs never read this column.
            if reply := last_reply(value, row.origin):
                if calls_of_message(reply):
                    return True
                value = reply["content"]
        if calls_of(value) or (isinstance(value, str) and "<tool_call>" in value):
            return True
    return False


def expected_calls(value: Any, tools: Sequence[Schema], origin: str) -> Any:
    """Return a cell's calls as a list. A reply without any in its fields stays a message, whose text may have some."""
    if reply := last_reply(value, origin):
        value = reply["content"]
        if calls := calls_of_message(reply) or calls_of(value):
            return as_declared(calls, tools)
    elif (calls := [] if is_empty(value) else calls_of(value)) is not None:
        return as_declared(calls, tools)
    elif not isinstance(value, str) or value.lstrip().startswith(("[", "{")):
        return None
    return {"role": "assistant", "content": value}
