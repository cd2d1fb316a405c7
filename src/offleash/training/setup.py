"""What a stage or a reward sees of the run before any weights load, and where it says what it needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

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
    """What a `prepare` function sees of the run, once the problems are known and before any weights load.

    All stages and rewards of a run get the same setup, and a resumed run prepares them again. Read the task to
    refuse a run early, and set the fields that have defaults to ask for what you need.

    Example:
        def prepare(setup):
            if any(problem.answer is None for problem in setup.task.problems):
                raise offleash.OffleashError("This recipe needs a gold for every problem.")
            setup.context_tokens = 64  # Room for the contexts that `collect` gives to `step.sample`.

        stage = Stage("with context", objective, collect, prepare)
    """

    # These fields are there to be read.
    task: Task
    model: ModelSource
    world: World | None
    """The lab's world, if the task is one."""
    progress: Progress
    find_model: Callable[[Any, Any], ModelSource]
    """Finds a model by its name, or takes a loaded one with its tokenizer."""
    assistant: Callable[[Any], Assistant]
    """Opens a model or an endpoint that writes text. None stands for `--judge`, or else `--model`."""
    try_function: Callable[[UserFunction], None]
    """Calls a user's function on made-up rollouts, so that a mistake in it shows at once."""

    # These fields may be set.
    teacher: ModelSource | None = None
    """The run loads this second model, and offers it frozen as `step.models.teacher`."""
    context_tokens: int = 0
    """The run leaves room for this many tokens of context in each prompt."""
    first_context: str | None = None
    """A dry run shows the first prompt with this context too."""
    other_bytes: int = 0
    """The run leaves this much of the device's memory free, for models that a method loads by itself."""
    compares_gradients: bool = False
    """The run leaves room for the second gradient that `Step.cosine` holds."""
    shortens: bool = False
    """The run aims at shorter answers, so its report says what that gained and cost."""
    privileged: Sequence[str] = ()
    """The kinds of context that a teacher is told."""
    file_digests: dict[str, str | None] = field(default_factory=dict)
    """Of the files' content, by the setting that names each. A resumed run must have the same."""
    rule_versions: dict[str, int] = field(default_factory=dict)
    """Of any built-in graders or detectors that the method trains by."""
