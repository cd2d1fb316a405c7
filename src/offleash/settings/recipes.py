"""The groups of settings that several methods share. A method's own are kept with the method."""

import os
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import model_validator

from offleash.settings.base import RecipeChoice, Settings, Several, about
from offleash.settings.problems import LengthSettings


class RecipeSettings(LengthSettings):
    """What every recipe may read."""

    heading = "Training"
    recipe: RecipeChoice = about("The name of a recipe, or FILE.py:FUNCTION.", "auto")
    steps: int = about(
        "Steps in all, each with a batch of rollouts. A larger number extends a run.",
        100,
        ge=1,
        on_change="allow",
        common=True,
    )
    prompts_per_step: int = about("Problems in a step.", 8, ge=1, le=100_000, common=True)
    group_size: int = about("Rollouts for each problem.", 8, ge=1, le=100_000, common=True)
    kl: float | None = about(
        "Weight of the KL to the starting model. Default: 0 unless the recipe has its own.", ge=0
    )
    sft_steps: int = about("Spend the first N of --steps on imitating the problems' demonstrations.", 0, ge=0)
    reward: Annotated[list[Any], Several] = about(
        "A further reward: NAME or FILE.py:FUNCTION, with an optional =WEIGHT.", [], common=True
    )

    @property
    def recipe_name(self) -> str:
        return getattr(self.recipe, "__name__", str(self.recipe).rpartition(":")[2])


class UpperClipSettings(RecipeSettings):
    """A recipe that reads a clip gives it a value under its `defaults`."""

    clip_high: float = about(
        "How far the probability ratio may rise above 1. Default: the recipe's.", gt=0, warn_if_unused=True
    )


class ClipSettings(UpperClipSettings):
    clip_low: float = about(
        "How far the probability ratio may fall below 1. Default: the recipe's.",
        gt=0,
        le=1,
        warn_if_unused=True,
    )


class HardProblemSettings(Settings):
    """For getting more out of the problems that are seldom solved, in any recipe that compares rewards."""

    heading = "Hard problems"
    adaptive_sampling: bool = about(
        "Sample --group-size at a time, up to four times, until a problem has two successes and two failures.",
        False,
    )
    adaptive_subset: int | None = about(
        "Rollouts of a problem that --adaptive-sampling trains on. Default: half of --group-size, and 4 at least.",
        ge=2,
    )
    hints: bool = about(
        "Try a problem that no rollout solves again, from ever longer starts of its worked solution.", False
    )

    @model_validator(mode="after")
    def _subset_needs_adaptive_sampling(self) -> Self:
        if self.adaptive_subset and not self.adaptive_sampling:
            raise ValueError("--adaptive-subset is for --adaptive-sampling. Add that, or leave it out.")
        return self


class FineTuningSettings(Settings):
    """For a recipe that fine-tunes on its own filtered rollouts."""

    finetune_limit: int = about("Rollouts to fine-tune on in a round, at most.", 500, ge=1)
    finetune_epochs: int = about("Passes over those rollouts. Each counts as one of --steps.", 2, ge=1)
    finetune_batch: int = about(
        "Rollouts in an optimiser step of fine-tuning, unless the recipe has its own.",
        8,
        ge=1,
        keep_stored=True,
    )
    finetune_lr_factor: float = about("Fine-tuning's learning rate, as a multiple of --lr.", 5.0, ge=0)


class MarkerSettings(Settings):
    """Markers are the words of doubt that overthinking begins with."""

    heading = "Overthinking"
    markers: Any = about(
        "A file of words of doubt, such as 'wait', one a line. Default: a published "
        "pool, unless the recipe mines its own.",
        metavar="FILE",
    )

    @model_validator(mode="after")
    def _file_or_list(self) -> Self:
        if not isinstance(self.markers, str | os.PathLike | list | tuple | None):
            raise ValueError(f"--markers cannot be {self.markers!r}. Give a file, or a list of words.")
        return self


class OverthinkingSettings(MarkerSettings, LengthSettings):
    """For whatever detects overthinking in training."""

    pattern: Annotated[list[str | Callable[..., Any]], Several] = about(
        "A further pattern of overthinking: NAME=REGEX or FILE.py:FUNCTION.", []
    )
