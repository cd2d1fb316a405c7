"""Settings that belong to some recipes only."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    NonNegativeFloat,
)

from offleash.settings.base import Name, Settings, Several, about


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
    no_filter: bool = about("Fine-tune on the explorers' rollouts as they come, wrong ones too.", False)
    filter_rule: Annotated[list[str | Callable[..., Any]], Several] = about(
        "FILE.py:FUNCTION, called like a reward. Only what it scores above 0 is kept.", []
    )
    finetune_limit: int = about("Rollouts to fine-tune on in a round, at most.", 500, ge=1)
    finetune_epochs: int = about("Each counts as one of --steps.", 2, ge=1)
    finetune_batch: int = about("Rollouts in an optimiser step of fine-tuning.", 8, ge=1)
    finetune_lr_factor: float = about("Fine-tuning's learning rate, as a multiple of --lr.", 5.0, ge=0)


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
