"""Setting values in the rows of a JSON or JSONL file, and leaving the rest of its text unchanged."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TextIO

_DECODE = json.JSONDecoder().raw_decode
_ENCODE = json.JSONEncoder(default=str, ensure_ascii=False).encode
_BETWEEN_VALUES = re.compile(r"[\s,:]*")


class _Member(NamedTuple):
    name: str
    value: Any
    start: int
    name_end: int
    value_start: int
    end: int


def edit_lines(lines: Iterator[str], file: TextIO, changes: Iterator[Mapping[str, Any]]) -> None:
    """Copy lines that each hold an object, and apply one item of `changes` to each."""
    for line in lines:
        file.write(line if line.isspace() else _edited(line, next(changes)))


def edit_document(text: str, key: str | None, file: TextIO, changes: Iterator[Mapping[str, Any]]) -> None:
    """Copy a JSON document, and apply one item of `changes` to each row.

    The document is a list of objects, an object with such a list under `key`, or a single object.
    """
    position = _skip(text, 0)
    if key is not None:
        position = {member.name: member.value_start for member in _members(text, position)}[key]
    if text[position] == "{":
        file.write(_edited(text, next(changes)))
        return
    copied, position = 0, _skip(text, position + 1)
    while text[position] != "]":
        end = _DECODE(text, position)[1]
        file.write(text[copied:position] + _edited(text[position:end], next(changes)))
        copied, position = end, _skip(text, end)
    file.write(text[copied:])


def _edited(text: str, changes: Mapping[str, Any]) -> str:
    opening = text.index("{") + 1
    pieces, copied, new = [], 0, dict(changes)
    comma, colon, end = "", ": ", opening
    for member in _members(text, opening - 1):
        if member.name in changes:
            value = changes[member.name]
            new.pop(member.name, None)
            if type(value) is not type(member.value) or value != member.value:
                pieces += [text[copied : member.value_start], _ENCODE(value)]
                copied = member.end
        # A new member is spaced like the last one.
        colon = text[member.name_end : member.value_start]
        comma = text[end : member.start] if comma else f",{text[end : member.start]}"
        end = member.end
    pieces.append(text[copied:end])
    for name, value in new.items():
        pieces += [comma, _ENCODE(name), colon, _ENCODE(value)]
        comma = comma or ", "
    return "".join([*pieces, text[end:]])


def _members(text: str, opening: int) -> Iterator[_Member]:
    start = _skip(text, opening + 1)
    while text[start] != "}":
        name, name_end = _DECODE(text, start)
        value_start = _skip(text, name_end)
        value, end = _DECODE(text, value_start)
        yield _Member(name, value, start, name_end, value_start, end)
        start = _skip(text, end)


def _skip(text: str, position: int) -> int:
    """Return where the next name or value begins. The text has been parsed before, so it is valid."""
    gap = _BETWEEN_VALUES.match(text, position)
    assert gap
    return gap.end()
