"""The jobs that a study hands to its processes: pilots, and runs with their measures."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from offleash.audits.reading import judged_step
from offleash.commands import caveats
from offleash.commands.train import plan_run, train_beside
from offleash.data.problems import usable
from offleash.engine.devices import choose_device
from offleash.engine.learner import Learner
from offleash.engine.models import load_model
from offleash.engine.packing import Continuation
from offleash.engine.prompts import Prompter
from offleash.engine.selfcheck import make_policy
from offleash.errors import OffleashError
from offleash.loading.locating import locate_model
from offleash.methods.registry import AllSettings
from offleash.plan.defaults import with_defaults
from offleash.plan.problem_sets import read_problems
from offleash.plan.recipes import stages_for
from offleash.plan.sources import with_own
from offleash.processes import claim_process
from offleash.records.problem import Problem
from offleash.records.run import RunFolder
from offleash.reports.progress import TerminalProgress
from offleash.settings import EvalSet, SelectionSettings, TrainSettings, layer, read_settings
from offleash.studies.design import Budget, Variant
from offleash.studies.measures import OTHER_SKILL, Outcome, outcome_of, spent_by
from offleash.training.plan import Plan
from offleash.training.progress import Progress
from offleash.training.regrading import grades_differ

_PILOT_SEED = -1
_PILOT_STEPS = [1 << power for power in range(2, 18)]
_OTHER_SKILL_PROBLEMS = 256
_UNEVALUATED: dict[str, Any] = {
    "no_eval": True,
    "eval_data": [],
    "log_to": [],
    **dict.fromkeys(("eval_every", *SelectionSettings.model_fields)),
}
_CLOSE_ENOUGH = 0.25
_MOST_PILOTS, _MOST_GROWTH = 8, 8


def start_worker(directory: Path) -> None:
    claim_process()
    os.chdir(
        directory
    )  # Workers are kept between calls, and a notebook may have changed its directory since.


def settings_of(variant: Variant) -> TrainSettings:
    with _naming(variant):
        given = read_settings(AllSettings, None, {**variant.options, "dry_run": True})
        return with_defaults(given, None, variant.like)


def plan_of(variant: Variant, steps: int | None, stack: ExitStack) -> Plan:
    """Return the plan of a new run."""
    options = {**variant.options, "steps": steps or _first_pilot(variant), "dry_run": True}
    with _naming(variant):
        given = read_settings(AllSettings, None, options)
        return plan_run(given, None, variant.like, TerminalProgress(quiet=True), stack)


def check(variant: Variant, steps: int | None, seed: int, run: Path) -> None:
    """Check all that a dry run checks, and that a run which has begun still has its problems."""
    place = {"steps": steps, "seed": seed, "out": run} if steps else {"steps": _first_pilot(variant)}
    _train(variant, **place, dry_run=True)


def check_grades(variant: Variant, steps: int, runs: Mapping[Path, Outcome], progress: Progress) -> None:
    """Refuse finished runs, of any arm, that this variant's verifier would grade otherwise today."""
    with ExitStack() as stack:
        eval_sets = plan_of(variant, steps, stack).eval_sets
        today = {
            each.pipeline.graded_by(problem).get("verifier")
            for each in eval_sets
            for problem in each.problems
        }
        for path, outcome in runs.items():
            progress.working("checking the finished runs", 0, 0)
            stored = RunFolder(path).evaluations()
            files = [(file, each) for each in eval_sets for file in stored.get(each.name, {}).values()]
            # A run that was deleted cannot be graded again, so its fingerprints decide.
            if any(grades_differ(*each) for each in files) if files else not today >= set(outcome.verifiers):
                raise OffleashError(
                    f"The verifier has changed since {path} was graded, or differs between the arms, so the runs "
                    "could not be compared. Go back to that verifier, or give another --out."
                )


