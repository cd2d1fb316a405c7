"""Judging rollouts. The verifier alone decides what is correct; rewards only add to the reward."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from offleash.errors import OffleashError
from offleash.records.rollout import Group, Rollout
from offleash.rewards.base import Reward, attempt_of
from offleash.rewards.functions import FunctionReward
from offleash.tasks.verifiers.base import Verdict, Verifier
from offleash.tasks.verifiers.functions import FunctionVerifier, UserFunction


@dataclass(frozen=True)
class Judge:
    verifier: Verifier | None
    rewards: tuple[Reward, ...] = ()
    wrong: float = 0.0
    """What a wrong answer earns, where a right one earns 1."""

    def __post_init__(self) -> None:
        names = [part.name for part in (self.verifier, *self.rewards) if part]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise OffleashError(
                f"Two rewards are called {repeated[0]}. Rename one, as the metrics go by name."
            )

    @property
    def functions(self) -> list[UserFunction]:
        parts = (self.verifier, *self.rewards)
        return [part.function for part in parts if isinstance(part, FunctionVerifier | FunctionReward)]

    def __call__(self, groups: Sequence[Group]) -> list[Group]:
        rollouts = [rollout for group in groups for rollout in group]
        if self.verifier:
            verdicts = self.verifier.verify([attempt_of(rollout) for rollout in rollouts])
            rollouts = [
                self._verified(*pair, self.verifier.name) for pair in zip(rollouts, verdicts, strict=True)
            ]
        for reward in self.rewards:
            scores = reward.score(list(_regrouped(rollouts, groups)))
            rollouts = [
                replace(rollout, scores={**rollout.scores, reward.name: score})
                for rollout, score in zip(rollouts, scores, strict=True)
            ]
        return [self._totalled(group) for group in _regrouped(rollouts, groups)]

    def close(self) -> None:
        if self.verifier:
            self.verifier.close()

    def _verified(self, rollout: Rollout, verdict: Verdict, name: str) -> Rollout:
        score = verdict.score
        if score is None and verdict.correct is not None:
            score = 1.0 if verdict.correct else self.wrong
        return replace(
            rollout,
            correct=verdict.correct,
            extracted=verdict.extracted,
            feedback=verdict.feedback,
            scores={name: score},
        )

    def _totalled(self, group: Group) -> Group:
        """A reward that scores none of a group does not apply to that problem. Any other gap leaves no total."""
        weights = {self.verifier.name: 1.0} if self.verifier else {}
        for reward in self.rewards:
            if any(rollout.scores[reward.name] is not None for rollout in group):
                weights[reward.name] = reward.weight

        def total(rollout: Rollout) -> float | None:
            parts = [
                weight * score
                for name, weight in weights.items()
                if (score := rollout.scores[name]) is not None
            ]
            return math.fsum(parts) if parts and len(parts) == len(weights) else None

        return tuple(replace(rollout, reward=total(rollout)) for rollout in group)


def _regrouped(rollouts: Iterable[Rollout], like: Sequence[Group]) -> Iterator[Group]:
    remaining = iter(rollouts)
    return (tuple(islice(remaining, len(group))) for group in like)
