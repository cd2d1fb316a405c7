"""One short file for each method. A recipe turns the run's settings into stages for the loop."""

from collections.abc import Callable

from offleash.errors import OffleashError
from offleash.recipes.cispo import cispo
from offleash.recipes.dapo import dapo
from offleash.recipes.dr_grpo import dr_grpo
from offleash.recipes.expdis import expdis
from offleash.recipes.grpo import grpo
from offleash.recipes.gspo import gspo
from offleash.recipes.sft import sft
from offleash.settings import ExpDisSettings, Settings, TrainSettings, flag
from offleash.training.stage import Stage

RECIPES: dict[str, Callable[[TrainSettings], list[Stage]]] = {
    "grpo": grpo,
    "dr-grpo": dr_grpo,
    "dapo": dapo,
    "gspo": gspo,
    "cispo": cispo,
    "sft": sft,
    "expdis": expdis,
}
_OWN_SETTINGS: dict[str, type[Settings]] = {"expdis": ExpDisSettings}


def stages_for(settings: TrainSettings) -> list[Stage]:
    if settings.recipe not in RECIPES:
        raise OffleashError(f"There is no recipe {settings.recipe!r}. Choose from {', '.join(RECIPES)}.")
    for owner, own in _OWN_SETTINGS.items():
        for name, field in own.model_fields.items():
            if owner != settings.recipe and getattr(settings, name) != field.default:
                raise OffleashError(f"{flag(name)} is for {owner}, not {settings.recipe}. Leave it out.")
    return RECIPES[settings.recipe](settings)
