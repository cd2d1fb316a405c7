"""One short file for each method. A recipe turns the run's settings into stages for the loop."""

from collections.abc import Callable
from functools import partial
from typing import Any

from offleash.errors import OffleashError
from offleash.recipes.cispo import cispo
from offleash.recipes.dapo import dapo
from offleash.recipes.distillation import opd, opsd
from offleash.recipes.dr_grpo import dr_grpo
from offleash.recipes.expdis import expdis
from offleash.recipes.grpo import grpo
from offleash.recipes.gspo import gspo
from offleash.recipes.jolt import jolt, jolt_plus
from offleash.recipes.own import own_recipe
from offleash.recipes.sft import sft
from offleash.recipes.swift import swift
from offleash.recipes.varl import varl
from offleash.recipes.warm_start import after_sft
from offleash.settings import (
    ExpDisSettings,
    FineTuningSettings,
    SwiftSettings,
    TeacherSettings,
    TrainSettings,
    flag,
)
from offleash.tasks.user_code import is_function, load
from offleash.training.stage import Stage

RECIPES: dict[str, Callable[[TrainSettings], list[Stage]]] = {
    "grpo": grpo,
    "dr-grpo": dr_grpo,
    "dapo": dapo,
    "gspo": gspo,
    "cispo": cispo,
    "sft": sft,
    "expdis": expdis,
    "opd": opd,
    "opsd": opsd,
    "jolt": jolt,
    "jolt-plus": jolt_plus,
    "swift": swift,
    "varl": varl,
}
# The recipes that take each of the settings that not all do.
_TAKEN_BY = {
    **dict.fromkeys(ExpDisSettings.model_fields, ("expdis",)),
    **dict.fromkeys(SwiftSettings.model_fields, ("swift",)),
    **dict.fromkeys(FineTuningSettings.model_fields, ("expdis", "swift")),
    **dict.fromkeys(TeacherSettings.model_fields, ("opd", "opsd", "jolt", "jolt-plus")),
    "teacher": ("opd",),
    "teacher_kl": ("jolt", "jolt-plus"),
}


def stages_for(settings: TrainSettings) -> list[Stage]:
    recipe, chosen = _recipe(settings.recipe), (settings.recipe, settings.student_recipe)
    for name, takers in _TAKEN_BY.items():
        given = getattr(settings, name) != TrainSettings.model_fields[name].default
        if given and not any(each in takers for each in chosen[: 1 if name == "student_recipe" else 2]):
            raise OffleashError(
                f"{flag(name)} is for {', '.join(takers)}, not {settings.recipe_name}. Leave it out."
            )
    if settings.sft_steps and settings.recipe == "sft":
        raise OffleashError("--sft-steps is for the other recipes. Leave it out.")
    if settings.student_recipe:
        recipe = partial(expdis, practice=_practice(settings))
    return after_sft(recipe, settings) if settings.sft_steps else recipe(settings)


def _recipe(choice: Any) -> Callable[[TrainSettings], list[Stage]]:
    if callable(choice) or is_function(choice):
        return partial(own_recipe, choice if callable(choice) else load(choice))
    if choice not in RECIPES:
        raise OffleashError(
            f"There is no recipe {choice!r}. Choose from {', '.join(RECIPES)}, or give FILE.py:FUNCTION."
        )
    return RECIPES[choice]


def _practice(settings: TrainSettings) -> Stage:
    stages = _recipe(settings.student_recipe)(settings)
    if len(stages) > 1 or stages[0].imitates:
        raise OffleashError(
            "--student-recipe must be of one stage, which samples. Give one such as jolt-plus."
        )
    return stages[0]
