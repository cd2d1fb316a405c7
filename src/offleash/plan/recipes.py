"""The recipe that the settings name is turned into stages here."""

from collections.abc import Mapping
from typing import Any

from offleash.errors import OffleashError
from offleash.methods.base import Recipe
from offleash.methods.hard_problems import for_hard_problems
from offleash.methods.masking import with_truncated_masked
from offleash.methods.registry import RECIPES
from offleash.methods.warm_start import after_sft
from offleash.plan.own_recipe import own_recipe
from offleash.settings import TrainSettings
from offleash.training.stage import Stage
from offleash.user_code.calling import is_function, load


def find_recipes(settings: TrainSettings) -> dict[str, Recipe]:
    """Return the run's recipe and any nested in it, by the setting that names each. This runs a user's file."""
    outer = _find(settings.recipe)
    nested = {name: _find(choice) for name in outer.nested if (choice := getattr(settings, name))}
    return {"recipe": outer, **nested}


def stages_for(settings: TrainSettings, recipes: Mapping[str, Recipe] | None = None) -> list[Stage]:
    """Return the run's stages, with any warm start first. Pass `recipes` if they have been found already."""
    inner = dict(recipes or find_recipes(settings))
    recipe = inner.pop("recipe")
    nested = {name: each.build(settings.only(each.settings)) for name, each in inner.items()}

    def build(settings: TrainSettings) -> list[Stage]:
        return recipe.build(settings.only(recipe.settings), **nested)

    stages = after_sft(build, settings) if settings.sft_steps else build(settings)
    if settings.mask_truncated_completions:
        stages = list(map(with_truncated_masked, stages))
    return [for_hard_problems(stage, settings) for stage in stages]


def _find(choice: Any) -> Recipe:
    """Return a built-in recipe by its name, or a user's own."""
    if _is_own(choice):
        return own_recipe(choice if callable(choice) else load(choice))
    if choice not in RECIPES:
        raise OffleashError(
            f"There is no recipe {choice!r}. Choose from {', '.join(RECIPES)}, or give FILE.py:FUNCTION."
        )
    return RECIPES[choice]


def has_own_recipe(settings: TrainSettings) -> bool:
    """Return whether the run's recipe, or one nested in it, is a user's. No file is run to find out."""
    if _is_own(settings.recipe):
        return True
    return any(_is_own(getattr(settings, name)) for name in _find(settings.recipe).nested)


def _is_own(choice: Any) -> bool:
    return callable(choice) or (isinstance(choice, str) and is_function(choice))
