"""Prefix hints start the replies to an unsolved problem with the start of its worked solution.

As in POPE (arXiv 2601.18779), a problem gets the shortest hint that earns a reward. That hint is searched for anew
whenever the problem is drawn, so there is no state, and a problem needs to be drawn only once.
"""

from collections.abc import Sequence
from dataclasses import replace

from offleash.methods.hints.cutting import SHARES, hints_for
from offleash.records.problem import Problem
from offleash.records.rollout import TEACHER, Group
from offleash.records.tally import known_mean
from offleash.training.stage import Stage, Step
from offleash.training.task import Task


def with_hints(stage: Stage) -> Stage:
    """Return the stage with a hinted group in place of each group that has no success, where a hint brings one."""

    def collect(step: Step) -> list[Group]:
        groups = stage.collect(step)
        step.record(_metrics([group for group in step.groups if group[0].role != TEACHER]))
        return groups

    return replace(stage, collect=collect, follow_ups=(*stage.follow_ups, give_hints))


def give_hints(step: Step, groups: Sequence[Group]) -> list[Group]:
    """Try ever longer hints on the unsolved problems, all in one batch a length."""
    groups = list(groups)
    untried = {
        place: hint_ids(step.task, group[0].problem)
        for place, group in enumerate(groups)
        if _is_unsolved(group) and group[0].role != TEACHER
    }
    for _ in SHARES:
        hints = {place: left.pop(0) for place, left in untried.items() if left}
        hinted = step.sample_hinted([groups[place][0].problem for place in hints], list(hints.values()))
        for place, group in zip(hints, hinted, strict=True):
            if _is_solved(group):
                groups[place] = group
                del untried[place]
    return groups


def hint_ids(task: Task, problem: Problem) -> list[tuple[int, ...]]:
    """Return the tokens of those of the problem's hints that leave room within the length limit."""
    prompter, verifier = task.of(problem).prompter, task.of(problem).pipeline.verifier
    assert verifier
    prompt = prompter.render(problem)
    starts = (prompter.encode_hint(hint, prompt) for hint in hints_for(problem, verifier))
    return [ids for ids in starts if 0 < len(ids) < task.sampling.max_new_tokens]


def _is_solved(group: Group) -> bool:
    return any(rollout.correct for rollout in group)


def _is_unsolved(group: Group) -> bool:
    """Return whether the group failed. One that the verifier could not grade has not."""
    return not _is_solved(group) and any(rollout.correct is False for rollout in group)


def _metrics(groups: Sequence[Group]) -> dict[str, float | None]:
    plain = [group for group in groups if group[0].hint is None]
    hinted = [group for group in groups if group[0].hint is not None]
    helped = list(filter(_is_solved, hinted))
    return {
        "hints/solved_without": known_mean(map(_is_solved, plain)),
        "hints/solved_with": len(helped) / len(plain) if plain else None,
        "hints/accuracy": known_mean(rollout.correct for group in hinted for rollout in group),
        "hints/mean_length": known_mean(len(group[0].turns[0].ids) for group in helped),
    }
