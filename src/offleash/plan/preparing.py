"""Stages and rewards prepare themselves here, once the problems are known and before any weights load."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from offleash.assistants.base import Assistant
from offleash.engine.models import ModelSource
from offleash.grading.verifiers.functions import UserFunction
from offleash.lab.worlds import world_named
from offleash.loading.assistants import assistant_bytes, make_assistant
from offleash.loading.locating import locate_model
from offleash.plan.tasks import try_functions
from offleash.settings import TrainSettings
from offleash.training.progress import Progress
from offleash.training.rewards.functions import FunctionReward
from offleash.training.rewards.pipeline import RewardPipeline
from offleash.training.setup import Setup
from offleash.training.stage import Stage
from offleash.training.task import Task


def prepare(
    stages: Sequence[Stage],
    task: Task,
    model: ModelSource,
    settings: TrainSettings,
    progress: Progress,
    stack: ExitStack,
) -> Setup:
    """Call each `prepare` of the run's rewards and stages once, and return what they asked for."""

    def try_function(function: UserFunction) -> None:
        try_functions(replace(task, pipeline=RewardPipeline(None, (FunctionReward(function),))))

    def assistant(choice: Any) -> Assistant:
        choice = choice or settings.judge or settings.model
        opened = make_assistant(choice, settings, progress, stack)
        setup.other_bytes += assistant_bytes(choice)
        return opened

    setup = Setup(
        task,
        model,
        world_named(settings.task),
        progress,
        find_model=lambda choice, tokenizer: locate_model(choice, tokenizer, None, progress),
        assistant=assistant,
        try_function=try_function,
    )
    parts = [*task.pipeline.rewards, *(reward for stage in stages for reward in stage.rewards), *stages]
    # Several stages may share one reward or one teacher.
    for hook in dict.fromkeys(getattr(part, "prepare", None) for part in parts):
        if hook:
            hook(setup)
    return setup
