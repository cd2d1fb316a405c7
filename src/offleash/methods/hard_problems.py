"""The settings for hard problems apply to every stage that learns from rewards, whatever its recipe."""

from collections.abc import Sequence

from offleash.errors import OffleashError
from offleash.methods.adaptive import with_adaptive_sampling
from offleash.methods.hints.stage import hint_ids, with_hints
from offleash.settings import TrainSettings, flag
from offleash.training.stage import Stage
from offleash.training.task import Task


def for_hard_problems(stage: Stage, settings: TrainSettings) -> Stage:
    if stage.rewarded and settings.adaptive_sampling:
        stage = with_adaptive_sampling(stage, settings.group_size, settings.adaptive_subset)
    if stage.rewarded and settings.hints:
        stage = with_hints(stage)
    return stage


def check_hard_problems(settings: TrainSettings, stages: Sequence[Stage], task: Task) -> None:
    """Refuse a setting that could not work in this run."""
    for name in (flag(name) for name in ("adaptive_sampling", "hints") if getattr(settings, name)):
        if not any(stage.rewarded for stage in stages):
            raise OffleashError(
                f"{name} is for recipes that compare rewards, and {settings.recipe_name} does not. Leave it out."
            )
        if task.pipeline.verifier is None:
            raise OffleashError(f"{name} needs to know what is correct. Give golds or a --verifier.")
        if not settings.verifier_weight:
            raise OffleashError(
                f"{name} goes by the verifier, which only measures at --verifier-weight 0. Leave one of them out."
            )
    if settings.hints:
        _check_hints(task)


def _check_hints(task: Task) -> None:
    if any(each.environment.max_turns > 1 or each.environment.opens for each in task.sources):
        raise OffleashError(
            "--hints starts a single reply, and a worked solution need not fit what an environment answers. "
            "Leave it out, and imitate the demonstrations with --sft-steps."
        )
    if not any(hint_ids(task, problem) for problem in task.problems if problem.demonstration):
        raise OffleashError(
            "--hints needs worked solutions, and no problem has one with a start that is free of the answer and "
            "within --max-new-tokens. Name their column with --demonstration-column, or try --adaptive-sampling."
        )
