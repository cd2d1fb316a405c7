"""Giving each setting its value and its origin, from ordered layers of which the first that has a value wins.

`read_settings` gives what the user asked for: the flags or keyword arguments, and below them the TOML file.
`resolve` puts further layers below that. `plan/defaults.py` lists those of `train`, and `plan/eval_defaults.py`
those of `eval`. What no layer sets keeps the default that its field declares.
"""

import difflib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from offleash.errors import OffleashError
from offleash.settings.base import GIVEN, Layer, Resolved, SomeSettings, flag, listed, with_underscores
from offleash.settings.commands import EvalSet
from offleash.settings.other_names import our_name
from offleash.settings.problems import ALSO_ENVIRONMENTS
from offleash.settings.stored import as_json

_ALTERNATIVES = (
    ({"steps"}, {"epochs"}),
    ({"warmup_steps"}, {"warmup_ratio"}),
    ({"data"}, {"task"}),
    ({"server"}, {"vllm", "vllm_python", "vllm_option"}),
    ({"no_eval"}, {"eval_data", "eval_every", "metric_for_best_model", "early_stopping_patience"}),
    ({"max_accuracy_loss"}, {"metric_for_best_model", "early_stopping_patience"}),
)
"""A layer that chooses one side of a pair hides the other side in all layers below it."""


def layer(origin: str, values: Mapping[str, Any]) -> Layer:
    """The origin completes "from …" in a dry run, as "the task" does."""
    return {name: Resolved(value, origin) for name, value in values.items()}


def values_of(chosen: Layer) -> dict[str, Any]:
    return {name: value for name, (value, _) in chosen.items()}


def resolve(kind: type[SomeSettings], *layers: Layer) -> SomeSettings:
    """Return validated settings, in which each has the value and the origin of the first layer that sets it."""
    chosen = _first_of(layers)
    settings = _validated(kind, chosen)
    settings._origins = {name: origin for name, (_, origin) in chosen.items()}
    return settings


def read_settings(
    kind: type[SomeSettings], config: str | os.PathLike[str] | None, options: Mapping[str, Any]
) -> SomeSettings:
    """Return what the user gave, in options that are not None or else in a TOML file."""
    given = layer(GIVEN, {name: value for name, value in options.items() if value is not None})
    from_file = layer(str(config), read_toml(Path(config))) if config else {}
    return _validated(kind, _first_of((given, from_file)))


def _first_of(layers: tuple[Layer, ...]) -> dict[str, Resolved]:
    task = next((each["task"].value for each in layers if "task" in each), None)
    # Some tasks take the user's data, and are then no alternative to it.
    exempt = {"task", "data"} if str(task).lower() in ALSO_ENVIRONMENTS else set()
    chosen: dict[str, Resolved] = {}
    for each in layers:
        switched_on = {name for name, (value, _) in chosen.items() if _is_on(value)} - exempt
        closed = set(chosen)
        for left, right in _ALTERNATIVES:
            closed |= (right if switched_on & left else set()) | (left if switched_on & right else set())
        chosen |= {name: choice for name, choice in each.items() if name not in closed}
    return chosen


def _is_on(value: Any) -> bool:
    return value is not None and value is not False and not (isinstance(value, list | dict) and not value)


def _validated(kind: type[SomeSettings], chosen: Layer) -> SomeSettings:
    # A layer may decide on None where that is the field's default, although its type is only that of a real value.
    off = {name for name, field in kind.model_fields.items() if field.default is None and name in chosen}
    off = {name for name in off if chosen[name].value is None}
    try:
        settings = kind(**{name: value for name, value in values_of(chosen).items() if name not in off})
    except ValidationError as error:
        fault = error.errors()[0]
        if fault["type"] == "value_error":
            raise OffleashError(str(fault["ctx"]["error"])) from None
        name, *inner = (part for part in fault["loc"] if isinstance(part, str))
        origin = chosen[name].origin if name in chosen else GIVEN
        place = flag(name) if origin == GIVEN else f"{name} in {origin}"
        if fault["type"] == "extra_forbidden":
            known = EvalSet.model_fields if inner else kind.model_fields
            [nearest] = difflib.get_close_matches([name, *inner][-1], known, n=1, cutoff=0)
            unknown = f"{inner[-1]} under {place}" if inner else name if origin == GIVEN else place
            ours = None if inner else our_name(name)
            hint = f"Here that is {ours}." if ours else f"The nearest is {nearest}."
            raise OffleashError(f"{unknown} is not a setting. {hint}") from None
        wanted = fault["msg"].replace("Input should", "It must")
        shown = as_json({name: fault["input"]})[name]
        raise OffleashError(f"{' of '.join([*inner, place])} cannot be {shown!r}. {wanted}.") from None
    settings.model_fields_set.update(off)
    return settings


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
