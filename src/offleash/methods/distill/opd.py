"""In on-policy distillation the student samples, and a token's weight is how much likelier a teacher finds it.

That is the sampled gradient of KL(student ‖ teacher). In `opd` the teacher is another model. In `opsd` it is the
student itself, with privileged context. A small model learns from that to ramble, so `opsd` takes the sign from the
reward, after RLSD (arXiv 2604.03128).
"""

from collections.abc import Sequence

from offleash.engine.terms import LogLikelihood, Term
from offleash.errors import OffleashError
from offleash.methods.distill.scoring import teacher_log_ratio
from offleash.methods.distill.settings import DistillSettings, OpdSettings
from offleash.methods.distill.teacher import Teacher
from offleash.records.rollout import Group, Rollout
from offleash.training.advantages import advantages
from offleash.training.kl_penalty import with_kl_penalty
from offleash.training.stage import Stage, Step

_COSINE_EVERY, _TEACHERS_SHARE = 10, 0.2


def opsd(settings: DistillSettings) -> list[Stage]:
    return [_distillation("opsd", Teacher(settings), settings)]


def opd(settings: OpdSettings) -> list[Stage]:
    if settings.teacher is None:
        raise OffleashError(
            f"{settings.recipe_name} distils another model. Name it with --teacher, or train opsd."
        )
    return [_distillation("opd", Teacher(settings), settings)]


def _distillation(name: str, teacher: Teacher, settings: DistillSettings) -> Stage:
    beta = settings.distill_weight

    def collect(step: Step) -> list[Group]:
        students = step.sample(step.next_problems())
        students = teacher.score(step, students)
        measure_alignment(step, students, settings.cosine_every)
        return students

    def objective(groups: Sequence[Group]) -> list[Term]:
        if settings.sign_from_reward:
            return [signed_term(*each, beta) for each in advantages(groups, by_std=False)]
        return [token_term(rollout, 0, beta) for group in groups for rollout in group]

    stage = Stage(name, objective, collect, teacher.prepare, rewarded=bool(settings.sign_from_reward))
    return with_kl_penalty(stage, settings.kl)


def token_term(rollout: Rollout, advantage: float, beta: float) -> Term:
    """Give each token's log-probability the constant weight Â + β·Δ. The mean is over all tokens of the step."""
    weights = tuple(advantage + beta * delta for delta in teacher_log_ratio(rollout))
    return Term(rollout, LogLikelihood(), weights, size=rollout.length)


def signed_term(rollout: Rollout, advantage: float, beta: float) -> Term:
    """Give each token the weight Â + |Â|·clip(β·Δ, ±0.2), so that the teacher never overrules the reward."""
    shares = (
        max(-_TEACHERS_SHARE, min(beta * delta, _TEACHERS_SHARE)) for delta in teacher_log_ratio(rollout)
    )
    weights = tuple(advantage + abs(advantage) * share for share in shares)
    return Term(rollout, LogLikelihood(), weights, size=rollout.length)


def measure_alignment(step: Step, students: Sequence[Group], every: int | None) -> None:
    """Record how far distillation moves the student the way that its reward would, which is when a teacher helps."""
    every = _COSINE_EVERY if every is None else every
    if every and step.number % every == 0:
        distilling = [token_term(rollout, 0, 1) for group in students for rollout in group]
        rewarding = [
            token_term(rollout, advantage, 0) for rollout, advantage in advantages(students, by_std=False)
        ]
        has_signal = any(term.matters for term in rewarding)
        step.record({"teacher/cosine": step.cosine(distilling, rewarding) if has_signal else None})
