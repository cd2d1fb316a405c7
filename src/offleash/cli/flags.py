"""Flags and their help, derived from the settings."""

import argparse
import json
import typing
from contextlib import suppress
from typing import Any

from offleash import settings
from offleash.settings import Settings, flag

_GROUPS = (
    settings.TrainSettings,
    settings.EvalSettings,
    settings.TraceSettings,
    settings.PlantSettings,
    settings.RankingSettings,
    settings.ModelSettings,
    settings.ProblemSettings,
    settings.PromptSettings,
    settings.EnvironmentSettings,
    settings.OptimiserSettings,
    settings.HeldOutSettings,
    settings.ServerSettings,
    settings.ScaleSettings,
    settings.ExpDisSettings,
    settings.SwiftSettings,
    settings.FineTuningSettings,
    settings.DiscriminatorSettings,
    settings.OverthinkingSettings,
    settings.MarkerSettings,
    settings.TeacherSettings,
)
_PLACEHOLDERS: dict[Any, str] = {int: "N", float: "X"}


def add_settings(parser: argparse.ArgumentParser, kind: type[Settings]) -> None:
    """One group of flags for each class that the settings inherit from. pydantic parses their values."""
    parser.add_argument("--config", metavar="FILE.toml", help="Settings by these names. A flag overrides it.")
    for owner in (group for group in _GROUPS if issubclass(kind, group)):
        group = parser.add_argument_group(owner.__doc__)
        for name in owner.__annotations__:
            if name != "recipe":
                group.add_argument(flag(name), **_flag_options(kind, name))


def _flag_options(kind: type[Settings], name: str) -> dict[str, Any]:
    field = kind.model_fields[name]
    default = f"{field.default:.3g}" if isinstance(field.default, float) else field.default
    shown = (
        f" Default: {default}."
        if field.default not in (None, "", [], {}) and field.annotation is not bool
        else ""
    )
    options: dict[str, Any] = {"help": f"{field.description}{shown}".replace("%", "%%")}
    container = typing.get_origin(field.annotation)
    if field.annotation is bool:
        return options | {"action": "store_true"}
    if container is dict:
        return options | {"action": _KeyValue, "nargs": "+", "metavar": "KEY=VALUE"}
    if container is list:
        return options | {"action": "extend", "nargs": "+", "metavar": name.split("_")[-1].upper()}
    plain_type = (typing.get_args(field.annotation) or [field.annotation])[0]
    return options | {"metavar": _PLACEHOLDERS.get(plain_type, name.split("_")[-1].upper())}


class _KeyValue(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option: str | None = None,
    ) -> None:
        pairs = getattr(namespace, self.dest, {})
        for pair in values:
            key, equals, value = pair.partition("=")
            if not equals:
                parser.error(f"{option} takes KEY=VALUE, not {pair!r}")
            with suppress(ValueError):
                value = json.loads(value.lower() if value.lower() in ("true", "false") else value)
            pairs[key] = value
        setattr(namespace, self.dest, pairs)
