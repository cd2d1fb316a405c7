"""A stage or a reward sees the run through a `Setup` before any weights load, and says there what it needs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from offleash.training.progress import Progress
    from offleash.training.task import Task

if TYPE_CHECKING:
    from offleash.assistants.base import Assistant
    from offleash.engine.models import ModelSource
    from offleash.grading.verifiers.functions import UserFunction
    from offleash.lab.worlds.base import World
    from offleash.training.progress import Progress
    from offleash.training.task import Task

JOINING_TOKENS = 8
"""Joining a context or an observation to a prompt may add this many tokens."""


@dataclass
class Setup:
    """Every `prepare` function of a run gets the same setup."""

    # These fields are there to be read.
    task: Task
    model: ModelSource
    world: World | None
    """This is the lab's world, if the task is one."""
    progress: Progress
    find_model: Callable[[Any, Any], ModelSource]
    """This finds a model by its name, or takes a loaded one with its tokenizer."""
    assistant: Callable[[Any], Assistant]
    """This opens a model or an endpoint that writes text. None stands for `--judge`, or else `--model`."""
    try_function: Callable[[UserFunction], None]
    """This calls a user's function on made-up rollouts, so that a mistake in it shows at once."""

    # These fields may be set.
    teacher: ModelSource | None = None
    """The run loads this second model, and offers it frozen as `step.models.teacher`."""
    context_tokens: int = 0
    """The run leaves room for this many tokens of context in each prompt."""
    first_context: str | None = None
    """A dry run shows the first prompt with this context too."""
    other_bytes: int = 0
    """The run leaves this much of the device's memory free, for models that a method loads by itself."""
    shortens: bool = False
    """The run aims at shorter answers, so its report says what that gained and cost."""
    changes: list[Change] = field(default_factory=list)
    """A change to a method goes here if whether it affects the run depends on the task."""
    file_digests: dict[str, str | None] = field(default_factory=dict)
    """These stand for the content of files, by the setting that names each. A resumed run must have the same."""
    rule_versions: dict[str, int] = field(default_factory=dict)
    """These are the versions of any built-in graders or detectors that the method trains by."""


@dataclass(frozen=True, order=True)
class Change:
    """A stage or a reward lists each change to its algorithm under `changes`, in the runs that the change affects.

    A run that began before a change is not resumed, and a study does not mix runs from both sides of it.
    """

    algorithm: str
    """Runs store this name with the number, so neither may be altered later."""
    number: int
    sentence: str
    """This tells the user what the algorithm now does."""
