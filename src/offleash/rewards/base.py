"""What a reward is."""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

from torch import Tensor

from offleash.engine.learner import Learner
from offleash.records.rollout import Group, Rollout
from offleash.tasks.verifiers.base import Attempt


class Reward(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def weight(self) -> float: ...

    def score(self, groups: Sequence[Group]) -> list[float | None]:
        """For each rollout, group after group, a number or None for "cannot score"."""


class LearningReward(Reward, Protocol):
    def update(self, groups: Sequence[Group]) -> None:
        """Called once after each step, with the groups that it trained on, and never in evaluation."""

    def state(self) -> dict[str, Tensor]: ...

    def load(self, state: Mapping[str, Tensor]) -> None: ...


@runtime_checkable
class RewardMaker(Protocol):
    """Stands for a reward that learns, which each stage starts afresh and drops when it ends."""

    @property
    def name(self) -> str: ...

    @property
    def weight(self) -> float: ...

    def start(self, learner: Learner, seed: int) -> LearningReward: ...


def attempt_of(rollout: Rollout) -> Attempt:
    return Attempt(
        rollout.problem,
        rollout.text,
        rollout.ids,
        rollout.in_reasoning,
        rollout.truncated,
        rollout.history,
        rollout.verdict,
    )
