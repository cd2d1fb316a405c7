"""Writing settings out: as JSON, in which runs and studies store them, and as flags."""

import json
import os
import shlex
from collections.abc import Iterator, Mapping
from datetime import date
from functools import cache
from typing import Any

from offleash.settings.base import Settings, flag
from offleash.settings.redaction import redacted_setting
from offleash.settings.sources import DataSource


def as_json(value: Any) -> Any:
    """Return settings as JSON, with secrets hidden. A function or another object is given by its name or type."""
    if isinstance(value, Settings):
        value = {
            name: "given rows" if isinstance(each, list) and value.trait(name, "takes_rows") else each
            for name, each in value
            if name in value.model_fields_set or not isinstance(value, DataSource)
        }
    if isinstance(value, Mapping):
        return {str(name): redacted_setting(name, as_json(each)) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(each) for each in value]
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    return getattr(getattr(value, "func", value), "__name__", type(value).__name__)


@cache
def plain_defaults(kind: type[Settings]) -> Mapping[str, Any]:
    """Return the default that each field declares, as JSON."""
    defaults: dict[str, Any] = as_json(kind.model_construct())
    return defaults


def with_later_settings(kind: type[Settings], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored settings, with the default of each setting that did not exist when they were stored."""
    return {**plain_defaults(kind), **stored}


def as_flags(settings: Mapping[str, Any]) -> str:
    """Return settings as they are typed in a shell, on one line, without those that are off or empty."""
    return " ".join(map(_quoted, _arguments(as_json(settings))))


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + word.encode("unicode_escape").decode().replace("'", r"\'") + "'"


def _arguments(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if value is True:
            yield flag(name)
        elif isinstance(value, dict):
            yield from (f"{flag(name)}={key}={json.dumps(each)}" for key, each in value.items())
        elif value and isinstance(value, list):
            yield from (flag(name), *map(str, value))
        elif value is not False and value not in (None, "", []):
            yield from (flag(name), f"{value:g}" if isinstance(value, float) else str(value))
