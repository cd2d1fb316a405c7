"""Listing the methods, and gathering what they declare into the tables that the commands use."""

from collections.abc import Collection, Iterable
from importlib import import_module
from itertools import chain
from typing import Any, TypeVar

from pydantic import create_model, model_validator

from offleash.engine.terms import Clipped, LogLikelihood, Loss, ReferenceKL
from offleash.methods.base import Method
from offleash.settings import Settings, TrainSettings

_MODULES = (
    "grpo",
    "dr_grpo",
    "dapo",
    "dapo_loss",
    "maxrl",
    "gspo",
    "cispo",
    "sft",
    "expdis",
    "distill",
    "swift",
    "varl",
    "length",
    "right_fields",
)
_Item = TypeVar("_Item")


def _by_name(items: Iterable[tuple[str, _Item]]) -> dict[str, _Item]:
    table: dict[str, _Item] = {}
    for name, item in items:
        if table.setdefault(name, item) is not item:
            raise TypeError(f"Two methods declare something called {name}. Rename one.")
    return table


METHODS: list[Method] = [import_module(f"offleash.methods.{name}").METHOD for name in _MODULES]
RECIPES = _by_name((recipe.name, recipe) for method in METHODS for recipe in method.recipes)
REWARDS = _by_name((reward.name, reward) for method in METHODS for reward in method.rewards)
METRICS = frozenset(name for method in METHODS for name in method.metrics)
PROGRESS_COLUMNS = [column for method in METHODS for column in method.progress]

_SHARED_LOSSES: list[type[Loss]] = [LogLikelihood, Clipped, ReferenceKL]
LOSSES = _by_name(
    (loss.__name__, loss) for loss in chain(_SHARED_LOSSES, *(method.losses for method in METHODS))
)
"""Rollout logs store these names, so a loss may move but must keep its name."""

SETTINGS_OF: dict[str, type[Settings]] = {
    **{name: recipe.settings for name, recipe in RECIPES.items()},
    **{f"--reward {name}": reward.settings for name, reward in REWARDS.items()},
}
"""Of each recipe and reward, under the words with which a user asks for it."""


def users_of(setting: str) -> list[str]:
    return [user for user, group in SETTINGS_OF.items() if setting in group.model_fields]


def _joined(groups: Collection[type[Settings]]) -> type[TrainSettings]:
    """Return `TrainSettings` with the fields of these groups added, and with their checks."""
    every: list[type[Settings]] = [TrainSettings, *groups]
    owners = _by_name(pair for group in every for pair in group.owners().items())
    fields: dict[str, Any] = {
        name: (owner.model_fields[name].annotation, owner.model_fields[name])
        for name, owner in owners.items()
        if name not in TrainSettings.model_fields
    }

    def check_groups(settings: TrainSettings) -> TrainSettings:
        for group in groups:
            group(**{name: value for name, value in settings.only(group) if value is not None})
        return settings

    checks: dict[str, Any] = {"check_groups": model_validator(mode="after")(check_groups)}
    return create_model(
        "AllSettings", __base__=TrainSettings, __module__=__name__, __validators__=checks, **fields
    )


AllSettings = _joined(dict.fromkeys(SETTINGS_OF.values()))
"""One flat class with every flag, TOML key and keyword argument of `train`."""
