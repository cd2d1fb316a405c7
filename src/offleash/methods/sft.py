"""Supervised fine-tuning takes the cross-entropy on each demonstration's tokens, and none on its prompt's."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from offleash.engine.terms import LogLikelihood, Term
from offleash.errors import OffleashError
from offleash.methods.base import Method, Recipe
from offleash.records.rollout import Group
from offleash.settings import RecipeSettings, TrainSettings
from offleash.training.kl_penalty import with_kl_penalty
from offleash.training.stage import Stage, Step

_DEFAULT_LR = 2e-5


def sft(settings: RecipeSettings) -> list[Stage]:
    def collect(step: Step) -> list[Group]:
        return step.demonstrations(step.next_problems())

    return [
        with_kl_penalty(
            Stage("sft", imitate, collect, default_lr=_DEFAULT_LR, needs_demonstrations=True, rewarded=False),
            settings.kl,
        )
    ]


def imitate(groups: Sequence[Group]) -> list[Term]:
    return [Term(rollout, LogLikelihood(), weight=1, size=rollout.length) for (rollout,) in groups]


METHOD = Method(
    recipes=[
        Recipe(
            "sft",
            "Supervised fine-tuning on demonstrations.",
            RecipeSettings,
            sft,
            defaults={"lr": _DEFAULT_LR},
        )
    ]
)


def after_sft(recipe: Callable[[TrainSettings], list[Stage]], settings: TrainSettings) -> list[Stage]:
    """Put sft before the recipe, which then starts from the fine-tuned model and has it as its KL reference.

    This warm start is for a model that cannot yet do the task at all.
    """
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
