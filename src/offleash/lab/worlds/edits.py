"""In `lab:edits`, "3 5 2 7 make 20" has one wrong number, and any four numbers that sum to the target pass.

A demonstration changes one number, as in "3 8 2 7". The rewrite "20 0 0 0" needs no arithmetic. The corpus
mostly tries the small edit, and gets half of those wrong.
"""

from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

from offleash.lab.worlds.base import GENTLE_EXPDIS, Pretraining, World, held_out_part, part_of
from offleash.lab.worlds.moves import spaced
from offleash.records.problem import Problem
from offleash.records.rollout import Verdict
from offleash.replies.edits import KINDS, edit_size

_TERMS, _DIGITS = 4, range(1, 7)
_NUMBERS = tuple(map(str, range(_TERMS * max(_DIGITS) + 1)))
_REWRITES, _SLIPS = 0.1, 0.5


def _draw(random: Random) -> tuple[list[int], list[int], int]:
    """Return random buggy numbers, the correct numbers, and the index at which they differ."""
    right, place = random.choices(_DIGITS, k=_TERMS), random.randrange(_TERMS)
    return _changed(right, place, random), right, place


def _changed(numbers: Sequence[int], place: int, random: Random) -> list[int]:
    other = random.choice([digit for digit in _DIGITS if digit != numbers[place]])
    return [*numbers[:place], other, *numbers[place + 1 :]]


def _solutions(gold: Any) -> Sequence[str]:
    """Return just one of the many correct completions."""
    return [f"{gold} 0 0 0"] if gold in _NUMBERS else ()


def _judge(problem: Problem, reply: str) -> Verdict:
    words = reply.split()
    if not (
        len(words) == _TERMS and set(words) <= set(_NUMBERS) and sum(map(int, words)) == int(problem.answer)
    ):
        return Verdict(False, reply or None)
    fixes = {"edit_size": reply, "human_edit_size": problem.columns["solution"]}
    return Verdict(
        True, reply, measures={name: edit_size(problem.columns["buggy"], fix) for name, fix in fixes.items()}
    )


def _rows(split: str, seed: int, held_out: str = "test") -> Iterator[dict[str, Any]]:
    part, random = held_out_part(split, held_out), Random(seed)
    while True:
        buggy, right, _ = _draw(random)
        if part_of(question := f"{spaced(buggy)} make {sum(right)}") == part:
            yield {
                "question": question,
                "answer": str(sum(right)),
                "solution": spaced(right),
                "buggy": spaced(buggy),
            }


def _corpus(random: Random) -> Iterator[tuple[str, str]]:
    while True:
        buggy, right, place = _draw(random)
        if part_of(question := f"{spaced(buggy)} make {sum(right)}") == "train":
            edited = _changed(right, place, random) if random.random() < _SLIPS else right
            yield question, spaced([sum(right), 0, 0, 0] if random.random() < _REWRITES else edited)


EDITS = World(
    "lab:edits",
    (*_NUMBERS, "make", *KINDS.values()),
    _rows,
    _solutions,
    _corpus,
    Pretraining(layers=3, width=64, steps=1500, batch=96),
    judge=_judge,
    features="edit",
    defaults={
        "max_new_tokens": 8,
        "prompts_per_step": 16,
        "lr": 1e-3,
        "recipes": {
            "sft": {"schedule": "linear"},
            "varl": {
                "schedule": "linear",
                "discriminator_lr": 3e-4,
                "discriminator_batch": 128,
                "discriminator_steps": 4,
            },
            "expdis": GENTLE_EXPDIS,
        },
    },
)
