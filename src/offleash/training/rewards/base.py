"""The protocols that say what a reward must offer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from offleash.grading.verifiers.base import Attempt
from offleash.records.rollout import Group, Rollout

if TYPE_CHECKING:
    from torch import Tensor

    from offleash.engine.learner import Learner


class Reward(Protocol):
    """A reward scores rollouts, and `weight` times its score is added to their total.

    A reward that needs to see the run first also has a method `prepare(setup)`, like a stage. One that multiplies a
    correct answer's reward, and adds nothing, has both a method `scale(score)` and a `factor`, its formula as text.
    """

    @property
    def name(self) -> str: ...

    @property
    def weight(self) -> float: ...

    def score(self, groups: Sequence[Group]) -> list[float | None]:
        """Return a number for each rollout, group after group, or None for one that cannot be scored."""


Scale = Callable[[float], float]


def scale_of(reward: Reward) -> Scale | None:
    """Return the function that turns a score into a factor, if the reward scales a correct answer's reward."""
    return getattr(reward, "scale", None)


class LearningReward(Reward, Protocol):
    """A reward whose state changes in training, and is saved with each checkpoint."""

    @property
    def ready(self) -> bool:
        """Until this is true, only the reward learns and the policy stays as it is."""

    def update(self, groups: Sequence[Group]) -> Mapping[str, float | None]:
        """Learn from the groups that a step trained on, and return metrics. Evaluations never call this."""

    def state(self) -> dict[str, Tensor]: ...

    def load(self, state: Mapping[str, Tensor]) -> None: ...


@runtime_checkable
class RewardMaker(Protocol):
    """Stands for a `LearningReward` until the model has loaded."""

    @property
    def lasts(self) -> bool:
        """Return whether the reward keeps its state from stage to stage. If not, each stage starts it afresh."""

    @property
    def name(self) -> str: ...

    @property
    def weight(self) -> float: ...

    def start(self, learner: Learner, seed: int) -> LearningReward: ...


def factor_of(reward: Reward | RewardMaker) -> str | None:
    """Return the formula of the factor, if the reward is one that scales."""
    return getattr(reward, "factor", None)


def needs_verifier(reward: Reward | RewardMaker) -> bool:
    """Return whether the reward must know which answers are correct, as those that learn or scale must."""
    return isinstance(reward, RewardMaker) or factor_of(reward) is not None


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
