"""A task's default settings, which rank below the flags and the TOML file, and above the plain defaults."""

import shlex
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import TypeAdapter

from offleash.audits.resampling import as_flags
from offleash.data.generated import defaults_of
from offleash.plan.checks import used_settings
from offleash.plan.recipes import find_recipes, has_own_recipe
from offleash.settings import EvalSettings, Settings, TrainSettings, as_json, resolve

_OfACommand = TypeVar("_OfACommand", TrainSettings, EvalSettings)

LORA_LR_FACTOR = 10
"""An adapter's default learning rate is this multiple of that for all weights."""


def task_defaults(
    settings: TrainSettings | EvalSettings,
    stored: Mapping[str, Any] | None = None,
    taken_before: Iterable[str] = (),
) -> dict[str, Any]:
    """Return the task's value of each setting that was not given.

    Whatever has begun already keeps its `stored` values instead, also of the settings that it had `taken_before`.
    """
    offered = _offered(settings)
    if stored is not None:
        offered = {name: stored[name] for name in (*offered, *taken_before) if name in stored}
    fields = type(settings).model_fields
    return {
        name: TypeAdapter(fields[name].rebuild_annotation()).validate_python(value)
        for name, value in offered.items()
        if name in fields and name not in settings.model_fields_set
    }


def with_task_defaults(settings: _OfACommand, defaults: Mapping[str, Any]) -> _OfACommand:
    """Return the settings with these defaults, which do not count as given."""
    if not defaults:
        return settings
    given = {name: getattr(settings, name) for name in settings.model_fields_set}
    resolve(type(settings), None, {**defaults, **given})  # Some checks span several settings.
    return settings.model_construct(settings.model_fields_set, **dict(settings) | dict(defaults))


def task_defaults_note(settings: Settings, task: str | None, defaults: Mapping[str, Any]) -> str | None:
    """Return a sentence that names the defaults which differ from the plain ones, or None if none does."""
    fields = type(settings).model_fields
    own = {name: value for name, value in defaults.items() if value != fields[name].default}
    # `as_flags` would leave out a number that is 0.
    own |= {name: "0" for name, value in own.items() if value == 0}
    return f"Defaults for {task}: {shlex.join(as_flags(as_json(own)))}." if own else None


def _offered(settings: TrainSettings | EvalSettings) -> dict[str, Any]:
    if settings.task is None or settings.no_task_defaults:
        return {}
    offered = dict(defaults_of(settings.task, settings.model))
    by_recipe = offered.pop("recipes", {})
    if not (offered or by_recipe) or isinstance(settings, EvalSettings):
        return offered
    offered |= by_recipe.get(settings.recipe, {})
    if settings.lora_rank and "lr" in offered:
        offered["lr"] *= LORA_LR_FACTOR
    # Finding a user's recipe would run its file, and it may read any setting.
    if has_own_recipe(settings):
        return offered
    used = used_settings(settings, find_recipes(settings).values())
    return {name: value for name, value in offered.items() if name in used}
