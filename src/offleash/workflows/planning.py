"""The plan of a training run: what it trains on, what it holds out, and how both are judged."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from offleash.engine.draws import Sampling
from offleash.engine.models import ModelSource
from offleash.errors import OffleashError
from offleash.recipes import stages_for
from offleash.records.seeds import digest
from offleash.records.tables import SUFFIXES, source_name
from offleash.rewards.base import RewardMaker
from offleash.rewards.choices import make_reward
from offleash.rewards.functions import FunctionReward
from offleash.rewards.judge import Judge
from offleash.rewards.length import Length
from offleash.rewards.overthinking import Overthinking
from offleash.settings import EnvironmentSettings, EvalSet, TrainSettings
from offleash.tasks.environments.base import PosedProblems
from offleash.tasks.sources import usable
from offleash.tasks.verifiers.base import Verifier
from offleash.training.loop import Plan
from offleash.training.progress import Progress
from offleash.training.stage import Stage
from offleash.training.timeline import Timeline
from offleash.training.trackers import check_trackers
from offleash.workflows.courses import judge_for, make_course, penalised, try_functions
from offleash.workflows.discriminators import equipped
from offleash.workflows.engines import locate_model
from offleash.workflows.problem_sets import first, read_problems, true_check_of, with_verifier
from offleash.workflows.teachers import briefed, separate_teacher

HELD_OUT = "held-out"
_MOST_HELD_OUT = 64
_FOR_CORRECT_ANSWERS = (RewardMaker, Overthinking)
_LAYOUT = ("prompt_column", "answer_column", "prompt_template")
_INHERITED = ("verifier", "verifier_threshold", "true_check", *EnvironmentSettings.model_fields)


@dataclass(frozen=True)
class _Exam:
    name: str
    problems: PosedProblems
    verifier: Verifier | None
    own: EvalSet | None = None


def make_plan(
    settings: TrainSettings, planned_steps: int, tokenizer: Any, progress: Progress, stack: ExitStack
) -> tuple[Plan, ModelSource]:
    """The stages are laid over `planned_steps`, and any further steps go to the last."""
    check_trackers(settings.log_to)
    chosen = [make_reward(choice, settings) for choice in settings.reward]
    rewards = [reward for reward in chosen if not isinstance(reward, _FOR_CORRECT_ANSWERS)]
    stages = [
        replace(
            stage,
            rewards=(*stage.rewards, *(each for each in chosen if isinstance(each, _FOR_CORRECT_ANSWERS))),
            shortens=stage.shortens or any(isinstance(each, Overthinking | Length) for each in chosen),
        )
        for stage in stages_for(settings.model_copy(update={"steps": planned_steps}))
    ]
    stage = next(each for each in stages if not each.anchors)
    _check_learnable(settings, stage)
    problems, verifier = _training_problems(settings, stage, bool(rewards), progress, stack)
    _check_rewards(settings, stages, verifier, [reward.name for reward in rewards])
    exams = list(_named_exams(settings, progress, stack))
    if not exams and not settings.no_eval:
        exams = _held_out(settings, problems, verifier, progress)
    _check_concision(settings, stages, verifier, exams)
    problems = _without_exams(problems, exams)
    for note in (*problems.notes, *(note for exam in exams for note in exam.problems.notes)):
        progress.note(note)
    if verifier is None and rewards:
        progress.note(
            "With no verifier, correctness is unknown: there is no accuracy, pass@k or audit, only reward."
        )

    source = locate_model(settings.model, tokenizer, settings.revision, progress)
    if source.adapter and settings.lora_rank not in (0, getattr(source.adapter, "r", 0)):
        raise OffleashError(
            f"{source.name} is an adapter, and training goes on at its rank. Leave out --lora-rank."
        )
    judge = judge_for(verifier, rewards, true_check_of(settings, progress, stack))
    sampling = Sampling(settings.max_new_tokens, settings.temperature)
    training = partial(
        make_course, "training", problems, judge, source, settings, sampling, settings.group_size, progress
    )
    course = training(imitates=stage.imitates)
    if settings.sft_steps:
        course = replace(course, longest=max(course.longest, training(imitates=True).longest))
    stages, demonstrations = equipped(stages, settings, course, source, progress, stack)
    if len(course.problems) < (shards := max(each.shard[1] for each in stages)):
        raise OffleashError(
            f"Each of {shards} rounds needs problems of its own, and there are {len(course.problems)}. "
            "Give fewer --rounds."
        )
    for function in dict.fromkeys(function for each in stages for function in each.functions):
        try_functions(replace(course, judge=Judge(None, (FunctionReward(function),))))
    teacher = separate_teacher(settings, stages, source, progress)
    briefing, course = briefed(settings, stages, course, [source, *filter(None, [teacher])], progress)
    courses = []
    for exam in exams:
        # Rewards may be slow or paid for, so an evaluation calls them only where they are all there is.
        true_check = true_check_of(exam.own, progress, stack) if exam.own else judge.true_check
        exam_judge = judge_for(exam.verifier, [] if exam.verifier else rewards, true_check)
        sampling, samples, limit = _exam_settings(settings, exam.own)
        asked = first(exam.problems, limit)
        plain = make_course(exam.name, asked, exam_judge, source, settings, sampling, samples, progress)
        courses.append(penalised(plain, settings.eval_logit_penalty, settings, progress))
    usual_lr = stages[-1].usual_lr * (10 if settings.lora_rank or source.adapter else 1)
    lr = usual_lr if settings.lr is None else settings.lr
    return Plan(
        settings,
        Timeline(stages, settings.steps),
        course,
        tuple(courses),
        lr,
        briefing,
        teacher,
        demonstrations,
    ), source


def _check_learnable(settings: TrainSettings, stage: Stage) -> None:
    if settings.no_eval and (settings.eval_data or settings.eval_every):
        raise OffleashError("--no-eval contradicts --eval-data and --eval-every. Leave one side out.")
    if not stage.rewarded:
        if settings.reward:
            model = "demonstrations" if stage.imitates else "a teacher"
            raise OffleashError(
                f"{settings.recipe_name} imitates {model} and uses no reward. Leave out --reward."
            )
    elif settings.group_size < 2:
        raise OffleashError(
            f"{settings.recipe_name} compares the rollouts of a problem. Give a --group-size of 2 or more."
        )
    elif settings.verifier == "none" and not settings.reward:
        raise OffleashError("With --verifier none there is nothing to learn from. Add a --reward.")


def _check_rewards(
    settings: TrainSettings, stages: Sequence[Stage], verifier: Verifier | None, functions: Sequence[str]
) -> None:
    for stage in stages:
        names = [*functions, *(reward.name for reward in stage.rewards)]
        for reward in stage.rewards:
            if names.count(reward.name) > 1:
                raise OffleashError(
                    f"{settings.recipe_name} would pay two rewards called {reward.name}. Leave out that --reward."
                )
            if isinstance(reward, _FOR_CORRECT_ANSWERS) and verifier is None:
                raise OffleashError(
                    f"Only correct answers earn {reward.name}, and nothing says which those are. "
                    "Give golds or a --verifier."
                )


def _check_concision(
    settings: TrainSettings, stages: Sequence[Stage], verifier: Verifier | None, exams: Sequence[_Exam]
) -> None:
    if settings.max_accuracy_loss is not None and not any(exam.verifier for exam in exams):
        raise OffleashError(
            "--max-accuracy-loss needs graded evaluations. Give golds, and leave out --no-eval."
        )
    if verifier is None and not all(stage.learns for stage in stages):
        raise OffleashError(
            f"{settings.recipe_name} learns from its correct samples. Give golds or a --verifier."
        )
    detects = any(stage.shortens for stage in stages)
    for name, used in (("pattern", detects), ("markers", detects or settings.eval_logit_penalty)):
        if getattr(settings, name) and not used:
            raise OffleashError(f"Nothing here uses --{name}. Add --reward overthinking, or leave it out.")


def _training_problems(
    settings: TrainSettings, stage: Stage, has_functions: bool, progress: Progress, stack: ExitStack
) -> tuple[PosedProblems, Verifier | None]:
    problems = read_problems(settings, "train")
    if stage.imitates or settings.sft_steps:
        remedy = "Name the column of replies to imitate with --demonstration-column."
        problems = usable(
            problems, lambda problem: problem.demonstration is not None, "a demonstration", remedy
        )
    judged, verifier = with_verifier(
        problems, settings, progress, stack, optional=has_functions or not stage.rewarded
    )
    return problems if stage.imitates else judged, verifier


def _named_exams(settings: TrainSettings, progress: Progress, stack: ExitStack) -> Iterator[_Exam]:
    names = set()
    for index, own in enumerate(settings.eval_data, 1):
        name = re.sub(
            r"[^\w.+-]+", "-", own.name or _usual_name(own, settings.eval_data) or f"set-{index}"
        ).strip(".-")
        if not name or name.casefold() in names:
            raise OffleashError(
                f"Each set needs a name of its own, and {name!r} is not. Give --eval-data NAME=FILE."
            )
        names.add(name.casefold())
        inherited = {key: getattr(settings, key) for key in _INHERITED}
        own = own.model_copy(
            update={key: value for key, value in inherited.items() if key not in own.model_fields_set}
        )
        layout = {key: getattr(settings, key) for key in _LAYOUT if key not in own.model_fields_set}
        try:
            problems = read_problems(own.model_copy(update=layout), "test")
        except OffleashError:  # It need not have the training file's columns.
            problems = read_problems(own, "test")
        yield _Exam(name, *with_verifier(problems, own, progress, stack, optional=bool(settings.reward)), own)


def _usual_name(own: EvalSet, sets: Sequence[EvalSet]) -> str | None:
    """The task, or the file's name, with its folder's where the name alone says nothing."""
    if own.task or not isinstance(own.data, str | Path):
        return own.task
    path = Path(own.data)
    if path.suffix.lower() not in SUFFIXES:
        return path.name
    shared = sum(Path(source_name(other.data)).stem == path.stem for other in sets) > 1
    generic = path.stem in ("test", "dev", "val", "validation", "train")
    return f"{path.parent.name}-{path.stem}" if shared or generic else path.stem


def _held_out(
    settings: TrainSettings, problems: PosedProblems, verifier: Verifier | None, progress: Progress
) -> list[_Exam]:
    if verifier is None and not settings.reward:
        progress.note("Without golds there is nothing to evaluate, so no problem is held out.")
        return []
    if settings.task:
        size = settings.eval_limit or _MOST_HELD_OUT
        return [
            _Exam(HELD_OUT, read_problems(settings.model_copy(update={"task_size": size}), "test"), verifier)
        ]
    count = settings.eval_limit or max(1, min(_MOST_HELD_OUT, len(problems.problems) // 10))
    if count >= len(problems.problems):
        raise OffleashError(
            f"Holding out {count} of the {len(problems.problems)} problems of {problems.name} leaves none "
            "to train on. Lower --eval-limit, or give --eval-data or --no-eval."
        )
    # By id alone, so that neither the seed nor the order of the rows changes which are held out.
    candidates = [
        problem for problem in problems.problems if verifier is None or verifier.accepts(problem.answer)
    ]
    chosen = sorted(candidates, key=lambda problem: digest(HELD_OUT, problem.id))[:count]
    return [_Exam(HELD_OUT, replace(problems, problems=tuple(chosen), notes=()), verifier)]


def _without_exams(problems: PosedProblems, exams: Sequence[_Exam]) -> PosedProblems:
    for exam in exams:
        asked = {problem.id for problem in exam.problems.problems}
        kept = tuple(problem for problem in problems.problems if problem.id not in asked)
        if not kept:
            raise OffleashError(
                f"Every problem of {problems.name} is in {exam.name}. Give other --eval-data."
            )
        shared = len(problems.problems) - len(kept)
        note = (
            [f"Problems that are also in {exam.name}, and so not trained on: {shared:,}."]
            if shared and exam.own
            else []
        )
        problems = replace(problems, problems=kept, notes=(*problems.notes, *note))
    return problems


def _exam_settings(settings: TrainSettings, own: EvalSet | None) -> tuple[Sampling, int, int | None]:
    def setting(name: str) -> Any:
        choices = (getattr(own, name, None), getattr(settings, f"eval_{name}"), getattr(settings, name, None))
        return next((choice for choice in choices if choice is not None), None)

    sampling = Sampling(*map(setting, ("max_new_tokens", "temperature", "top_p", "top_k")))
    return sampling, setting("samples"), setting("limit")
