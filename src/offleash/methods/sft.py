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


def sft(settings: RecipeSettings) -> list[Stage]:
    return [with_kl_penalty(_imitation("sft"), settings.kl)]


def _imitation(name: str) -> Stage:
    def collect(step: Step) -> list[Group]:
        return step.demonstrations(step.next_problems())

    return Stage(name, imitate, collect, needs_demonstrations=True, rewarded=False)


def imitate(groups: Sequence[Group]) -> list[Term]:
    return [Term(rollout, LogLikelihood(), weight=1, size=rollout.length) for (rollout,) in groups]


METHOD = Method(
    recipes=[
        Recipe("sft", "Supervised fine-tuning on demonstrations.", RecipeSettings, sft, defaults={"lr": 2e-5})
    ]
)


def after_sft(recipe: Callable[[int], list[Stage]], settings: TrainSettings, steps: int) -> list[Stage]:
    """Put sft before the recipe, which gets the remaining steps, and the fine-tuned model as its KL reference.

    This warm start is for a model that cannot yet do the task at all.
    """
    if settings.recipe == "sft":
        raise OffleashError("--sft-steps is for the other recipes. Leave it out.")
    if settings.sft_steps >= steps:
        raise OffleashError(
            f"--sft-steps count among --steps. Give --steps {settings.sft_steps + 1} or more."
        )
    first = replace(
        _imitation("warm start"),
        steps=settings.sft_steps,
        lr_factor=settings.sft_lr_factor,
        evaluated=True,
        becomes_reference=True,
    )
    return [
        first,
        *(replace(stage, start=stage.start or first.name) for stage in recipe(steps - first.steps)),
    ]