def calibrate(variant: Variant, budget: Budget, folder: Path) -> tuple[Variant, int]:
    def cost_of(steps: int) -> float:
        shutil.rmtree(folder, ignore_errors=True)
        _train(variant, steps=steps, seed=_PILOT_SEED, out=folder, **_UNEVALUATED)
        cost = spent_by(RunFolder(folder))[budget.unit]
        shutil.rmtree(folder)
        if not cost:
            raise OffleashError(f"{variant.name} generates no tokens. Give [budget] steps or seconds.")
        return cost

    return variant, steps_for(budget.amount * variant.share, cost_of, _first_pilot(variant))


def run(
    variant: Variant,
    steps: int,
    seed: int,
    folder: Path,
    others: Sequence[Path],
    k: int,
    other_skill: EvalSet | None,
) -> tuple[Variant, int, Outcome]:
    """Train and measure one run. The `others` are the study's runs on the same seed."""
    _train(variant, others, steps=steps, seed=seed, out=folder)
    finished = RunFolder(folder)
    outcome = outcome_of(finished, k, caveats.of_run(finished, judged_step(finished) or 0))
    if other_skill:
        settings, problems = settings_of(variant), skill_problems(other_skill)
        outcome.before[OTHER_SKILL] = _loss(settings.model, settings.revision, problems, settings)
        outcome.after[OTHER_SKILL] = _loss(folder, None, problems, settings)
    return variant, seed, outcome


def skill_problems(skill: EvalSet) -> tuple[Problem, ...]:
    remedy = "Name the column of replies with demonstration_column under [other_skill]."
    problems = usable(read_problems(skill, "test"), lambda each: bool(each.demonstration), "a reply", remedy)
    return problems.problems[: skill.limit or _OTHER_SKILL_PROBLEMS]


def _loss(model: Any, revision: str | None, problems: tuple[Problem, ...], settings: TrainSettings) -> float:
    """Return the replies' loss in nats a token, without the task's instruction and system prompt."""
    source = locate_model(model, None, revision, TerminalProgress(quiet=True))
    prompter = Prompter(
        source, with_own(settings, layer("[other_skill]", {"instruction": None, "system_prompt": None}))
    )
    policy, _ = make_policy(load_model(source, choose_device(settings.device)).requires_grad_(False))
    continuations = []
    for problem in problems:
        prompt = prompter.render(problem)
        ids = prompter.encode_demonstration(problem.demonstration or "", prompt)
        continuations.append(Continuation.whole(prompt.ids, ids))
    return -torch.cat(list(Learner(policy).score(continuations).values())).mean().item()


def _first_pilot(variant: Variant) -> int:
    """Return the fewest steps that the recipe allows. If none will do, the run itself says why."""
    settings = settings_of(variant)
    for steps in _PILOT_STEPS:
        with suppress(OffleashError):
            stages_for(settings, steps)
            break
    return steps


def _train(variant: Variant, others: Sequence[Path] = (), **options: Any) -> None:
    with _naming(variant):
        train_beside(
            list(map(RunFolder, others)),
            {"keep_checkpoints": 1, **variant.options, **options},
            variant.like,
        )


@contextmanager
def _naming(variant: Variant) -> Iterator[None]:
    try:
        yield
    except OffleashError as error:
        raise OffleashError(f"In the arm {variant.name}: {error}") from None


def steps_for(budget: float, cost_of: Callable[[int], float], first: int) -> int:
    """Return the number of steps that should spend `budget`, where `cost_of(steps)` runs a pilot.

    A step's cost changes as a model learns, so the pilots grow until one nearly spends the budget. A line
    through the last two gives the final estimate, which allows for a fixed cost that does not depend on the
    steps.
    """
    earlier, steps = (0, 0.0), first
    for _ in range(_MOST_PILOTS):
        cost = cost_of(steps)
        average = cost / steps
        # Clamp the slope, because noise may make it zero or negative.
        slope = min(max((cost - earlier[1]) / (steps - earlier[0]), average / 3), 3 * average)
        estimate = max(1, round(steps + (budget - cost) / slope))
        if abs(cost - budget) <= _CLOSE_ENOUGH * budget or estimate == steps or estimate <= first:
            break
        earlier, steps = (steps, cost), min(estimate, _MOST_GROWTH * steps)
    return estimate
