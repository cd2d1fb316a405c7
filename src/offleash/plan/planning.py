"""Planning a run: what it trains on, what it holds out, and how both are scored."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, cast

from offleash.assistants.base import Assistant
from offleash.data.problems import usable
from offleash.engine.families import dequantising
from offleash.engine.models import ModelSource
from offleash.engine.sampling.base import SamplingParams
from offleash.engine.trainable import check_lora_targets
from offleash.environments.base import PosedProblems
from offleash.errors import OffleashError
from offleash.grading.verifiers.base import Verifier
from offleash.grading.verifiers.functions import UserFunction
from offleash.lab.worlds import world_named
from offleash.loading.assistants import assistant_bytes, make_assistant
from offleash.loading.locating import locate_model
from offleash.loading.trained_on import trained_on
from offleash.methods.registry import METRICS
from offleash.plan.checks import (
    check_flags_are_used,
    check_graded,
    check_hard_problems,
    check_learnable,
    check_length,
    check_reward_weights,
    check_rewards,
)
from offleash.plan.defaults import with_defaults_from_problems
from offleash.plan.drift_prompts import drift_task
from offleash.plan.eval_sets import (
    HELD_OUT,
    criterion_for,
    eval_sampling,
    held_out,
    named_eval_sets,
    without_eval_sets,
)
from offleash.plan.problem_sets import first, labels_of, read_problems, true_check_of, with_verifier
from offleash.plan.recipes import find_recipes, stages_for
from offleash.plan.rewards import make_reward
from offleash.plan.sources import TRAINING, Source, mixed, sources_of, with_own
from offleash.plan.tasks import make_task, penalised, pipeline_for, try_functions
from offleash.records.config import Beginning
from offleash.settings import TrainSettings
from offleash.training.plan import Plan
from offleash.training.progress import Progress
from offleash.training.rewards.base import Reward, needs_verifier
from offleash.training.rewards.functions import FunctionReward
from offleash.training.rewards.pipeline import RewardPipeline
from offleash.training.setup import Setup
from offleash.training.stage import Stage
from offleash.training.task import Task
from offleash.training.timeline import Timeline
from offleash.training.trackers import check_trackers

_ENOUGH_FOR_ANY_RECIPE = 10**6


def make_plan(
    settings: TrainSettings,
    source: ModelSource,
    planned_steps: int | None,
    begun: Beginning | None,
    progress: Progress,
    stack: ExitStack,
) -> Plan:
    """Check the resolved settings, and plan the run.

    One that has `begun` keeps the verifiers that it had, and its `planned_steps`, which the stages divide.
    """
    check_trackers(settings.log_to)
    check_length(settings)
    had = dict(begun.verifiers if begun else ())
    chosen = [make_reward(choice, settings) for choice in settings.reward]
    recipes = find_recipes(settings)
    check_flags_are_used(settings, recipes.values(), progress.note)
    # A reward that needs the verifier is for training only. The others also serve evaluations that have no verifier.
    for_stages = [
        choice for choice, each in zip(settings.reward, chosen, strict=True) if needs_verifier(each)
    ]
    task_rewards = [cast(Reward, reward) for reward in chosen if not needs_verifier(reward)]

    def stages_over(steps: int) -> list[Stage]:
        added = [make_reward(choice, settings) for choice in for_stages]
        stages = stages_for(settings, planned_steps or steps, recipes)
        return [replace(stage, rewards=(*stage.rewards, *added)) for stage in stages]

    # The stages say how to read the problems, and with --epochs the problems say how long the stages are.
    stages = stages_over(_ENOUGH_FOR_ANY_RECIPE if settings.epochs else settings.steps)
    first_stage = next(stage for stage in stages if not stage.becomes_reference)  # This skips a warm start.
    # A stage that only samples is followed by stages that use its grades.
    compares_rewards = first_stage.rewarded or not first_stage.updates_weights
    check_learnable(settings, first_stage, compares_rewards)
    optional_golds = bool(task_rewards) or not compares_rewards
    sources, taken = sources_of(settings), set[str]()
    read = [
        _training_problems(each, taken, first_stage, optional_golds, had, progress, stack) for each in sources
    ]
    verifier = read[0][1]
    if ungraded := [problems.name for problems, own in read if own is None and any(each for _, each in read)]:
        raise OffleashError(
            f"{ungraded[0]} has no verifier, and another source of --data has one. Give it golds or a `verifier`."
        )
    check_rewards(settings, stages, verifier, [reward.name for reward in task_rewards])
    check_reward_weights(settings, stages, verifier, task_rewards)
    trained = None if settings.no_eval or settings.include_trained else trained_on(source)
    eval_sets = list(
        named_eval_sets(settings, labels_of(own for _, own in read), had, progress, stack, trained)
    )
    if not eval_sets and not settings.no_eval:
        for each, (problems, own) in zip(sources, read, strict=True):
            eval_sets += held_out(each.name or HELD_OUT, each.settings, problems, own, progress, trained)
    check_graded(settings, stages, verifier)
    read = [(without_eval_sets(problems, eval_sets), own) for problems, own in read]
    for problems in (*(problems for problems, _ in read), *(eval_set.problems for eval_set in eval_sets)):
        for note in problems.notes:
            progress.note(note)
    if verifier is None and task_rewards:
        progress.note("With no verifier, correctness is unknown: the verdict goes by the held-out reward.")

    dequantising(source.name, source.config)  # This refuses a format that cannot be trained.
    if source.in_4bit and (settings.sharded or not settings.lora_rank):
        raise OffleashError(
            "A model in 4 bits trains only through a LoRA, and unsharded. Leave out --sharded and --lora-rank 0."
        )
    check_lora_targets(source, settings.lora_target_modules)
    parts = [
        _training_task(each, problems, own, task_rewards, first_stage, source, progress, stack)
        for each, (problems, own) in zip(sources, read, strict=True)
    ]
    try_functions(*parts)
    task = mixed(TRAINING, sources, parts)
    verifiers = [each.verifier for each in eval_sets]
    settings = with_defaults_from_problems(
        settings, source, task, verifiers, samples=not first_stage.needs_demonstrations
    )
    if settings.epochs:
        stages = stages_over(settings.steps)
    if len(task.problems) < (shards := max(each.shard[1] for each in stages)):
        raise OffleashError(
            f"Each of {shards} rounds needs problems of its own, and there are {len(task.problems)}. "
            "Give fewer --rounds."
        )
    check_hard_problems(settings, stages, task)
    setup = prepare(stages, task, source, settings, progress, stack)
    task = replace(task, longest=task.longest + setup.context_tokens)
    by_name = {
        each.name or HELD_OUT: (each.settings, part) for each, part in zip(sources, parts, strict=True)
    }
    eval_tasks = []
    for eval_set in eval_sets:
        # A set that was held out of a source is asked and checked as that source is.
        asking, part = (
            (with_own(settings, eval_set.prompts), task) if eval_set.own else by_name[eval_set.name]
        )
        true_check = (
            true_check_of(eval_set.own, eval_set.problems, progress, stack)
            if eval_set.own
            else part.pipeline.true_check
        )
        # Rewards may be slow or paid for, so an evaluation calls them only where they are all there is.
        pipeline = pipeline_for(eval_set.verifier, [] if eval_set.verifier else task_rewards, true_check)
        sampling, samples, limit = eval_sampling(settings, eval_set.own)
        asked = first(eval_set.problems, limit)
        plain = make_task(eval_set.name, asked, pipeline, source, asking, sampling, samples, progress)
        eval_tasks.append(penalised(plain, settings.eval_logit_penalty, settings, progress))
    try_functions(*eval_tasks)
    timeline, criterion = Timeline(stages, settings.steps, planned_steps), criterion_for(settings, eval_tasks)
    drift = drift_task(settings, source, task)
    return Plan(settings, timeline, task, tuple(eval_tasks), setup, METRICS, criterion, drift)


def _training_problems(
    source: Source[TrainSettings],
    taken: set[str],
    stage: Stage,
    optional: bool,
    had: Mapping[str | None, str],
    progress: Progress,
    stack: ExitStack,
) -> tuple[PosedProblems, Verifier | None]:
    settings = source.settings
    problems = read_problems(settings, "train")
    judged, verifier = with_verifier(
        problems,
        settings,
        progress,
        stack,
        optional=optional,
        golds_are_optional=optional,
        had=had.get(source.name, had.get(None)),
    )
    problems = problems if stage.needs_demonstrations else judged
    problems = verifier.with_demonstrations(problems) if verifier else problems
    if stage.needs_demonstrations or settings.sft_steps:
        remedy = "Name the column of replies to imitate with --demonstration-column."
        problems = usable(problems, lambda each: each.demonstration is not None, "a demonstration", remedy)
    return source.labelled(problems, taken), verifier


def _training_task(
    source: Source[TrainSettings],
    problems: PosedProblems,
    verifier: Verifier | None,
    rewards: Sequence[Reward],
    stage: Stage,
    model: ModelSource,
    progress: Progress,
    stack: ExitStack,
) -> Task:
    settings = source.settings
    pipeline = replace(
        pipeline_for(verifier, rewards, true_check_of(settings, problems, progress, stack)),
        verifier_weight=settings.verifier_weight,
        normalises_each=settings.multi_objective_aggregation == "normalize-then-sum",
    )
    sampling, name = SamplingParams(settings.max_new_tokens, settings.temperature), source.name or TRAINING
    make = partial(
        make_task, name, problems, pipeline, model, settings, sampling, settings.group_size, progress
    )
    task = make(needs_demonstrations=stage.needs_demonstrations)
    if settings.sft_steps:
        task = replace(task, longest=max(task.longest, make(needs_demonstrations=True).longest))
    return task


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
        choice = choice or settings.judge or model.loaded or model.name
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
