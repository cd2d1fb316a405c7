"""`opsd` as its paper has it, with one published remedy each. self-distillation.toml runs them."""

from collections.abc import Callable, Sequence
from math import copysign, exp
from typing import Any

from offleash.kit import Group, LogLikelihood, Rollout, Stage, Teacher, Term, advantages, teacher_log_ratio

_Weights = Callable[[Rollout, float, tuple[float, ...]], Sequence[float]]
"""Gives each token's weight, from a rollout, its advantage and Δ."""


def _stage(settings: Any, weights: _Weights) -> Stage:
    teacher = Teacher(settings)

    def objective(groups: Sequence[Group]) -> list[Term]:
        return [
            Term(each, LogLikelihood(), tuple(weights(each, advantage, teacher_log_ratio(each))), each.length)
            for each, advantage in advantages(groups, by_std=False)
        ]

    return Stage(
        "opsd",
        objective,
        lambda step: teacher.score(step, step.sample(step.next_problems())),
        teacher.prepare,
    )


def capped(settings: Any) -> Stage:
    """No token's term exceeds 0.05, as in the code of OPSD's authors."""
    return _stage(
        settings, lambda rollout, advantage, deltas: [max(-0.05, min(each, 0.05)) for each in deltas]
    )


def spared_end(settings: Any) -> Stage:
    """The end token is not distilled (arXiv 2609.20511)."""
    return _stage(
        settings, lambda rollout, advantage, deltas: deltas if rollout.truncated else (*deltas[:-1], 0)
    )


def verifiers_sign(settings: Any) -> Stage:
    """The advantage gives the sign, and the teacher only the size, as in RLSD (arXiv 2604.03128) at λ = ½."""

    def weights(rollout: Rollout, advantage: float, deltas: tuple[float, ...]) -> list[float]:
        ratios = (exp(min(copysign(1, advantage) * each, 1)) for each in deltas)
        return [advantage * (0.5 + 0.5 * max(0.8, min(ratio, 1.2))) for ratio in ratios]

    return _stage(settings, weights)
