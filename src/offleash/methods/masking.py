"""Any stage can be kept from training on rollouts that the length limit cut off."""

from collections.abc import Sequence
from dataclasses import replace

from offleash.engine.terms import Term
from offleash.records.rollout import Group
from offleash.training.stage import Stage


def with_truncated_masked(stage: Stage) -> Stage:
    """Return the stage with no weight on a truncated rollout. It still counts in its group's baseline."""

    def objective(groups: Sequence[Group]) -> list[Term]:
        return [
            replace(term, weight=0.0) if term.rollout.truncated else term for term in stage.objective(groups)
        ]

    return replace(stage, objective=objective)
