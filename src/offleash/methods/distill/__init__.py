"""Recipes that learn from a teacher's log-probabilities on the student's own tokens.

On-policy distillation learns from another model (`opd`) or from the student with context (`opsd`). JOLT also trains
the teacher, SDPO matches the top tokens of a moving average of the student, and `check-teacher` trains nothing.
"""

from functools import partial

from offleash.methods.base import Method, Recipe
from offleash.methods.distill import verdict
from offleash.methods.distill.check import check_teacher
from offleash.methods.distill.jolt import jolt
from offleash.methods.distill.opd import opd, opsd
from offleash.methods.distill.report import teacher_section, teacher_summary
from offleash.methods.distill.sdpo import DIVERGENCE, JensenShannon, sdpo
from offleash.methods.distill.settings import DistillSettings, JoltSettings, OpdSettings, SdpoSettings
from offleash.reports.terminal import ProgressColumn

_LR = {"lr": 2e-6}
_OPD, _JOLT = _LR | {"distill_weight": 1.0}, _LR | {"distill_weight": 0.1}
_SIGNED = {"sign_from_reward": True}
_jolt_plus = partial(jolt, rewards_student=True)

METHOD = Method(
    recipes=[
        Recipe("opd", "On-policy distillation from another model.", OpdSettings, opd, defaults=_OPD),
        Recipe(
            "opsd",
            "Self-distillation, from the model given a hint.",
            DistillSettings,
            opsd,
            defaults=_OPD | _SIGNED,
        ),
        Recipe("sdpo", "Self-distillation on a slow teacher's top tokens.", SdpoSettings, sdpo, defaults=_LR),
        Recipe("jolt", "Self-distillation that also trains the teacher.", JoltSettings, jolt, defaults=_JOLT),
        Recipe(
            "jolt-plus",
            "JOLT with a reward for the student too.",
            JoltSettings,
            _jolt_plus,
            defaults=_JOLT | _SIGNED,
        ),
        Recipe(
            verdict.STAGE,
            "Trains nothing, and says if JOLT is worth a trial.",
            JoltSettings,
            check_teacher,
            defaults={"steps": 8, "no_eval": True},
        ),
    ],
    losses=[JensenShannon],
    metrics=[
        "kl/student_to_teacher",
        "kl/teacher_to_student",
        "teacher/cosine",
        DIVERGENCE,
        verdict.STUDENT_TOKENS,
        verdict.SKIPPED,
    ],
    progress=[
        ProgressColumn("teacher", "teacher/accuracy", "4.0%"),
        ProgressColumn("KL", "kl/student_to_teacher", ".3f"),
        ProgressColumn("JS", DIVERGENCE, ".4f"),
        ProgressColumn("cosine", "teacher/cosine", "+.2f"),
    ],
    sections=[verdict.check_section, teacher_section],
    summaries=[teacher_summary, verdict.check_summary],
)
