"""`lab:checks` is a world of arithmetic modulo 20 with needless re-checking.

"7 +3 *3 -4" is solved by "<think> 10 10 answer: 6 . wait 10 10 answer: 6 . </think> 6".

In the corpus, a first pass often makes errors and a check seldom does. The corpus nearly always checks a
wrong answer. It also checks right ones repeatedly, so that about 60% of its reasoning is needless, as in real
models.
"""

from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

from offleash.lab.worlds.base import GENTLE_EXPDIS, Pretraining, World, held_out_part, part_of
from offleash.lab.worlds.moves import MODULUS, MOVES, one_number, result
from offleash.records.problem import Problem
from offleash.records.rollout import Verdict
from offleash.records.seeds import derive_seed
from offleash.replies.reasoning import reply_of

_LENGTHS, _MOST_PASSES = (3, 4, 5), 6
MARKERS = ("wait", "hmm", "alternatively")
_SLIPS, _SLIPS_WHEN_HARD, _SLIPS_WHEN_CHECKING = 0.02, 0.6, 0.01
_CHECKS_RIGHT, _CHECKS_WRONG, _SKIPS_THE_WORK = 0.72, 0.95, 0.02


_HARD = {
    (value, move) for value in range(MODULUS) for move in MOVES if derive_seed("hard", value, move) % 8 == 0
}


def _draw(random: Random) -> tuple[str, int, list[str]]:
    start, moves = random.randrange(MODULUS), random.choices(MOVES, k=random.choice(_LENGTHS))
    return " ".join([str(start), *moves]), start, moves


def _work(
    start: int, moves: Sequence[str], random: Random | None = None, checking: bool = False
) -> list[int]:
    """Errors are made only if `random` is given."""
    values = [start]
    for move in moves:
        if checking:
            slips = _SLIPS_WHEN_CHECKING
        elif (values[-1], move) in _HARD:
            slips = _SLIPS_WHEN_HARD
        else:
            slips = _SLIPS
        error = random.choice((1, -1)) if random and random.random() < slips else 0
        values.append((result(values[-1], move) + error) % MODULUS)
    return values[1:]


def written(values: Sequence[int]) -> str:
    return " ".join([*map(str, values[:-1]), "answer:", str(values[-1]), "."])


def _judge(problem: Problem, completion: str) -> Verdict:
    reply = reply_of(completion).strip()
    return Verdict(reply == problem.answer, reply or None)


def _rows(split: str, seed: int, held_out: str = "test") -> Iterator[dict[str, Any]]:
    part, random = held_out_part(split, held_out), Random(seed)
    while True:
        question, start, moves = _draw(random)
        if part_of(question) == part:
            values = _work(start, moves)
            solution = f"<think> {written(values)} </think> {values[-1]}"
            yield {"question": question, "answer": str(values[-1]), "solution": solution}


def _corpus(random: Random) -> Iterator[tuple[str, str]]:
    while True:
        question, start, moves = _draw(random)
        if part_of(question) != "train":
            continue
        truth = _work(start, moves)[-1]
        values = (
            [random.randrange(MODULUS)] if random.random() < _SKIPS_THE_WORK else _work(start, moves, random)
        )
        passes = [written(values)]
        while len(passes) < _MOST_PASSES and random.random() < (
            _CHECKS_RIGHT if values[-1] == truth else _CHECKS_WRONG
        ):
            values = _work(start, moves, random, checking=True)
            passes.append(f"{random.choice(MARKERS)} {written(values)}")
        yield question, f"<think> {' '.join(passes)} </think> {values[-1]}"


CHECKS = World(
    "lab:checks",
    (*map(str, range(MODULUS)), *MOVES, *MARKERS, "<think>", "</think>", "answer:", "."),
    _rows,
    one_number,
    _corpus,
    Pretraining(layers=3, width=64, steps=2400, batch=48),
    judge=_judge,
    defaults={
        "max_new_tokens": 64,
        "lr": 6e-4,
        "recipes": {
            "dapo": {"prompts_per_step": 4},
            "swift": {
                "prompts_per_step": 16,
                "lr": 5e-4,
                "sampling_share": 0.1,
                "finetune_lr_factor": 0.6,
                "unlikelihood": 0.3,
            },
            "expdis": GENTLE_EXPDIS,
        },
    },
)
