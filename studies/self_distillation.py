"""`opsd` as its paper has it, with one published remedy each. docs/results.md says how they were run."""

from collections.abc import Callable, Sequence
from typing import Any

from offleash.kit import Group, LogLikelihood, Rollout, Stage, Teacher, Term, teacher_log_ratio

_Weights = Callable[[Rollout, tuple[float, ...]], Sequence[float]]
"""Gives each token's weight, from a rollout and Δ."""


def _stage(settings: Any, weights: _Weights) -> Stage:
    teacher = Teacher(settings)

    def objective(groups: Sequence[Group]) -> list[Term]:
        return [
            Term(each, LogLikelihood(), tuple(weights(each, teacher_log_ratio(each))), each.length)
            for group in groups
            for each in group
        ]

    return Stage(
        "opsd",
        objective,
        lambda step: teacher.score(step, step.sample(step.next_problems())),
        teacher.prepare,
    )


def capped(settings: Any) -> Stage:
    """No token's term exceeds 0.05, as in the code of OPSD's authors."""
    return _stage(settings, lambda rollout, deltas: [max(-0.05, min(each, 0.05)) for each in deltas])


def spared_end(settings: Any) -> Stage:
    """The end token is not distilled (arXiv 2609.20511)."""
    return _stage(settings, lambda rollout, deltas: deltas if rollout.truncated else (*deltas[:-1], 0))
