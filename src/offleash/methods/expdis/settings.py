"""The settings of `offleash train expdis`."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import NonNegativeFloat

from offleash.settings import ClipSettings, FineTuningSettings
from offleash.settings.base import Name, RecipeChoice, Several, about


class ExpDisSettings(ClipSettings, FineTuningSettings):
    rounds: int | None = about(
        "Rounds of exploring, fine-tuning and the student's RL. Default: 4, or fewer if --steps is small.",
        ge=1,
        le=1000,
    )
    explorers: int | None = about(
        "Explorers in each round. Default: 3, or fewer if --steps is small.", ge=1, le=100
    )
    explorer_share: float = about(
        "The explorers' share of the RL steps. 1 leaves the student none.", 2 / 3, gt=0, le=1
    )
    explorer_lr_factor: float = about("The explorers' learning rate, as a multiple of --lr.", 5.0, ge=0)
    novelty: Annotated[Literal["rnd", "knn", "elliptical"], Name] = about(
        "How the explorers' novelty is measured: rnd, knn or elliptical.", "rnd"
    )
    novelty_weight: Annotated[list[NonNegativeFloat], Several] = about(
        "The weight λ of novelty: one, or one for each round. Default: from 0.75 down "
        "to 0.25, or 0.5 in a single round.",
        [],
        metavar="X",
    )
    student_recipe: RecipeChoice | None = about(
        "The recipe of the student's RL, such as jolt-plus. Default: the explorers', without novelty."
    )
    no_filter: bool = about("Fine-tune on the explorers' rollouts as they come, wrong ones too.", False)
    filter_rule: Annotated[list[str | Callable[..., Any]], Several] = about(
        "FILE.py:FUNCTION, called like a reward. Only rollouts that it scores above 0 are fine-tuned on.",
        [],
        metavar="FUNCTION",
    )
