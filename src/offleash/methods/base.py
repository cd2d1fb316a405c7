"""The classes with which a method describes itself. Its flags, help and part of the report derive from them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from offleash.engine.terms import Loss
from offleash.reports.page import RunData, Section
from offleash.reports.terminal import ProgressColumn
from offleash.settings import Settings
from offleash.training.rewards.base import Reward, RewardMaker
from offleash.training.stage import Stage


@dataclass(frozen=True)
class Recipe:
    """`offleash train NAME` runs the stages that a recipe builds."""

    name: str
    summary: str
    settings: type[Settings]
    build: Callable[..., list[Stage]]
    """Called with the recipe's own group of settings, and sees no others."""
    defaults: Mapping[str, float] = field(default_factory=dict)
    """Its own defaults of shared settings, such as `lr`. They rank below the user's settings and the task's."""
    nested: tuple[str, ...] = ()
    """Settings that name another recipe, such as "student_recipe". `build` gets its stages by keyword."""
    divides_steps: bool = False
    """It lays several stages over `--steps`, so `--minutes` cannot leave their number open."""


@dataclass(frozen=True)
class NamedReward:
    """`--reward NAME[=WEIGHT]` adds this reward to any recipe."""

    name: str
    summary: str
    settings: type[Settings]
    build: Callable[[Any, float], Reward | RewardMaker]
    """Called with the reward's own group of settings and its weight."""


@dataclass(frozen=True)
class Method:
    """A method brings recipes, rewards or both, and says how their results are shown."""

    recipes: Sequence[Recipe] = ()
    rewards: Sequence[NamedReward] = ()
    losses: Sequence[type[Loss]] = ()
    """Its own, which `offleash trace` finds here when it replays a rollout log."""
    metrics: Sequence[str] = ()
    """It records metrics under these names, so a user's metric cannot take one."""
    progress: Sequence[ProgressColumn] = ()
    """The line for each step shows these metrics, where the step has them."""
    sections: Sequence[Callable[[RunData], Section | None]] = ()
    """Each is asked about every run, and returns None for a run that did not use the method."""
    warnings: Sequence[Callable[[RunData], str | None]] = ()
    """Each may return a warning for the top of the report."""
    summaries: Sequence[Callable[[RunData], str | None]] = ()
    """Each may return a sentence on whether the method acted at all, for the end of the run and the report."""
