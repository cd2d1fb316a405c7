"""In each round of ExpDis, explorers chase novelty, and the student is fine-tuned on what passes a filter.

The student meets its explorers only through that filtered text, so it never pays for their exploring.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from offleash.errors import OffleashError
from offleash.grading.verifiers.functions import UserFunction
from offleash.methods.expdis.baseline import expdis_dapo
from offleash.methods.expdis.novelty import Novelty
from offleash.methods.expdis.settings import ExpDisSettings
from offleash.methods.filtering import CORRECT, FINISHED, NOT_LOOPING, filter_rollouts, users_rule
from offleash.methods.sft import imitate
from offleash.records.rollout import Group
from offleash.training.setup import Setup
from offleash.training.stage import Stage, Step

_ROUNDS, _EXPLORERS = 4, 3
_NOVELTY_WEIGHTS, _LONE_WEIGHT = (0.75, 0.5, 0.35, 0.25), 0.5


def expdis(settings: ExpDisSettings, student_recipe: Sequence[Stage] = ()) -> list[Stage]:
    """Return the stages of all rounds. The student's RL is the explorers' without novelty, or `student_recipe`."""
    if len(student_recipe) > 1 or any(stage.needs_demonstrations for stage in student_recipe):
        raise OffleashError(
            "--student-recipe must be of one stage, which samples. Give one such as jolt-plus."
        )
    [rl], rounds = expdis_dapo(settings), rounds_of(settings)
    student_rl = student_recipe[0] if student_recipe else rl
    functions = tuple(map(UserFunction, settings.filter_rule))

    def prepare(setup: Setup) -> None:
        for function in functions:
            setup.try_function(function)

    stages: list[Stage] = []
    student = None
    for number, round_plan in enumerate(rounds, 1):
        explorers = [
            replace(
                rl,
                name=f"explorer {number}.{index}",
                role="explorer",
                start=student,
                steps=steps,
                rewards=(*rl.rewards, Novelty(settings.novelty, round_plan.novelty_weight)),
                lr_factor=settings.explorer_lr_factor,
            )
            for index, steps in enumerate(round_plan.explorer_steps, 1)
        ]
        tuning = replace(
            _filter_and_fine_tune(f"fine-tuning {number}", explorers, functions, settings),
            start=student,
            prepare=prepare,
        )
        student_stage = replace(
            student_rl, name=f"student {number}", start=tuning.name, steps=round_plan.student_steps
        )
        stages += [
            replace(stage, round=number, shard=(number - 1, len(rounds)))
            for stage in (*explorers, tuning, student_stage)
            if stage.steps
        ]
        student = stages[-1].name
    return stages


def _filter_and_fine_tune(
    name: str, explorers: Sequence[Stage], functions: tuple[UserFunction, ...], settings: ExpDisSettings
) -> Stage:
    """Return the stage that filters the explorers' rollouts in its first step. Each of its steps is one epoch."""
    filtered = not settings.no_filter
    rules = [*((CORRECT, FINISHED, NOT_LOOPING) if filtered else ()), *map(users_rule, functions)]

    def collect(step: Step) -> list[Group]:
        if not step.opens_stage:
            return step.copies(step.logged([name], trained_only=True))
        for function in functions:
            function.trainer_state = step.trainer_state
        pool = step.logged([explorer.name for explorer in explorers], trained_only=True)
        kept, counts = filter_rollouts(pool, rules, shortest=filtered, limit=settings.finetune_limit)
        step.record(counts)
        if not kept:
            step.progress.note(
                f"No explorer's rollout passed the filter, so {name} leaves the student as it was."
            )
        return step.copies(kept)

    return Stage(
        name,
        imitate,
        collect,
        rewarded=False,
        lr_factor=settings.finetune_lr_factor,
        batch=settings.finetune_batch,
        steps=settings.finetune_epochs,
    )


@dataclass(frozen=True)
class Round:
    novelty_weight: float
    explorer_steps: list[int]
    student_steps: int


def rounds_of(settings: ExpDisSettings) -> list[Round]:
    """Return the rounds. Their number and size are the paper's, unless the settings or too few steps say otherwise."""
    steps, epochs, practises = settings.steps, settings.finetune_epochs, settings.explorer_share < 1
    listed = len(settings.novelty_weight) if len(settings.novelty_weight) > 1 else None
    affordable = steps // ((settings.explorers or _EXPLORERS) + epochs + practises)
    rounds = settings.rounds or listed or max(1, min(_ROUNDS, affordable))
    explorers = settings.explorers or max(1, min(_EXPLORERS, steps // rounds - epochs - practises))
    if steps < (least := rounds * (explorers + epochs + practises)):
        raise OffleashError(
            f"With --rounds {rounds} and --explorers {explorers}, expdis needs a step for each explorer, "
            f"epoch of fine-tuning and student. Give --steps {least} or more."
        )
    reinforcing = steps - rounds * epochs
    exploring = round(reinforcing * settings.explorer_share)
    exploring = min(max(exploring, rounds * explorers), reinforcing - rounds * practises)
    shares = zip(_evenly(exploring, rounds), _evenly(reinforcing - exploring, rounds), strict=True)
    return [
        Round(weight, _evenly(of_explorers, explorers), of_student)
        for weight, (of_explorers, of_student) in zip(_weights(settings, rounds), shares, strict=True)
    ]


def _weights(settings: ExpDisSettings, rounds: int) -> list[float]:
    import numpy as np  # It is slow to import, and `--help` imports this module.

    given = settings.novelty_weight
    if len(given) not in (0, 1, rounds):
        raise OffleashError(
            f"--novelty-weight has {len(given)} values for --rounds {rounds}. Give one, or one for each round."
        )
    if given:
        return given * (rounds // len(given))
    if rounds == 1:
        return [_LONE_WEIGHT]
    return list(map(float, np.interp(np.linspace(0, _ROUNDS - 1, rounds), range(_ROUNDS), _NOVELTY_WEIGHTS)))


def _evenly(total: int, parts: int) -> list[int]:
    return [total // parts + (index < total % parts) for index in range(parts)]
