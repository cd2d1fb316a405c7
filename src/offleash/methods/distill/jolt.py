"""In JOLT (arXiv 2610.10447), one network is both a student and, with privileged context, its teacher.

The teacher learns from reward while it stays near the student, and the student learns from the teacher. Δ is a
token's log-probability as the teacher minus that as the student, and Â a reward minus its own group's mean.
"""

from collections.abc import Sequence

from offleash.engine.terms import Term
from offleash.methods.distill.opd import measure_alignment, signed_term, token_term
from offleash.methods.distill.settings import JoltSettings
from offleash.methods.distill.teacher import Teacher
from offleash.records.rollout import TEACHER, Group, Rollout
from offleash.training.advantages import advantages
from offleash.training.kl_penalty import with_kl_penalty
from offleash.training.stage import Stage, Step


def jolt(settings: JoltSettings, *, rewards_student: bool = False) -> list[Stage]:
    beta_student = settings.distill_weight
    teacher = Teacher(settings)

    def collect(step: Step) -> list[Group]:
        problems = step.next_problems()
        students = step.sample(problems)
        teachers = step.sample(problems, teacher.contexts(step, students), role=TEACHER)
        groups = teacher.score(step, students + teachers)
        measure_alignment(step, groups[: len(students)], settings.cosine_every)
        return groups

    def term(rollout: Rollout, advantage: float) -> Term:
        if rollout.role == TEACHER:
            # A teacher that is told the answer could copy it, so the paper holds it closer to the student.
            usual = 0.03 if teacher.knows_only_the_answer else 0.001
            beta_teacher = usual if settings.teacher_kl is None else settings.teacher_kl
            return token_term(rollout, advantage, -beta_teacher)  # Â − β_T·Δ
        if settings.sign_from_reward:
            return signed_term(rollout, advantage, beta_student)
        return token_term(rollout, advantage if rewards_student else 0, beta_student)  # [Â +] β_S·Δ

    def objective(groups: Sequence[Group]) -> list[Term]:
        return [term(*each) for each in advantages(groups, by_std=False)]

    stage = Stage("jolt-plus" if rewards_student else "jolt", objective, collect, teacher.prepare)
    return [with_kl_penalty(stage, settings.kl)]
