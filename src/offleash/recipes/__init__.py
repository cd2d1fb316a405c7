"""One short file for each method. A recipe turns the run's settings into stages for the loop."""

from collections.abc import Callable

from offleash.errors import OffleashError
from offleash.recipes.cispo import cispo
from offleash.recipes.dapo import dapo
from offleash.recipes.distillation import opd, opsd
from offleash.recipes.dr_grpo import dr_grpo
from offleash.recipes.expdis import expdis
from offleash.recipes.grpo import grpo
from offleash.recipes.gspo import gspo
from offleash.recipes.jolt import jolt, jolt_plus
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
    **dict.fromkeys(("sft_steps", "sft_lr_factor"), tuple(name for name in RECIPES if name != "sft")),
    "teacher": ("opd",),
    "teacher_kl": ("jolt", "jolt-plus"),
}


def stages_for(settings: TrainSettings) -> list[Stage]:
    if settings.recipe not in RECIPES:
        raise OffleashError(f"There is no recipe {settings.recipe!r}. Choose from {', '.join(RECIPES)}.")
    for name, takers in _TAKEN_BY.items():
        if (
            settings.recipe not in takers
            and getattr(settings, name) != TrainSettings.model_fields[name].default
        ):
            raise OffleashError(
                f"{flag(name)} is for {', '.join(takers)}, not {settings.recipe}. Leave it out."
            )
    recipe = RECIPES[settings.recipe]
    return after_sft(recipe, settings) if settings.sft_steps else recipe(settings)
