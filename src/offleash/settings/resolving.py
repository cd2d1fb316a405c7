"""From flags, keyword arguments and TOML files to settings, and from settings to JSON."""

import difflib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import (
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


def resolve(
    kind: type[SomeSettings], config: str | os.PathLike[str] | None, given: Mapping[str, Any]
) -> SomeSettings:
    """The settings that were given, over those of a TOML file, over the defaults."""
    from_file = read_toml(Path(config)) if config else {}
    given = {name: value for name, value in given.items() if value is not None}
    try:
        return kind(**{**from_file, **given})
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
            raise OffleashError(f"{unknown} is not a setting. The nearest is {nearest}.") from None
        wanted = fault["msg"].replace("Input should", "It must")
        raise OffleashError(
            f"{' of '.join([*inner, place])} cannot be {fault['input']!r}. {wanted}."
        ) from None


def as_json(value: Any) -> Any:
    """A setting as JSON. A function stands for its name, and other objects for their type's."""
    if isinstance(value, Settings):
        return {
            name: "given rows"
            if name in ("data", "demonstrations") and isinstance(each, list)
            else as_json(each)
            for name, each in value
        }
    if isinstance(value, Mapping):
        return {str(name): as_json(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(each) for each in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    return getattr(getattr(value, "func", value), "__name__", type(value).__name__)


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
