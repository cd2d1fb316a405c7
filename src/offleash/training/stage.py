"""A stage holds all that a method decides, and a `Step` is what the loop offers it. The loop owns the rest."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from offleash.engine.terms import Term
from offleash.records.problem import Problem
from offleash.records.rollout import STUDENT, Group, Rollout
from offleash.training.rewards.base import Reward, RewardMaker
from offleash.training.setup import Setup

if TYPE_CHECKING:
    from offleash.engine.learner import Learner
    from offleash.grading.verifiers.functions import TrainerState
    from offleash.training.progress import Progress
    from offleash.training.task import Task


@dataclass(frozen=True)
class Models:
    policy: Learner
    reference: Learner | None
    """A frozen copy of the starting weights, if some stage `needs_reference`."""
    teacher: Learner | None
    """A frozen model, if some stage set `Setup.teacher`."""
    average: Learner | None = None
    """A moving average of the policy's weights, in a stage with an `average_rate`."""


class Step(Protocol):
    """What the loop offers a stage's `collect`: problems, sampling, models and metrics.

    Each step gets a new one, so do not keep it: `carried` is what lasts. Every rollout that is made here is logged,
    but only the groups that `collect` returns reach the objective.

    Example:
        def collect(step):
            groups = step.sample(step.next_problems())
            unsolved = [group for group in groups if not any(rollout.correct for rollout in group)]
            step.record({"unsolved": len(unsolved)})
            return [group for group in groups if group not in unsolved] + step.extend(unsolved)

        stage = Stage("try harder", objective, collect)
    """

    number: int
    opens_stage: bool
    task: Task
    models: Models
    progress: Progress
    trainer_state: TrainerState
    rollouts_file: Path
    groups: list[Group]
    """All that the step has made so far, whether or not the stage trains on them."""
    carried: dict[str, float]
    """The stage may keep numbers here from one of its steps to the next. Checkpoints hold them."""
    next_draw: int | None
    """The stage may say here how many problems its next step draws first, so that `--overlap` samples those."""

    def next_problems(self, count: int | None = None) -> list[Problem]:
        """Return the next `prompts_per_step` problems in the run's order, or the next `count`.

        With a count, problems that the step has drawn already are passed over for as long as there are others.
        """

    def sample(
        self,
        problems: Sequence[Problem],
        contexts: Sequence[str | None] | None = None,
        role: str | None = None,
    ) -> list[Group]:
        """Sample and score a group for each problem, with any context added to its prompt."""

    def extend(self, groups: Sequence[Group]) -> list[Group]:
        """Return groups of this step with `group_size` more rollouts in each, which are sampled in one batch."""

    def sample_hinted(self, problems: Sequence[Problem], hints: Sequence[tuple[int, ...]]) -> list[Group]:
        """Sample and score a group for each problem, with replies that are made to start with those tokens."""

    def demonstrations(self, problems: Sequence[Problem]) -> list[Group]:
        """Return each problem's demonstration as a group of one."""

    def logged(self, stages: Collection[str], *, trained_only: bool = False) -> Iterator[Rollout]:
        """Read those stages' rollouts from the log, or only those that were trained on. A teacher's are left out."""

    def copies(self, rollouts: Iterable[Rollout]) -> list[Group]:
        """Return earlier rollouts as demonstrations: each once, in a fresh order, and without its rewards."""

    def cosine(self, terms: Sequence[Term], others: Sequence[Term]) -> float | None:
        """Return the cosine between two gradients of the policy. A server on the same GPU sleeps meanwhile."""

    def write_file(self, name: str, text: str) -> Path:
        """Write a file into the run's folder, for the user."""

    def record(self, metrics: Mapping[str, float | None]) -> None:
        """Add to the step's metrics."""


def sample_once(step: Step) -> list[Group]:
    return step.sample(step.next_problems())


@dataclass(frozen=True)
class Stage:
    """A run of steps that collect rollouts in one way and train on them with one objective.

    A recipe is a function from the settings to a stage, or to a list in which each stage but the last has its
    `steps`. `prepare` is called once, and then each step calls `collect` and passes its groups to `objective`. The
    loop does the rest. A resumed run builds its stages anew, so keep any state in `step.carried`.

    Example:
        def imitate_successes(settings):
            def objective(groups):
                right = [rollout for group in groups for rollout in group if rollout.correct]
                return [Term(rollout, LogLikelihood(), weight=1, size=rollout.length) for rollout in right]

            return Stage("imitate", objective)

        offleash.train(imitate_successes, config="task.toml", out="runs/own")
    """

    name: str
    objective: Callable[[Sequence[Group]], list[Term]]
    """A pure function of the step's groups. The loss is Σ weight · token loss / Σ size."""
    collect: Callable[[Step], list[Group]] = sample_once
    prepare: Callable[[Setup], None] | None = None
    """Called once, when the problems are known and before any weights load."""
    follow_ups: tuple[Callable[[Step, Sequence[Group]], list[Group]], ...] = ()
    """`Step.sample` passes its groups through each of these, which may sample more and returns one for each."""

    # These fields say how its rollouts are scored.
    rewards: tuple[Reward | RewardMaker, ...] = ()
    wrong_reward: float = 0.0
    pass_or_fail: bool = False
    """The stage ignores a verifier's own scores, such as a bonus for the format."""

    # These fields say how it learns.
    lr_factor: float = 1.0
    batch: int | None = None
    """Each optimiser step takes this many rollouts, in place of `--minibatches` and `--passes`."""
    needs_demonstrations: bool = False
    """The stage imitates each problem's demonstration, and needs no gold."""
    rewarded: bool = True
    """The stage learns by comparing the rewards within a group."""
    updates_weights: bool = True
    """False for a stage that only samples."""
    needs_reference: bool = False
    average_rate: float | None = None
    """The loop averages the weights from the stage's start. After each step the average moves this share of the way."""

    # These fields give its place in a recipe of several stages.
    steps: int = 0
    """The last stage runs on to `--steps`, whatever this says."""
    start: str | None = None
    """The stage starts from the final weights of the stage of this name, or else from the run's model."""
    role: str = STUDENT
    """Only a student is evaluated."""
    round: int | None = None
    """The student is evaluated whenever a round ends."""
    evaluated: bool = False
    """The student is also evaluated when this stage ends."""
    becomes_reference: bool = False
    """The stage's final weights serve as the reference model from then on."""
    shard: tuple[int, int] = (0, 1)
    """The stage draws from the part with this index, out of this many disjoint parts of the problems."""
