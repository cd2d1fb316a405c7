"""One short file for each method. A recipe turns the run's settings into a stage for the loop."""

from collections.abc import Callable

from offleash.errors import OffleashError
from offleash.recipes.cispo import cispo
from offleash.recipes.dapo import dapo
from offleash.recipes.dr_grpo import dr_grpo
from offleash.recipes.grpo import grpo
from offleash.recipes.gspo import gspo
from offleash.recipes.sft import sft
from offleash.settings import TrainSettings
from offleash.training.stage import Stage

RECIPES: dict[str, Callable[[TrainSettings], Stage]] = {
    "grpo": grpo,
    "dr-grpo": dr_grpo,
    "dapo": dapo,
    "gspo": gspo,
    "cispo": cispo,
    "sft": sft,
}


def stage_for(settings: TrainSettings) -> Stage:
    recipe = RECIPES.get(settings.recipe.lower().replace("_", "-"))
    if recipe is None:
        raise OffleashError(f"There is no recipe {settings.recipe!r}. Choose from {', '.join(RECIPES)}.")
    return recipe(settings)
