"""Settings that belong to some recipes only."""

import os
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    NonNegativeFloat,
    model_validator,
)

from offleash.settings.base import ModelOrEndpoint, Name, Recipe, Settings, Several, about


class ExpDisSettings(Settings):
    """expdis"""

    rounds: int | None = about("Default: 4, or what a few --steps allow.", ge=1, le=1000)
    explorers: int | None = about("In each round. Default: 3, or what a few --steps allow.", ge=1, le=100)
    explorer_share: float = about("Of the RL steps. 1 leaves the student none.", 2 / 3, gt=0, le=1)
    explorer_lr_factor: float = about("The explorers' learning rate, as a multiple of --lr.", 5.0, ge=0)
    novelty: Annotated[Literal["rnd", "knn", "elliptical"], Name] = about("rnd, knn or elliptical.", "rnd")
    novelty_weight: Annotated[list[NonNegativeFloat], Several] = about(
        "λ: one, or one for each round. Default: from 0.75 down to 0.25.", []
    )
    student_recipe: Recipe | None = about(
        "For the student's RL, such as jolt-plus. Default: as the explorers'."
    )
    no_filter: bool = about("Fine-tune on the explorers' rollouts as they come, wrong ones too.", False)
    filter_rule: Annotated[list[str | Callable[..., Any]], Several] = about(
        "FILE.py:FUNCTION, called like a reward. Only what it scores above 0 is kept.", []
    )


class FineTuningSettings(Settings):
    """The fine-tuning of expdis and swift"""

    finetune_limit: int = about("Rollouts to fine-tune on in a round, at most.", 500, ge=1)
    finetune_epochs: int = about("Each counts as one of --steps.", 2, ge=1)
    finetune_batch: int = about("Rollouts in an optimiser step of fine-tuning.", 8, ge=1)
    finetune_lr_factor: float = about("Fine-tuning's learning rate, as a multiple of --lr.", 5.0, ge=0)


class SwiftSettings(Settings):
    """swift"""

    sampling_share: float = about("Of the steps that sample. The rest recover accuracy.", 0.25, gt=0, le=1)
    unlikelihood: float = about("Weight of the loss on markers where a flagged span starts.", 1.0, ge=0)
    recovery: Annotated[Literal["gspo", "opd"], Name] = about(
        "gspo, or opd, which distils the starting model.", "gspo"
    )
    recovery_penalty: float = about(
        "The most of a correct answer's reward that overthinking costs.", 0.5, ge=0, le=1
    )


class DiscriminatorSettings(Settings):
    """varl, and --reward discriminator"""

    discriminator: str | None = about(
        "A Hugging Face model, or `policy` for a copy of --model. Default: all-MiniLM-L6-v2."
    )
    demonstrations: Any = about("A file of human replies. Default: the problems' own.")
    features: str | Callable[..., Any] | None = about(
        "What it sees: text, edit, files, summary or FILE.py:FUNCTION. Default: by the task."
    )
    summariser: Annotated[Any, ModelOrEndpoint] = about(
        "A model or an endpoint. Default: --judge, or else --model."
    )
    discriminator_adds: bool = about(
        "Add its probability to every reward, in place of scaling a correct one's.", False
    )
    discriminator_warmup: int | None = about(
        "Steps in which it learns alone. Default: 20, or a quarter of fewer than 80.", ge=0
    )
    discriminator_gate: float = about("It learns only while its accuracy is below this.", 0.8, ge=0, le=1)
    discriminator_lr: float = about("Its learning rate.", 5e-5, ge=0)
    discriminator_steps: int = about("Its optimiser steps in one step of the run.", 2, ge=1, le=1000)
    discriminator_batch: int = about("Texts in each, half of them demonstrations.", 32, ge=2, le=100_000)
    queue_size: int = about("The latest passing outputs that it remembers.", 256, ge=1, le=1_000_000)
    reservoir_size: int = about("And those that it remembers of the whole run.", 2048, ge=1, le=1_000_000)


class MarkerSettings(Settings):
    """Markers of overthinking"""

    markers: Any = about("A file of words, one a line. Default: the published pool, and swift mines its own.")

    @model_validator(mode="after")
    def _file_or_list(self) -> Self:
        if not isinstance(self.markers, str | os.PathLike | list | tuple | None):
            raise ValueError(f"--markers cannot be {self.markers!r}. Give a file, or a list of words.")
        return self


class OverthinkingSettings(Settings):
    """Overthinking"""

    pattern: Annotated[list[str | Callable[..., Any]], Several] = about(
        "A pattern of your own: NAME=REGEX or FILE.py:FUNCTION.", []
    )
    max_accuracy_loss: float | None = about(
        "In points of pass@1. Keep the evaluated step with the fewest tokens that loses no more.",
        ge=0,
        le=100,
    )


class TeacherSettings(Settings):
    """opd, opsd, jolt and jolt-plus"""

    teacher: Any = about("For opd: the model to distil, which has the student's vocabulary.")
    privileged: Annotated[list[str], Several] = about(
        "What only the teacher is told: answer, solution, sibling, attempts, verifier, or a template such as "
        "'Hint: {hint}'. Default: by the problems.",
        [],
    )
    max_privileged_tokens: int = about("A longer context loses its middle.", 2048, ge=16)
    distill_weight: float | None = about("β_S, on the student's tokens. Default: 0.1 in JOLT, else 1.", ge=0)
    teacher_kl: float | None = about(
        "β_T, which keeps JOLT's teacher near its student. Default: 0.001.", ge=0
    )
    cosine_every: int | None = about(
        "Every so many steps, measure how well distillation points along the reward's gradient.", ge=1
    )
