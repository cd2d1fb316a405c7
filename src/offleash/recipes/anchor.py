"""The KL penalty to the starting model, which any recipe can carry."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from offleash.engine.terms import ReferenceKL, Term
from offleash.records.rollout import Group
from offleash.training.stage import Stage


def anchored(stage: Stage, beta: float | None, *, per_sequence: bool = False) -> Stage:
    """The stage with β·KL added to each token, averaged as the stage's own loss is."""
    if not beta:
        return stage
    own: Callable[[Sequence[Group]], list[Term]] = stage.objective

    def objective(groups: Sequence[Group]) -> list[Term]:
        terms = own(groups)
        rollouts = [term.rollout for term in terms]
        return terms + [
            Term(r, ReferenceKL(), beta / r.length if per_sequence else beta, size=0) for r in rollouts
        ]

    return replace(stage, objective=objective, needs_reference=True)
