"""This module filters rollouts into a set to fine-tune on, and counts what each rule dropped."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, islice

from offleash.grading.verifiers.functions import UserFunction
from offleash.records.rollout import Rollout
from offleash.records.seeds import digest
from offleash.replies.loops import loops
from offleash.training.rewards.base import attempt_of

_ROLLOUTS_AT_ONCE = 256


@dataclass(frozen=True)
class Rule:
    """A rule says which rollouts of a batch to keep."""

    name: str
    """The name describes the rollouts that the rule drops."""
    keeps: Callable[[Sequence[Rollout]], Iterable[bool | None]]


CORRECT = Rule("incorrect", lambda rollouts: (rollout.correct for rollout in rollouts))
FINISHED = Rule("unfinished", lambda rollouts: (not rollout.truncated for rollout in rollouts))
NOT_LOOPING = Rule("looping", lambda rollouts: (not any(map(loops, rollout.replies)) for rollout in rollouts))


def users_rule(function: UserFunction) -> Rule:
    """Make a rule from a function that is called like a reward. The rule keeps what scores above 0."""

    def keeps(rollouts: Sequence[Rollout]) -> list[bool]:
        return [(score.value or 0) > 0 for score in function(list(map(attempt_of, rollouts)))]

    return Rule(f"by {function.name}", keeps)


def filter_rollouts(
    pool: Iterable[Rollout], rules: Sequence[Rule], *, shortest: bool, limit: int
) -> tuple[list[Rollout], dict[str, float]]:
    """Return the kept rollouts, and the counts as metrics.

    A rollout counts against the first rule that drops it. With `shortest`, only the shortest rollout of each
    problem is kept.
    """
    dropped = dict.fromkeys((rule.name for rule in rules), 0)
    passed = 0

    def passing() -> Iterator[Rollout]:
        nonlocal passed
        remaining = iter(pool)
        while batch := list(islice(remaining, _ROLLOUTS_AT_ONCE)):
            for rule in rules:
                kept = list(compress(batch, rule.keeps(batch))) if batch else []
                dropped[rule.name] += len(batch) - len(kept)
                batch = kept
            passed += len(batch)
            yield from batch

    if shortest:
        best: dict[str, Rollout] = {}
        for rollout in passing():
            rival = best.get(rollout.problem.id, rollout)
            best[rollout.problem.id] = min(rival, rollout, key=lambda each: (each.length, _tie_breaker(each)))
        dropped["not the shortest"] = passed - len(best)
        # Choose by the problem's id, which is a hash. A tie-breaker that has already won among many rollouts
        # would favour the problems that are solved often.
        chosen, passed = heapq.nsmallest(limit, best.values(), key=lambda each: each.problem.id), len(best)
    else:
        chosen = heapq.nsmallest(limit, passing(), key=_tie_breaker)
    dropped["over the limit"] = passed - len(chosen)
    return chosen, {
        "pool/size": sum(dropped.values()) + len(chosen),
        **{f"pool/dropped/{name}": count for name, count in dropped.items()},
        "pool/kept": len(chosen),
    }


def _tie_breaker(rollout: Rollout) -> str:
    """Return a hash that breaks ties as if at random, but identically in every process."""
    return digest(rollout.key, rollout.problem.id)
