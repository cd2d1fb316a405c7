"""`auto` looks at the problems, and samples the starting model on some of them, before it chooses its settings.

The probe has a fixed seed, and its size follows from what it finds. The clock decides nothing.
"""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from statistics import fmean

from offleash.answers import gold_text
from offleash.engine.distributed.worker_group import WorkerGroup
from offleash.engine.models import ModelSource
from offleash.engine.sampling.base import Sampler
from offleash.errors import OffleashError
from offleash.grading.verifiers.choosing import choose_verifier
from offleash.grading.verifiers.functions import FunctionVerifier
from offleash.loading.engines import start_engine
from offleash.methods.auto import Choice, Examples, Findings, choose, needs_more_samples, tokens_in_a_step
from offleash.methods.registry import RECIPES, AllSettings
from offleash.plan.defaults import with_defaults
from offleash.plan.eval_sets import in_order_of_holding_out
from offleash.plan.planning import make_plan
from offleash.records.config import Beginning
from offleash.records.problem import Problem
from offleash.records.rollout import Group
from offleash.replies.reasoning import reply_of
from offleash.reports.progress import TerminalProgress
from offleash.settings import (
    EvalSettings,
    Layer,
    ServerSettings,
    TrainSettings,
    as_flags,
    layer,
    resolve,
    values_of,
)
from offleash.training.stage import Stage
from offleash.training.task import GroupRequest, Task

AUTO = "auto"
"""Both the recipe's name, and the origin of the settings that it chose."""

_PROBLEMS_BY_ROUND, _SAMPLES, _SEED = (8, 32, 64), 8, 0
_EXAMPLES_READ, _LONGEST_REASONING = 256, 4096
_OF_ONE_RIGHT_REPLY = {"label", "json", "tool-call", "exact", "verbatim"}
_CHARACTERS_AROUND_A_BARE_ANSWER = 20
_BY_CAUTION: list[Examples] = [
    "bare answers",
    "none",
    "good replies",
    "worked solutions",
    "the one right reply",
]
"""A mixture is treated as the first of these that any of its sources has."""
_OF_THE_PROBE = {*EvalSettings.model_fields, "reward"} - {
    *ServerSettings.model_fields,
    "markers",
    "torch_compile",
}


def with_auto_choices(
    given: TrainSettings,
    model: ModelSource,
    begun: Beginning | None,
    workers: WorkerGroup | None,
    progress: TerminalProgress,
) -> TrainSettings:
    """Put what `auto` chooses below the given settings. Without `workers`, it goes by the problems alone."""
    own = {name: choice for name, choice in given.layer().items() if name != "recipe"}
    if begun:
        return resolve(AllSettings, own, _as_chosen_before(begun))
    with ExitStack() as stack:
        found, seconds = _look(given, model, workers, progress, stack)
    choices = choose(found, given)
    chosen = {name: value for choice in choices for name, value in choice.settings.items()}
    settings = resolve(AllSettings, own, layer(AUTO, chosen))
    _explain(choices, settings, found, seconds, progress)
    return settings


def _as_chosen_before(begun: Beginning) -> Layer:
    chosen = {name: begun.settings[name] for name, origin in begun.origins.items() if origin == AUTO}
    # A config.json may come from anyone, so it supplies no text that could name code or an address.
    if chosen.get("recipe") not in RECIPES:
        raise OffleashError(
            f"The run in --out began with the recipe {begun.settings['recipe']}. Name that, or give another --out."
        )
    is_harmless = {name: isinstance(value, int | float) or value == AUTO for name, value in chosen.items()}
    return layer(
        AUTO, {name: value for name, value in chosen.items() if is_harmless[name] or name == "recipe"}
    )


def _look(
    given: TrainSettings,
    model: ModelSource,
    workers: WorkerGroup | None,
    progress: TerminalProgress,
    stack: ExitStack,
) -> tuple[Findings, float]:
    """Return the findings, and the seconds that sampling took."""

    def probe(settings: TrainSettings) -> Stage:
        return Stage("probe", lambda groups: [], rewarded=bool(settings.reward))

    asked = {name: choice for name, choice in given.layer().items() if name in _OF_THE_PROBE}
    own = layer(AUTO, {"recipe": probe, "no_eval": True})
    settings = with_defaults(resolve(AllSettings, own, asked), model, None)
    task = make_plan(settings, model, None, None, TerminalProgress(quiet=True), stack).task
    # These are the last problems that any run would hold out.
    problems = in_order_of_holding_out(task.problems)[::-1]
    found = _from_the_problems(task, problems, "max_new_tokens" not in settings.layer())
    if workers is None:
        return found, 0
    with workers.temporary_members():
        sampler = start_engine(workers, model, settings, progress, frozen=True).sampler
        started = time.monotonic()
        found = _with_samples(found, given, task, problems, model, sampler, progress)
        return found, time.monotonic() - started


