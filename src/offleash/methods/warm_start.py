"""A warm start is a few steps of sft before any recipe, for a model that cannot yet do the task at all."""

from collections.abc import Callable
from dataclasses import replace

from offleash.errors import OffleashError
from offleash.methods.sft import sft
from offleash.settings import TrainSettings
from offleash.training.stage import Stage


def after_sft(recipe: Callable[[TrainSettings], list[Stage]], settings: TrainSettings) -> list[Stage]:
    """Put sft before the recipe, which then starts from the fine-tuned model and has it as its KL reference."""
    if settings.recipe == "sft":
        raise OffleashError("--sft-steps is for the other recipes. Leave it out.")
    if settings.sft_steps >= settings.steps:
        raise OffleashError(
            f"--sft-steps count among --steps. Give --steps {settings.sft_steps + 1} or more."
        )
    [plain] = sft(settings.model_copy(update={"kl": None}))
    first = replace(
        plain,
        name="warm start",
        steps=settings.sft_steps,
        lr_factor=settings.sft_lr_factor,
        evaluated=True,
        becomes_reference=True,
    )
    stages = recipe(
        settings.model_copy(update={"steps": settings.steps - settings.sft_steps, "sft_steps": 0})
    )
    return [first, *(replace(stage, start=stage.start or first.name) for stage in stages)]
