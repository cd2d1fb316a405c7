"""The parts of a recipe of your own, which the built-in ones use too. Start with `Stage`."""

from offleash.engine.terms import Clipped, LogLikelihood, Loss, Scores, Term
from offleash.methods.distill.scoring import teacher_log_ratio
from offleash.methods.distill.teacher import Teacher
from offleash.records.rollout import Group, Rollout
from offleash.training.advantages import advantages
from offleash.training.setup import Setup
from offleash.training.stage import Stage, Step

__all__ = [
    "Clipped",
    "Group",
    "LogLikelihood",
    "Loss",
    "Rollout",
    "Scores",
    "Setup",
    "Stage",
    "Step",
    "Teacher",
    "Term",
    "advantages",
    "teacher_log_ratio",
]
