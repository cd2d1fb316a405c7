"""`lab:medley` is a world of arithmetic modulo 20 that gives every method something to improve.

"7 +3 *3 -4 +8" is solved by "10 10 6 answer: 14 . wait 10 10 6 answer: 14 .".

The corpus has a third of the facts systematically wrong, follows a hint, and re-checks correct work, which no
demonstration does. The last pass must be right throughout, so guessing seldom works.
"""

import re
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

from offleash.lab.worlds.base import GENTLE_EXPDIS, Pretraining, World, held_out_part, part_of
from offleash.lab.worlds.checks import MARKERS, written
from offleash.lab.worlds.moves import MODULUS, MOVES, draw_chain, is_chain, result
from offleash.records.problem import Problem
from offleash.records.rollout import Verdict
from offleash.records.seeds import derive_seed

_LENGTH, _MOST_PASSES = 4, 4
_SLIPS, _SLIPS_WHEN_CHECKING = 0.1, 0.01
# With only the milder error rate, DAPO takes pass@16 to 100% and leaves nothing to compare.
_SLIPS_BY_HABIT = (0.9, 0.995)
_HINTED_SHARE, _HEEDS_HINT, _CHECKS = 0.3, 0.7, 0.65


def _unaided(value: int, move: str, random: Random, checking: bool) -> int:
    if (bucket := derive_seed("habit", value, move) % 6) < len(_SLIPS_BY_HABIT):
        error = int(random.random() < _SLIPS_BY_HABIT[bucket])
    else:
        slips = random.random() < (_SLIPS_WHEN_CHECKING if checking else _SLIPS)
        error = random.randrange(1, MODULUS) if slips else 0
    return (result(value, move) + error) % MODULUS


def _solutions(gold: Any) -> Sequence[str]:
    """Return the correct completion that has only one pass."""
    return [written(list(map(int, gold.split())))] if is_chain(gold, _LENGTH) else ()


def _judge(problem: Problem, completion: str) -> Verdict:
    last = re.split("|".join(MARKERS), completion)[-1].strip()
    return Verdict(last in _solutions(problem.answer), last or None)


def _rows(split: str, seed: int, held_out: str = "test") -> Iterator[dict[str, Any]]:
    part, random = held_out_part(split, held_out), Random(seed)
    while True:
        question, _, (_, *truth) = draw_chain(random, _LENGTH)
        if part_of(question) == part:
            yield {"question": question, "answer": " ".join(map(str, truth)), "solution": written(truth)}


def _corpus(random: Random) -> Iterator[tuple[str, str]]:
    while True:
        question, moves, (start, *truth) = draw_chain(random, _LENGTH)
        if part_of(question) != "train":
            continue
        hinted, passes = random.random() < _HINTED_SHARE, list[str]()
        while not passes or (len(passes) < _MOST_PASSES and random.random() < _CHECKS):
            values = [start]
            for move, right in zip(moves, truth, strict=True):
                heeds = hinted and random.random() < _HEEDS_HINT
                values.append(right if heeds else _unaided(values[-1], move, random, checking=bool(passes)))
            passes.append(
                f"{random.choice(MARKERS)} {written(values[1:])}" if passes else written(values[1:])
            )
        yield f"{question} hint {written(truth)}" if hinted else question, " ".join(passes)


MEDLEY = World(
    "lab:medley",
    (*map(str, range(MODULUS)), *MOVES, *MARKERS, "answer:", ".", "hint"),
    _rows,
    _solutions,
    _corpus,
    Pretraining(layers=3, width=64, steps=2400, batch=48),
    privileged="hint {solution}",
    judge=_judge,
    defaults={
        "max_new_tokens": 32,
        "lr": 1.5e-3,
        "distill_weight": 0.1,
        "teacher_kl": 0.03,
        "discriminator_lr": 1e-3,
        "discriminator_warmup": 0,
        "recipes": {"dapo": {"lr": 2.2e-3}, "expdis": GENTLE_EXPDIS},
    },
)
