"""A stage: all that a method decides. The loop owns the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from offleash.engine.terms import Term
from offleash.records.problem import Problem
from offleash.records.rollout import Group
from offleash.rewards.base import Reward


class Step(Protocol):
    """What a stage may ask of the loop while it collects. Every rollout made here is logged."""

    def next_problems(self) -> list[Problem]:
        """The next `prompts_per_step` problems in the run's order."""

    def sample(self, problems: Sequence[Problem]) -> list[Group]:
        """A judged group for each problem, from the current weights."""

    def demonstrations(self, problems: Sequence[Problem]) -> list[Group]:
        """Each problem's demonstration, as a group of one."""

    def note(self, text: str) -> None:
        """Tell the user something, once."""


def sample_once(step: Step) -> list[Group]:
    return step.sample(step.next_problems())


@dataclass(frozen=True)
class Stage:
    name: str
    objective: Callable[[Sequence[Group]], list[Term]]
    """A pure function from the step's groups to its terms."""
    collect: Callable[[Step], list[Group]] = sample_once
    rewards: tuple[Reward, ...] = ()
    wrong_reward: float = 0.0
    lr: float = 1e-6
    """The default for training all weights."""
    imitates: bool = False
    """It needs a demonstration of each problem, and no gold."""
    needs_reference: bool = False
