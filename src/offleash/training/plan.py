"""The plan: a run that has been checked, and lacks only its weights."""

from dataclasses import dataclass

from offleash.settings import TrainSettings
from offleash.training.selection import Criterion
from offleash.training.setup import Setup
from offleash.training.task import Task
from offleash.training.timeline import Timeline


@dataclass(frozen=True)
class Plan:
    settings: TrainSettings
    timeline: Timeline
    task: Task
    """All training problems, with the user's verifier and reward functions."""
    eval_sets: tuple[Task, ...]
    setup: Setup
    """What the stages and rewards asked for."""
    method_metrics: frozenset[str]
    """Methods use these names, so a user's metric cannot have one."""
    criterion: Criterion | None
    """Chooses the run's model among the evaluated steps. Without one, it is the last step's."""
    drift: Task | None = None
    """Unrelated prompts, on which the run measures how far its model has moved."""
