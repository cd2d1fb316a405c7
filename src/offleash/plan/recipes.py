"""Turns the recipe that the settings name into stages.

A user's own recipe is checked, so that its mistakes are named before the loop trips over them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from offleash.engine.terms import Loss, Term
from offleash.errors import OffleashError
from offleash.methods.adaptive import with_adaptive_sampling
from offleash.methods.base import Recipe
from offleash.methods.hints.stage import with_hints
from offleash.methods.registry import RECIPES, AllSettings
from offleash.methods.sft import after_sft
from offleash.records.rollout import Group
from offleash.settings import Settings, TrainSettings
from offleash.training.kl_penalty import with_kl_in_reward, with_kl_penalty
from offleash.training.stage import Stage
from offleash.user_code.calling import is_function, load, name_of, running


def find_recipes(settings: TrainSettings) -> dict[str, Recipe]:
    """Return the run's recipe and any nested in it, by the setting that names each. This runs a user's file."""
    outer = _find(settings.recipe)
    nested = {name: _find(choice) for name in outer.nested if (choice := getattr(settings, name))}
    return {"recipe": outer, **nested}


def stages_for(
    settings: TrainSettings, steps: int | None = None, recipes: Mapping[str, Recipe] | None = None
) -> list[Stage]:
    """Lay the run's stages over its steps or that many, any warm start first. Pass `recipes` if they are found."""
    inner = dict(recipes or find_recipes(settings))
    outer, steps = inner.pop("recipe"), steps or settings.steps
    nested = {name: each.build(_seen_by(each, settings, steps=steps)) for name, each in inner.items()}

    def build(own_steps: int) -> list[Stage]:
        return outer.build(_seen_by(outer, settings, steps=own_steps, sft_steps=0), **nested)

    stages = after_sft(build, settings, steps) if settings.sft_steps else build(steps)
    if settings.mask_truncated_completions:
        stages = list(map(with_truncated_masked, stages))
    return [with_kl_in_reward(for_hard_problems(stage, settings), settings.kl_in_reward) for stage in stages]


def _seen_by(recipe: Recipe, settings: TrainSettings, **its_share: int) -> Settings:
    """Return the recipe's own group of the settings, with its own default wherever the run leaves one open."""
    decided = {name: value for name, value in settings if value is not None}
    values = {**recipe.defaults, **decided, **its_share}
    return recipe.settings.model_construct(
        **{name: values[name] for name in recipe.settings.model_fields if name in values}
    )


def _find(choice: Any) -> Recipe:
    if _is_own(choice):
        return own_recipe(choice if callable(choice) else load(choice))
    if choice == "auto":
        raise OffleashError(
            f"auto chooses for a run of `offleash train`. Here, give one of {', '.join(RECIPES)}."
        )
    if choice not in RECIPES:
        raise OffleashError(
            f"There is no recipe {choice!r}. Choose from auto, {', '.join(RECIPES)}, or give FILE.py:FUNCTION."
        )
    return RECIPES[choice]


def has_own_recipe(settings: TrainSettings) -> bool:
    """Return whether the run's recipe, or one nested in it, is a user's. No file is run to find out."""
    if _is_own(settings.recipe):
        return True
    return any(_is_own(getattr(settings, name)) for name in _find(settings.recipe).nested)


def _is_own(choice: Any) -> bool:
    return callable(choice) or (isinstance(choice, str) and is_function(choice))


def own_recipe(function: Callable[..., Any]) -> Recipe:
    """Wrap a user's function as a recipe. It gets all settings, flat, and may read any of them at any time."""
    return Recipe(name_of(function), "", AllSettings, partial(_stages, function))


def _stages(function: Callable[..., Any], settings: TrainSettings) -> list[Stage]:
    with running(f"The recipe {name_of(function)}", "Fix it."):
        made = function(settings)
    stages = [made] if isinstance(made, Stage) else made
    if not (isinstance(stages, list | tuple) and stages and all(isinstance(each, Stage) for each in stages)):
        raise OffleashError(f"The recipe {name_of(function)} must return a Stage, or a list of them.")
    names = [stage.name for stage in stages]
    for place, stage in enumerate(stages):
        if names.count(stage.name) > 1 or stage.start not in (None, *names[:place]):
            raise OffleashError(
                f"Give the stage {stage.name} a name of its own, and an earlier stage as its `start`."
            )
    earlier = [stage.steps for stage in stages[:-1]]
    if min(earlier, default=1) < 1 or sum(earlier) >= settings.steps:
        raise OffleashError("Give each stage but the last its `steps`, and --steps more than their sum.")
    return [
        with_kl_penalty(replace(stage, objective=partial(_checked, stage)), settings.kl) for stage in stages
    ]


def _checked(stage: Stage, groups: Sequence[Group]) -> list[Term]:
    with running(f"The objective of {stage.name}", "It must return a Term for each rollout to train on."):
        return [_plain(term) for term in stage.objective(groups)]


def _plain(term: Term) -> Term:
    """Return the term with Python's own numbers, which the log can hold."""
    if not (isinstance(term, Term) and isinstance(term.loss, Loss)):
        raise TypeError(f"{str(term)[:60]} is no Term with a loss such as LogLikelihood()")
    given: Any = term.weight
    each = hasattr(given, "__len__")
    weights = tuple(map(float, given if each else [given]))
    if not all(map(math.isfinite, (*weights, term.size))) or (each and len(weights) != term.rollout.length):
        raise ValueError("a weight is a finite number, or one for each of the rollout's own tokens")
    return replace(term, weight=weights if each else weights[0], size=float(term.size))


def with_truncated_masked(stage: Stage) -> Stage:
    """Return the stage with no weight on a truncated rollout. It still counts in its group's baseline."""

    def objective(groups: Sequence[Group]) -> list[Term]:
        return [
            replace(term, weight=0.0) if term.rollout.truncated else term for term in stage.objective(groups)
        ]

    return replace(stage, objective=objective)


def for_hard_problems(stage: Stage, settings: TrainSettings) -> Stage:
    if stage.rewarded and settings.adaptive_sampling:
        stage = with_adaptive_sampling(stage, settings.group_size, settings.adaptive_subset)
    if stage.rewarded and settings.hints:
        stage = with_hints(stage)
    return stage