def _from_the_problems(task: Task, problems: Sequence[Problem], limit_is_open: bool) -> Findings:
    kinds = {_examples_of(source) for source in task.sources}
    examples = next(each for each in _BY_CAUTION if each in kinds)
    read = problems[:_EXAMPLES_READ]
    lengths = [len(task.demonstration(each).ids) for each in read if each.demonstration is not None]
    prompts = [task.of(each).prompter.render(each).ids for each in read]
    is_imitable = examples not in ("none", "bare answers")
    return Findings(
        problems=min(len(source.problems) for source in task.sources),
        has_verifier=task.pipeline.verifier is not None,
        examples=examples,
        example_lengths=lengths,
        prompt_tokens=fmean(map(len, prompts)) - len(os.path.commonprefix(prompts)),  # noqa: RUF071
        limit=max(task.sampling.max_new_tokens, *(lengths if is_imitable and limit_is_open else ()), 1),
        limit_is_open=limit_is_open,
    )


def _examples_of(task: Task) -> Examples:
    shown, verifier = [each for each in task.problems if each.demonstration], task.pipeline.verifier
    if len(shown) < 0.9 * len(task.problems):
        return "none"
    tried = in_order_of_holding_out(shown)[-16:]
    is_bare = fmean(map(_is_bare, tried)) > 0.5
    if verifier is None:  # A column of prose may have been read as golds.
        is_short = (
            fmean(len(each.demonstration or "") for each in tried) <= 2 * _CHARACTERS_AROUND_A_BARE_ANSWER
        )
        return "bare answers" if is_bare and is_short else "good replies"
    grades = [
        rollout.correct for (rollout,) in task.pipeline([(task.demonstration(each),) for each in tried])
    ]
    if grades.count(False) > len(grades) / 2:
        return "bare answers"
    kind = choose_verifier(shown).verifier if isinstance(verifier, FunctionVerifier) else verifier.name
    if kind in _OF_ONE_RIGHT_REPLY and (is_bare or kind in ("json", "tool-call")):
        return "the one right reply"
    if is_bare:
        return "bare answers"
    has_golds = all(gold_text(each.answer) and not each.gold_is_implied for each in tried)
    return "worked solutions" if has_golds else "good replies"


def _is_bare(problem: Problem) -> bool:
    gold, reply = gold_text(problem.answer), problem.demonstration or ""
    return bool(gold) and gold in reply and len(reply) <= len(gold) + _CHARACTERS_AROUND_A_BARE_ANSWER


def _with_samples(
    found: Findings,
    given: TrainSettings,
    task: Task,
    problems: Sequence[Problem],
    model: ModelSource,
    sampler: Sampler,
    progress: TerminalProgress,
) -> Findings:
    def sample(chosen: Sequence[Problem], limit: int) -> list[Group]:
        def limited(each: Task) -> Task:
            parts = {name: limited(part) for name, part in each.parts.items()}
            return replace(each, sampling=replace(each.sampling, max_new_tokens=limit), parts=parts)

        requests = [GroupRequest("probe", each, range(_SAMPLES)) for each in chosen]
        return limited(task).sample_groups(sampler, requests, _SEED, partial(progress.working, "probing"))

    room = (model.context or _LONGEST_REASONING) - (task.longest - task.sampling.max_new_tokens)
    for count in _PROBLEMS_BY_ROUND:
        more = sample(problems[len(found.groups) : count], found.limit)
        while (
            found.limit_is_open and _are_still_reasoning(more) and found.limit < min(room, _LONGEST_REASONING)
        ):
            found = replace(found, limit=min(4 * found.limit, room, _LONGEST_REASONING))
            more = sample(problems[len(found.groups) : count], found.limit)
        found = replace(found, groups=[*found.groups, *more])
        if count >= len(problems) or not needs_more_samples(found, given):
            break
    return found


def _are_still_reasoning(groups: Sequence[Group]) -> bool:
    rollouts = [rollout for group in groups for rollout in group]
    return (
        fmean(each.truncated and not reply_of(each.text, each.in_reasoning).strip() for each in rollouts)
        > 0.3
    )


def _explain(
    choices: Sequence[Choice],
    settings: TrainSettings,
    found: Findings,
    seconds: float,
    progress: TerminalProgress,
) -> None:
    taken = values_of({name: choice for name, choice in settings.layer().items() if choice.origin == AUTO})
    if rollouts := found.rollouts:
        right = f"{len(found.successes) / len(rollouts):.0%} were right, and " * found.has_verifier
        progress.say(
            f"The probe sampled {len(rollouts):,} replies to {len(found.groups):,} training problems: {right}"
            f"{fmean(each.truncated for each in rollouts):.0%} were cut off at {found.limit:,} tokens."
        )
    else:
        progress.say("Without --probe, these choices rest on the problems alone.")
    for choice in choices:
        if own := {name: value for name, value in choice.settings.items() if taken.get(name)}:
            words = f"{own.pop('recipe', '')} {as_flags(own)}".strip()
            progress.say(f"  {words}: {choice.reason}")
    flags = as_flags({name: value for name, value in taken.items() if name != "recipe"})
    progress.say(f"To repeat that, beside your own flags: offleash train {settings.recipe} {flags}")
    if rollouts:
        probed = len(found.groups) * found.prompt_tokens + sum(len(each.ids) for each in rollouts)
        twenty = 20 * seconds * tokens_in_a_step(found, dict(settings)) / probed
        progress.say(f"Twenty steps should take roughly {twenty:,.0f} s.")
