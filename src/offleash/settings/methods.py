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
    """For expdis"""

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
    )
    student_recipe: Recipe | None = about(
        "The recipe of the student's RL, such as jolt-plus. Default: the explorers', without novelty."
    )
    no_filter: bool = about("Fine-tune on the explorers' rollouts as they come, wrong ones too.", False)
    filter_rule: Annotated[list[str | Callable[..., Any]], Several] = about(
        "FILE.py:FUNCTION, called like a reward. Only rollouts that it scores above 0 are fine-tuned on.", []
    )


class FineTuningSettings(Settings):
    """For the fine-tuning of expdis and swift"""

    finetune_limit: int = about("Rollouts to fine-tune on in a round, at most.", 500, ge=1)
    finetune_epochs: int = about("Passes over those rollouts. Each counts as one of --steps.", 2, ge=1)
    finetune_batch: int = about("Rollouts in an optimiser step of fine-tuning.", 8, ge=1)
    finetune_lr_factor: float = about("Fine-tuning's learning rate, as a multiple of --lr.", 5.0, ge=0)


class SwiftSettings(Settings):
    """For swift"""

    sampling_share: float = about(
        "The share of the steps, fine-tuning apart, that sample the starting "
        "model. The rest recover accuracy.",
        0.25,
        gt=0,
        le=1,
    )
    unlikelihood: float = about("Weight of the loss on markers where a flagged span starts.", 1.0, ge=0)
    recovery: Annotated[Literal["gspo", "opd"], Name] = about(
        "How accuracy is won back: gspo, or opd, which distils the starting model.", "gspo"
    )
    recovery_penalty: float = about(
        "The largest share of a correct answer's reward that overthinking can cost in recovery.",
        0.5,
        ge=0,
        le=1,
    )


class DiscriminatorSettings(Settings):
    """For varl, and --reward discriminator"""

    discriminator: str | None = about(
        "A Hugging Face model, or `policy` for a copy of --model. Default: "
        "sentence-transformers/all-MiniLM-L6-v2, and `policy` for a lab task."
    )
    demonstrations: Any = about("A file of human replies for the discriminator. Default: the problems' own.")
    features: str | Callable[..., Any] | None = about(
        "What the discriminator sees of a reply: text, edit, files, summary or "
        "FILE.py:FUNCTION. Default: by the task."
    )
    summariser: Annotated[Any, ModelOrEndpoint] = about(
        "The model or endpoint that writes --features summary. Default: --judge, or else --model."
    )
    discriminator_adds: bool = about(
        "Add the discriminator's probability to every reward, in place of scaling a correct answer's.", False
    )
    discriminator_warmup: int | None = about(
        "Steps in which only the discriminator learns. Default: a quarter of the steps, and 20 at most.", ge=0
    )
    discriminator_gate: float = about("It learns only while its accuracy is below this.", 0.8, ge=0, le=1)
    discriminator_lr: float = about("Its learning rate.", 5e-5, ge=0)
    discriminator_steps: int = about("Its optimiser steps in one step of the run.", 2, ge=1, le=1000)
    discriminator_batch: int = about("Texts in each, half of them demonstrations.", 32, ge=2, le=100_000)
    queue_size: int = about(
        "How many of the latest passing outputs it keeps to learn from.", 256, ge=1, le=1_000_000
    )
    reservoir_size: int = about(
        "How many more it keeps, as an even sample of the whole run.", 2048, ge=1, le=1_000_000
    )


class MarkerSettings(Settings):
    """Markers of overthinking"""

    markers: Any = about(
        "A file of words of doubt, such as 'wait', one a line. Default: a published "
        "pool; swift also mines its own."
    )

    @model_validator(mode="after")
    def _file_or_list(self) -> Self:
        if not isinstance(self.markers, str | os.PathLike | list | tuple | None):
            raise ValueError(f"--markers cannot be {self.markers!r}. Give a file, or a list of words.")
        return self


class OverthinkingSettings(Settings):
    """Overthinking"""

    pattern: Annotated[list[str | Callable[..., Any]], Several] = about(
        "A further pattern of overthinking: NAME=REGEX or FILE.py:FUNCTION.", []
    )
    max_accuracy_loss: float | None = about(
        "Keep the evaluated step with the fewest tokens whose pass@1 fell by at most this many points.",
        ge=0,
        le=100,
    )


class TeacherSettings(Settings):
    """For opd, opsd, jolt and jolt-plus"""

    teacher: Any = about("For opd: the model to distil. It must have the student's vocabulary.")
    privileged: Annotated[list[str], Several] = about(
        "What only the teacher is told: answer, solution, sibling, attempts, verifier, or a template such as "
        "'Hint: {hint}'. Default: by the problems.",
        [],
    )
    max_privileged_tokens: int = about("A longer --privileged context loses its middle.", 2048, ge=16)
    distill_weight: float | None = about(
        "β_S, the weight of distillation on the student's tokens. Default: 0.1 "
        "for jolt and jolt-plus, else 1.",
        ge=0,
    )
    teacher_kl: float | None = about(
        "β_T, the weight that keeps JOLT's teacher near its student. Default: 0.001.", ge=0
    )
    cosine_every: int | None = about(
        "Every N steps, measure how well distillation points along the reward's gradient.", ge=1
    )
