"""How one model's samples fail, and how diverse they are."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from random import Random
from typing import Any

from offleash.answers.notation import tidy
from offleash.answers.numbers import read_number
from offleash.audits.samples import KEPT_SAMPLES, Kept, ProblemSamples, Side
from offleash.records.tally import known_mean

_SAMPLES_FOR_4GRAMS = 16


@dataclass(frozen=True)
class SideSummary:
    name: str
    samples: int
    unknown: int
    """Samples with no grade. Every other figure except token entropy leaves them out."""
    outcomes: dict[str, float | None]
    token_entropy: float | None
    answer_entropy: float | None
    distinct_answers: float | None
    """The mean number per problem."""
    distinct_4grams: float | None
    """The share of a problem's 4-grams that are distinct, averaged over problems."""
    settings: dict[str, list[Any]]


def summarise(side: Side, problems: Sequence[ProblemSamples], k: int) -> SideSummary:
    """Diversity grows with the number of samples, so both sides use the same number."""
    random = Random(0)
    entropies, distinct, shares = [], [], []
    misses: dict[str, float] = dict.fromkeys(("wrong", "unanswered", "truncated"), 0.0)
    tells_misses_apart = True
    for problem in problems:
        answered = [(kept, kept.answer()) for kept in random.sample(problem.kept, len(problem.kept))]
        compared = answered[: min(k, KEPT_SAMPLES)]
        if all(answer is not None for _, answer in compared):
            # All samples without an answer count as one answer.
            counts = Counter(canonical_answer(answer or "") for _, answer in compared)
            entropies.append(sum(n / len(compared) * math.log(len(compared) / n) for n in counts.values()))
            distinct.append(len(counts.keys() - {""}))
        shares.append(_distinct_4grams(kept.start or "" for kept, _ in compared[:_SAMPLES_FOR_4GRAMS]))
        misses["truncated"] += problem.misses["truncated"] / problem.graded
        unanswered = _unanswered(problem, answered)
        tells_misses_apart &= unanswered is not None
        misses["unanswered"] += (unanswered or 0) / problem.graded
        misses["wrong"] += (
            problem.graded - problem.correct - problem.misses["truncated"] - (unanswered or 0)
        ) / problem.graded

    known = {
        "wrong": tells_misses_apart,
        "unanswered": tells_misses_apart,
        "truncated": side.knows_truncation,
    }
    with_entropy = sum(problem.entropy_count for problem in problems)
    return SideSummary(
        name=side.name,
        samples=sum(problem.graded for problem in problems),
        unknown=sum(problem.unknown for problem in problems),
        outcomes={
            "correct": known_mean(problem.correct / problem.graded for problem in problems),
            **{kind: total / len(problems) if known[kind] else None for kind, total in misses.items()},
        },
        token_entropy=sum(problem.entropy_sum for problem in problems) / with_entropy
        if with_entropy
        else None,
        answer_entropy=known_mean(entropies) if k > 1 else None,
        distinct_answers=known_mean(distinct) if k > 1 else None,
        distinct_4grams=known_mean(shares) if k > 1 else None,
        settings=side.settings,
    )


def _unanswered(problem: ProblemSamples, answered: Sequence[tuple[Kept, str | None]]) -> float | None:
    """Return how many of a problem's samples give no answer, or None if that cannot be known.

    They are counted if the source has extracted answers, and otherwise estimated from the kept texts.
    """
    unclassified = problem.graded - problem.correct - problem.misses.total()
    if not unclassified:
        return problem.misses["unanswered"]
    answers = [answer for kept, answer in answered if not kept.correct and not kept.truncated]
    if None in answers or False not in problem.examples:
        return None
    return problem.misses["unanswered"] + unclassified * answers.count("") / max(1, len(answers))


@lru_cache(maxsize=4096)
def canonical_answer(answer: str) -> str:
    tidied = tidy(answer[:200])
    number = read_number(tidied)
    return str(number.value) if number else tidied.replace(" ", "")


def _distinct_4grams(texts: Iterable[str]) -> float | None:
    seen: set[tuple[str, ...]] = set()
    total = 0
    for text in texts:
        words = text.split()
        seen.update(zip(words, words[1:], words[2:], words[3:], strict=False))
        total += max(0, len(words) - 3)
    return len(seen) / total if total else None
