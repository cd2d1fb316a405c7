"""The settings of the recipes that learn from a teacher."""

from typing import Annotated, Any

from offleash.settings import RecipeSettings
from offleash.settings.base import Several, about


class TeacherSettings(RecipeSettings):
    privileged: Annotated[list[str], Several] = about(
        "What only the teacher is told: answer, solution, sibling (a correct rollout of the group), attempts (a "
        "summary of earlier ones), verifier (its code), or a template such as 'Hint: {hint}'. Default: the "
        "environment's choice, or else the first of solution, answer and sibling that the problems have.",
        [],
        metavar="CONTEXT",
        hides_columns=True,
    )
    max_privileged_tokens: int = about("A longer --privileged context loses its middle.", 2048, ge=16)


class SdpoSettings(TeacherSettings):
    distillation_topk: int = about(
        "SDPO matches this many of the teacher's likeliest tokens.", 100, ge=1, le=1000
    )
    teacher_update_rate: float = about(
        "After each step SDPO's teacher moves this share of the way to the student. 0 keeps the starting weights.",
        0.05,
        ge=0,
        le=1,
    )


class DistillSettings(TeacherSettings):
    distill_weight: float = about(
        "β_S, the weight of distillation on the student's tokens. Default: 0.1 for jolt and jolt-plus, else 1.",
        ge=0,
    )
    sign_from_reward: bool | None = about(
        "Let the student's advantage say which way a token moves, and the teacher only how far. "
        "Default: on in opsd and jolt-plus."
    )
    cosine_every: int | None = about(
        "Every N steps, log the cosine between the gradients of distillation and reward. Default: 10. 0 never does.",
        ge=0,
        on_change="allow",
    )


class OpdSettings(DistillSettings):
    teacher: Any = about(
        "The model to distil. It must have the student's vocabulary.", on_change="content", metavar="MODEL"
    )


class JoltSettings(DistillSettings):
    teacher_kl: float | None = about(
        "β_T, which keeps JOLT's teacher near its student. Default: 0.001, or 0.03 if it is told only the answer.",
        ge=0,
    )
