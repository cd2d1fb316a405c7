"""Deriving flags and their help from the settings."""

import argparse
import json
import typing
from collections import defaultdict
from contextlib import suppress
from typing import Any

from offleash.methods.registry import users_of
from offleash.settings import Settings, flag

_METAVARS: dict[Any, str] = {int: "N", float: "X"}
_FIRST_HEADINGS = ("Training", "Sampling", "Tracing", "Planting", "Model and machine", "Problems", "Prompts")


def add_settings(parser: argparse.ArgumentParser, kind: type[Settings]) -> None:
    """Add a flag for each setting, under its group's heading. pydantic parses the values."""
    parser.add_argument(
        "--config",
        action=StoreOnce,
        metavar="FILE.toml",
        help="A TOML file whose keys are these flags' names. Flags override it.",
    )
    by_heading = defaultdict[str, list[str]](list, {heading: [] for heading in _FIRST_HEADINGS})
    for name, owner in kind.owners().items():
        if name != "recipe":
            by_heading[vars(owner).get("heading") or f"For {', '.join(users_of(name))}"].append(name)
    # The methods' own flags come last.
    for heading in sorted(by_heading, key=lambda heading: heading.startswith("For ")):
        group = parser.add_argument_group(heading)
        for name in by_heading[heading]:
            add_flag(group, kind, name)


def add_flag(group: argparse._ArgumentGroup, kind: type[Settings], name: str, hidden: bool = False) -> None:
    spellings = [flag(name), "--behaviour"] if name == "behavior" else [flag(name)]
    options = _flag_options(kind, name)
    if hidden:
        options["help"] = argparse.SUPPRESS
    group.add_argument(*spellings, **options)


def help_of(kind: type[Settings], name: str) -> str:
    field = kind.model_fields[name]
    default = f"{field.default:.3g}" if isinstance(field.default, float) else field.default
    has_default = field.default not in (None, "", [], {}) and field.annotation is not bool
    return (f"{field.description}" + f" Default: {default}." * has_default).replace("%", "%%")


def _flag_options(kind: type[Settings], name: str) -> dict[str, Any]:
    field = kind.model_fields[name]
    options: dict[str, Any] = {"help": help_of(kind, name)}
    metavar = kind.trait(name, "metavar") or name.split("_")[-1].upper()
    container = typing.get_origin(field.annotation)
    if field.annotation is bool:
        return options | {"action": "store_true"}
    if field.annotation == bool | None:
        return options | {"action": argparse.BooleanOptionalAction}
    if container is dict:
        return options | {"action": _KeyValue, "nargs": "+", "metavar": "KEY=VALUE"}
    if container is list or name == "data":
        return options | {"action": "extend", "nargs": "+", "metavar": metavar}
    plain_type = (typing.get_args(field.annotation) or [field.annotation])[0]
    return options | {"action": StoreOnce, "metavar": _METAVARS.get(plain_type, metavar)}


class StoreOnce(argparse.Action):
    """A flag with one value refuses a second, which would drop the first. Only a number may be overridden."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option: str | None = None,
    ) -> None:
        earlier = getattr(namespace, self.dest, None)
        if earlier not in (None, values) and self.metavar not in _METAVARS.values():
            # The values are not repeated here, since an address may hold a key.
            parser.error(f"{option} takes one value, and was given two. Give it once")
        setattr(namespace, self.dest, values)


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
