"""Finding the JSON value in a reply, and comparing JSON by value."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

# A bracket in prose, as in "{name}" or "[sic]", starts no value.
_OBJECT = r"""\{\s*(?:["'}]|\w+\s*:)|\[\s*[{"']|\[[^\[\]{}]{1,200},\s*\{"""
_STARTS = {dict: re.compile(_OBJECT), list: re.compile(rf"{_OBJECT}|\[\s*(?:[-\d\[\]]|true|false|null)")}
_FENCED = re.compile(r"```(?:json)?\s(.*)```", re.DOTALL | re.IGNORECASE)


class NoJson(ValueError):
    """The message says, in words that a model may be shown, why a reply gives no one value."""


def json_in(reply: str, kind: type) -> Any:
    """Return the one value that a reply gives. An object or an array, as `kind` expects, may have prose around it."""
    try:
        if kind not in _STARTS:
            fenced = _FENCED.fullmatch(reply.strip())
            return _DECODER.decode(fenced[1] if fenced else reply)
        first, *others = list(_values_in(reply, _STARTS[kind])) or _refuse("there is none")
    except (ValueError, RecursionError) as error:
        raise NoJson(f"The reply is not valid JSON: {str(error)[:200]}.") from None
    if not all(same_json(first, each) for each in others):
        raise NoJson("The reply gives several JSON values.")
    return first


def same_json(first: Any, second: Any) -> bool:
    """Compare as JSON does: 6 equals 6.0 but not "6", true is not 1, and only the order of keys is free."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same_json(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same_json, first, second))
    return isinstance(first, bool) == isinstance(second, bool) and bool(first == second)


def compared_fields(gold: Any, given: Any, path: str = "") -> Iterator[tuple[str, bool]]:
    """Yield the path of each innermost field that either value has, and whether both have it alike."""
    if type(gold) is type(given) and isinstance(gold, dict | list) and (gold or given):
        ours, theirs = (each if isinstance(each, dict) else dict(enumerate(each)) for each in (gold, given))
        for key in ours | theirs:
            yield from compared_fields(ours.get(key, ...), theirs.get(key, ...), f"{path}/{key}")
    elif (gold is ... or given is ...) and isinstance(only := given if gold is ... else gold, dict | list):
        yield from ((each, False) for each, _ in compared_fields(only, only, path))
    else:
        yield path or "/", same_json(gold, given)


def _values_in(text: str, starts: re.Pattern[str]) -> Iterator[Any]:
    end = 0
    while start := starts.search(text, end):
        value, end = _DECODER.raw_decode(text, start.start())
        if text[end : end + 1] in ("}", "]") and text[start.start() - 1 : start.start()] != "{":
            _refuse("a bracket closes twice")
        yield value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return held if len(held := dict(pairs)) == len(pairs) else _refuse("a key is given twice")


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_constant=_refuse)
