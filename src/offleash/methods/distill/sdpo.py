"""In SDPO (arXiv 2601.20802), the student matches a teacher's whole distribution at each token that it sampled.

The teacher is a moving average of the student's weights, with privileged context. Its top tokens and one bucket
for all others stand for the vocabulary.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from offleash.engine.terms import Scores, Term, TokenMetrics, TopTokenLoss
from offleash.methods.distill.scoring import continuations_of
from offleash.methods.distill.settings import SdpoSettings
from offleash.methods.distill.teacher import Teacher
from offleash.records.rollout import Group, Rollout
from offleash.training.kl_penalty import with_kl_penalty
from offleash.training.stage import Stage, Step

if TYPE_CHECKING:
    from torch import Tensor

DIVERGENCE = "teacher/js_divergence"
_SMALLEST_TAIL = 1e-7


class _TeacherPrompt(NamedTuple):
    ids: tuple[int, ...]


def sdpo(settings: SdpoSettings) -> list[Stage]:
    teacher = Teacher(settings)

    def collect(step: Step) -> list[Group]:
        groups = step.sample(step.next_problems())
        as_teacher = continuations_of(step, groups, teacher.contexts_to_score(step, groups))
        return [
            tuple(each.with_note(_TeacherPrompt(as_teacher[each.key].prompt)) for each in group)
            for group in groups
        ]

    def term(rollout: Rollout) -> Term:
        loss = JensenShannon(rollout.note(_TeacherPrompt).ids, settings.distillation_topk)
        # With one weight for a whole rollout, tracing would take it for an advantage and rank the wrong gradient.
        return Term(rollout, loss, (1.0,) * rollout.length, size=rollout.length)

    def objective(groups: Sequence[Group]) -> list[Term]:
        return [term(rollout) for group in groups for rollout in group]

    rate = settings.teacher_update_rate
    stage = Stage("sdpo", objective, collect, teacher.prepare, rewarded=False, average_rate=rate)
    return [with_kl_penalty(stage, settings.kl)]


@dataclass(frozen=True, eq=False)
class JensenShannon(TopTokenLoss):
    """The loss of a token is w·(KL(π ‖ m) + KL(π_teacher ‖ m))/2, where m is the mean of the two distributions."""

    def __call__(self, scores: Scores, weights: Tensor) -> tuple[Tensor, TokenMetrics]:
        assert scores.candidates is not None and self.teacher
        student, teacher = scores.candidates, self.teacher.logprobs.to(scores.candidates.device)
        divergence = _parts(student, teacher).sum(1) + _parts(_tail(student), _tail(teacher))
        return weights * divergence, {DIVERGENCE: divergence}


def _tail(logprobs: Tensor) -> Tensor:
    """Return the log-probability of all other tokens together."""
    return (-logprobs.logsumexp(1).expm1()).clamp(min=_SMALLEST_TAIL).log()


def _parts(first: Tensor, second: Tensor) -> Tensor:
    """Return what each outcome adds to the divergence, given its log-probability on both sides."""
    mean = first.logaddexp(second) - math.log(2)
    return (first.exp() * (first - mean) + second.exp() * (second - mean)) / 2
