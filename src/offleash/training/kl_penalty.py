"""Adding a KL penalty to the starting model to any recipe's stages: in the loss, or in the reward."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from offleash.engine.terms import ReferenceKL, Term
from offleash.records.rollout import Group
from offleash.training.stage import Stage, Step

if TYPE_CHECKING:
    from offleash.engine.learner import Learner


def with_kl_penalty(stage: Stage, beta: float | None) -> Stage:
    """Return the stage with β·KL added once to each rollout, averaged as the stage's own loss is."""
    if not beta:
        return stage

    def objective(groups: Sequence[Group]) -> list[Term]:
        terms = stage.objective(groups)
        by_rollout = defaultdict(list)
        for term in terms:
            by_rollout[term.rollout.key].append(term)
        penalties = []
        for of_rollout in by_rollout.values():
            rollout = of_rollout[0].rollout
            weight = _kl_weight(beta, rollout.length, [term.size for term in of_rollout])
            penalties.append(Term(rollout, ReferenceKL(), weight, size=0))
        return terms + penalties

    return replace(stage, objective=objective, needs_reference=True)


@dataclass(eq=False)
class KLReward:
    """The score is ln π_ref − ln π of the whole reply."""

    weight: float
    reference: "Learner | None" = None
    name: str = "kl"

    def score(self, groups: Sequence[Group]) -> list[float | None]:
        from offleash.engine.packing import Continuation  # It imports torch.

        assert self.reference
        rollouts = [rollout for group in groups for rollout in group]
        asked = list(map(Continuation.of, rollouts))
        scored = self.reference.score(asked)
        return [
            scored[key].sum().item() - math.fsum(rollout.logprobs)
            for key, rollout in zip(asked, rollouts, strict=True)
        ]


def with_kl_in_reward(stage: Stage, beta: float) -> Stage:
    """Return the stage with β·KL taken from each reward.

    The loss's penalty mends each token's distribution where it stands. This one also charges a token for all that it
    leads to, so it keeps the policy from finding a way to pass that the reference would never write.
    """
    if not (beta and stage.rewarded):
        return stage
    reward = KLReward(beta)

    def collect(step: Step) -> list[Group]:
        reward.reference = step.models.reference
        return stage.collect(step)

    return replace(stage, collect=collect, rewards=(*stage.rewards, reward), needs_reference=True)


def logged_another_penalty(rows: Iterable[Mapping[str, Any]], beta: float) -> bool:
    """Return whether any row of a rollout log carries another KL penalty than its terms would get now."""
    for row in rows:
        weights = [term["weight"] for term in row["terms"] if term["loss"] == ReferenceKL.__name__]
        sizes = [term["size"] for term in row["terms"]]
        if weights and not math.isclose(sum(weights), _kl_weight(beta, row["tokens"], sizes)):
            return True
    return False


def _kl_weight(beta: float, length: int, sizes: Iterable[float]) -> float:
    """Return the weight at which a rollout's mean KL counts as much as the rollout does in the step's denominator.

    A size beyond its length, such as Dr. GRPO's constant, stands for padding, which has no KL.
    """
    counted = sum(min(size, length) for size in sizes)
    return beta / (length / counted) if counted > 0 else 0.0
