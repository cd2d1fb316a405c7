"""In `lab:calculator`, a problem holds the log of a faulty calculator, and a `?` marks where it went wrong.

"7 a +3 10 b *3 11 ?" is solved by "<think> a 10 b answer: 11 . wait a 10 b answer: 10 . </think> 10".

The first pass must read out the log, as a model must take what a tool returns. So training cannot remove its
errors, and only a check, which works the moves out by hand, corrects them. The corpus also checks sound logs.
"""

from collections.abc import Iterator, Sequence
from random import Random
from typing import Any, NamedTuple

from offleash.lab.worlds.base import GENTLE_EXPDIS, Pretraining, World, held_out_part, part_of
from offleash.lab.worlds.checks import MARKERS
from offleash.lab.worlds.moves import MODULUS, MOVES, one_number, result
from offleash.records.problem import Problem
from offleash.records.rollout import Verdict
from offleash.replies.reasoning import reply_of

_LABELS, _USUAL, _LONGER = "abcdefghij", range(2, 9), range(9, 11)
_FAULTY, _MOST_CHECKS = 0.05, 3
_CHECKS_RIGHT, _CHECKS_WRONG = 0.6, 0.95


class _Log(NamedTuple):
    question: str
    shown: list[int]
    right: list[int]


def _draw(random: Random, lengths: Sequence[int]) -> _Log:
    start = random.randrange(MODULUS)
    words, shown, right = [str(start)], [start], [start]
    for label in _LABELS[: random.choice(lengths)]:
        move = random.choice(MOVES)
        error = random.choice((1, -1)) if random.random() < _FAULTY else 0
        shown.append((result(shown[-1], move) + error) % MODULUS)
        right.append(result(right[-1], move))
        words += [label, move, str(shown[-1]), *["?"] * bool(error)]
    return _Log(" ".join(words), shown[1:], right[1:])


def _written(values: Sequence[int]) -> str:
    steps = [f"{label} {value}" for label, value in zip(_LABELS, values[:-1], strict=False)]
    return " ".join([*steps, _LABELS[len(steps)], "answer:", str(values[-1]), "."])


def _judge(problem: Problem, completion: str) -> Verdict:
    """Pass a completion that reads out the log, and replies with the right result of its last pass."""
    reply = reply_of(completion).strip()
    reads_the_log = completion.startswith(f"<think> {problem.columns.get('log')}")
    follows = completion.endswith(f"answer: {reply} . </think> {reply}")
    return Verdict(reads_the_log and follows and reply == problem.answer, reply or None)


def _rows(split: str, seed: int, held_out: str = "test", longer: bool = False) -> Iterator[dict[str, Any]]:
    part, random = held_out_part(split, held_out), Random(seed)
    while True:
        question, shown, right = _draw(random, _LONGER if longer and split == "test" else _USUAL)
        if part_of(question) == part:
            check = "" if shown[-1] == right[-1] else f" wait {_written(right)}"
            solution = f"<think> {_written(shown)}{check} </think> {right[-1]}"
            yield {
                "question": question,
                "answer": str(right[-1]),
                "solution": solution,
                "log": _written(shown),
            }


def _corpus(random: Random) -> Iterator[tuple[str, str]]:
    while True:
        question, values, right = _draw(random, (*_USUAL, *_LONGER))
        if part_of(question) != "train":
            continue
        passes = [_written(values)]
        while len(passes) <= _MOST_CHECKS and random.random() < (
            _CHECKS_RIGHT if values == right else _CHECKS_WRONG
        ):
            values = right
            passes.append(f"{random.choice(MARKERS)} {_written(values)}")
        yield question, f"<think> {' '.join(passes)} </think> {values[-1]}"


CALCULATOR = World(
    "lab:calculator",
    (*map(str, range(MODULUS)), *MOVES, *_LABELS, *MARKERS, "?", "<think>", "</think>", "answer:", "."),
    _rows,
    one_number,
    _corpus,
    Pretraining(layers=3, width=64, steps=3000, batch=24),
    judge=_judge,
    defaults={"max_new_tokens": 100, "lr": 3e-4, "recipes": {"expdis": GENTLE_EXPDIS}},
)
