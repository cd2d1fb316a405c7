"""Turning flags, keyword arguments and TOML files into settings, and settings into JSON."""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

from pydantic import (
    TypeAdapter,
    ValidationError,
)

from offleash.errors import OffleashError
from offleash.settings.base import (
    Settings,
    SomeSettings,
    flag,
    listed,
    with_underscores,
)
from offleash.settings.commands import EvalSet
from offleash.settings.other_names import our_name
from offleash.settings.problems import ALSO_ENVIRONMENTS
from offleash.settings.redaction import redacted_setting
from offleash.settings.sources import DataSource

_PYTHON_FILE = re.compile(r"(?:[^\n]*/)?([^/\n]+\.py(?::\w+)?(?:=.+)?)")
_ALTERNATIVES = (
    ({"steps"}, {"epochs"}),
    ({"warmup_steps"}, {"warmup_ratio"}),
    ({"data"}, {"task"}),
    ({"server"}, {"vllm", "vllm_python", "vllm_option"}),
    ({"no_eval"}, {"eval_data", "eval_every", "metric_for_best_model", "early_stopping_patience"}),
    ({"max_accuracy_loss"}, {"metric_for_best_model", "early_stopping_patience"}),
)
"""The settings on one side of a pair cannot go with those on the other."""


def resolve(
    kind: type[SomeSettings], config: str | os.PathLike[str] | None, given: Mapping[str, Any]
) -> SomeSettings:
    """Return the settings. Those that were given override the TOML file, which overrides the defaults."""
    from_file = read_toml(Path(config)) if config else {}
    given = {name: value for name, value in given.items() if value is not None}
    try:
        return kind(**_overridden(from_file, given))
    except ValidationError as error:
        fault = error.errors()[0]
        if fault["type"] == "value_error":
            raise OffleashError(str(fault["ctx"]["error"])) from None
        name, *inner = (part for part in fault["loc"] if isinstance(part, str))
        place = flag(name) if name in given else f"{name} in {config}"
        if fault["type"] == "extra_forbidden":
            known = EvalSet.model_fields if inner else kind.model_fields
            [nearest] = difflib.get_close_matches([name, *inner][-1], known, n=1, cutoff=0)
            unknown = f"{inner[-1]} under {place}" if inner else name if name in given else place
            ours = None if inner else our_name(name)
            hint = f"Here that is {ours}." if ours else f"The nearest is {nearest}."
            raise OffleashError(f"{unknown} is not a setting. {hint}") from None
        wanted = fault["msg"].replace("Input should", "It must")
        shown = as_json({name: fault["input"]})[name]
        raise OffleashError(f"{' of '.join([*inner, place])} cannot be {shown!r}. {wanted}.") from None


def _overridden(from_file: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the file's settings and the given ones, which also override any other way to say the same."""
    chosen = {
        name
        for name, value in given.items()
        if value is not False and not (isinstance(value, list) and not value)
    }
    both = {**from_file, **given}
    if str(both.get("task")).lower() in ALSO_ENVIRONMENTS:
        chosen -= {"task", "data"}
    replaced = {
        name
        for pair in _ALTERNATIVES
        for ours, others in (pair, pair[::-1])
        if chosen & ours
        for name in others - given.keys()
    }
    return {name: value for name, value in both.items() if name not in replaced}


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


def with_later_settings(kind: type[Settings], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored settings, with the default of each setting that did not exist when they were stored."""
    return {**as_json(kind.model_construct()), **stored}


def stored_defaults(settings: Settings, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored value of each `keep_stored` setting that was not given."""
    return {
        name: TypeAdapter(field.rebuild_annotation()).validate_python(stored[name])
        for name, field in type(settings).model_fields.items()
        if settings.trait(name, "keep_stored") and name in stored and name not in settings.model_fields_set
    }


def comparable(value: Any) -> Any:
    """Return a setting without the way in which a path was typed. A Python file may also move."""
    if isinstance(value, list):
        return [comparable(each) for each in value]
    if isinstance(value, str) and (code := _PYTHON_FILE.fullmatch(value)):
        return code[1]
    if isinstance(value, str) and "/" in value and len(value) < 256 and Path(value).is_dir():
        return os.path.relpath(value)
    return value


def read_toml(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise OffleashError(f"Cannot read {path}: {error}. Give a TOML file.") from None
    settings = with_underscores(table)
    if "eval_data" in settings:
        sets = listed(settings["eval_data"])
        settings["eval_data"] = [
            with_underscores(entry) if isinstance(entry, dict) else entry for entry in sets
        ]
    return settings
