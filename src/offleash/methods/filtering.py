"""Filters rollouts into a set to fine-tune on, and counts what each rule dropped."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, islice

from offleash.grading.verifiers.functions import UserFunction
from offleash.records.rollout import Rollout
from offleash.records.seeds import digest
from offleash.training.rewards.base import attempt_of

_ROLLOUTS_AT_ONCE = 256
SHORTEST_SPAN, REPEATS = 40, 4


@dataclass(frozen=True)
class Rule:
    name: str
    """Describes the rollouts that the rule drops."""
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


def loops(text: str) -> bool:
    """Return whether a span of 40 characters or more occurs four times in a row.

    A regular expression would take quadratic time. Instead, the search doubles a block size. A loop whose
    period is between that size and twice that size must cover a whole block, which recurs one period later.
    """
    size = SHORTEST_SPAN
    while REPEATS * size <= len(text):
        for start in range(0, len(text) - 2 * size + 1, size):
            block, again = text[start : start + size], start + size - 1
            while (again := text.find(block, again + 1, start + 3 * size)) >= 0:
                if _recurs(text, start, again):
                    return True
        size *= 2
    return False


def _recurs(text: str, start: int, again: int) -> bool:
    """Return whether the text around `start` equals that around `again` for long enough to make a loop."""
    needed = (REPEATS - 1) * (again - start)
    before = 0
    while before < min(start, needed) and text[start - before - 1] == text[again - before - 1]:
        before += 1
    after = needed - before
    return text.startswith(text[start : start + after], again) and again + after <= len(text)
