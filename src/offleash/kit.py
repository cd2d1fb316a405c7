"""What a recipe of your own is made of. `examples/rejection_sampling.py` has one."""

from offleash.engine.terms import Clipped, LogLikelihood, Term
from offleash.training.advantages import advantages
from offleash.training.stage import Stage

__all__ = ["Clipped", "LogLikelihood", "Stage", "Term", "advantages"]
