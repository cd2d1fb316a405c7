"""Scoring a rollout's tokens twice: under the teacher with its context, and under the student without."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

from offleash.records.rollout import TEACHER, Group, Rollout
from offleash.records.tally import known_mean
from offleash.training.stage import Step

if TYPE_CHECKING:
    from offleash.engine.learner import Learner
    from offleash.engine.packing import Continuation


class TeacherLogRatio(NamedTuple):
    """A note with Δ = ln π_teacher − ln π_student for each of a rollout's own tokens."""

    values: tuple[float, ...]


def teacher_log_ratio(rollout: Rollout) -> tuple[float, ...]:
    """Return Δ = ln π_teacher − ln π_student for each of the rollout's own tokens.

    The rollout must come from `Teacher.score`. As a term's weights, Δ gives on-policy distillation.

    Example:
        term = Term(rollout, LogLikelihood(), weight=teacher_log_ratio(rollout), size=rollout.length)
    """
    return rollout.note(TeacherLogRatio).values


def continuations_of(
    step: Step, groups: Sequence[Group], contexts: Mapping[str, str | None]
) -> dict[str, Continuation]:
    """Return each rollout after its prompt with any context added. Both mappings go by the rollout's key."""
    from offleash.engine.packing import Continuation  # It imports torch.

    continuations = {}
    for group in groups:
        problem = group[0].problem
        render = cache(partial(step.task.of(problem).prompter.render, problem))
        for rollout in group:
            prompt = render(rollout.opening, contexts.get(rollout.key))
            continuations[rollout.key] = Continuation.of(rollout, prompt.ids)
    return continuations


def with_log_ratios(
    step: Step, teacher: Learner, groups: Sequence[Group], contexts: Mapping[str, str | None]
) -> list[Group]:
    """Return the groups with Δ noted on each rollout, and record the KL between the two roles.

    `contexts` has what the teacher is told as it scores a rollout, by the rollout's key.
    """
    from offleash.engine.packing import Continuation  # It imports torch.

    step.progress.working("scoring", 0, 0)
    student = step.models.policy
    as_teacher, as_student = continuations_of(step, groups, contexts), continuations_of(step, groups, {})

    # The sampler has already scored each rollout under the prompt that it was sampled from.
    logprobs: dict[Learner, dict[Continuation, Sequence[float]]] = {teacher: {}, student: {}}
    rollouts = [rollout for group in groups for rollout in group]
    if student.trusts_sampler:
        for rollout in rollouts:
            logprobs[student][Continuation.of(rollout)] = rollout.logprobs
    for learner, known in logprobs.items():
        wanted = [
            continuations[rollout.key]
            for rollout in rollouts
            for scorer, continuations in ((teacher, as_teacher), (student, as_student))
            if scorer is learner and continuations[rollout.key] not in known
        ]
        known.update({each: values.tolist() for each, values in learner.score(wanted).items()})

    def noted(rollout: Rollout) -> Rollout:
        pairs = zip(
            logprobs[teacher][as_teacher[rollout.key]],
            logprobs[student][as_student[rollout.key]],
            strict=True,
        )
        return rollout.with_note(
            TeacherLogRatio(tuple(of_teacher - of_student for of_teacher, of_student in pairs))
        )

    scored = [tuple(map(noted, group)) for group in groups]
    step.record(_kl_metrics([rollout for group in scored for rollout in group]))
    return scored


def _kl_metrics(rollouts: Sequence[Rollout]) -> dict[str, float | None]:
    """Return each KL in nats a token, on the tokens of the role that it names first."""
    of_student = [delta for each in rollouts if each.role != TEACHER for delta in teacher_log_ratio(each)]
    of_teacher = [delta for each in rollouts if each.role == TEACHER for delta in teacher_log_ratio(each)]
    metrics = {"kl/student_to_teacher": known_mean(-delta for delta in of_student)}
    if of_teacher:
        metrics["kl/teacher_to_student"] = known_mean(of_teacher)
    return metrics
