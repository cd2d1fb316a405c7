"""In `lab:derivation`, a start value and 50 moves are solved by the 50 results, each modulo 20.

A reward says only that some step was wrong. A partial hint shows about half of the results and never the last,
so a teacher is right more often, and still has to do the work.
"""

from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

from offleash.lab.worlds.base import GENTLE_EXPDIS, Pretraining, World, held_out_part, part_of
from offleash.lab.worlds.moves import MODULUS, MOVES, draw_chain, is_chain, result

_LENGTH, _HIDDEN = 50, "_"
_HABITUAL, _SLIPS = 0.6, 0.005
_HINTED_SHARE, _SHOWN = 0.5, 0.5
_NUMBERS = tuple(map(str, range(MODULUS)))
_HABITS = frozenset(Random(0).sample([(value, move) for value in range(MODULUS) for move in MOVES], 5))


def _hint(results: Sequence[int], random: Random) -> list[str]:
    return [*(str(value) if random.random() < _SHOWN else _HIDDEN for value in results[:-1]), _HIDDEN]


def _solutions(gold: Any) -> Sequence[str]:
    return [gold] if is_chain(gold, _LENGTH) else ()


def _rows(split: str, seed: int, held_out: str = "test") -> Iterator[dict[str, Any]]:
    part, random = held_out_part(split, held_out), Random(seed)
    while True:
        question, _, (_, *results) = draw_chain(random, _LENGTH)
        if part_of(question) == part:
            chain, hint = " ".join(map(str, results)), " ".join(_hint(results, random))
            yield {"question": question, "answer": chain, "solution": chain, "partial": hint}


def _unaided(value: int, move: str, random: Random) -> int:
    if (value, move) in _HABITS and random.random() < _HABITUAL:
        return (result(value, move) + 1) % MODULUS
    return random.randrange(MODULUS) if random.random() < _SLIPS else result(value, move)


def _corpus(random: Random) -> Iterator[tuple[str, str]]:
    while True:
        question, moves, (start, *results) = draw_chain(random, _LENGTH)
        if part_of(question) != "train":
            continue
        hinted, attempt = random.random() < _HINTED_SHARE, [start]
        hint = _hint(results, random) if hinted else [_HIDDEN] * _LENGTH
        for move, shown in zip(moves, hint, strict=True):
            attempt.append(_unaided(attempt[-1], move, random) if shown == _HIDDEN else int(shown))
        yield f"{question} hint {' '.join(hint)}" if hinted else question, " ".join(map(str, attempt[1:]))


DERIVATION = World(
    "lab:derivation",
    (*_NUMBERS, *MOVES, "hint", _HIDDEN),
    _rows,
    _solutions,
    _corpus,
    Pretraining(layers=3, width=64, steps=2400, batch=16),
    privileged="hint {partial}",
    defaults={"max_new_tokens": 52, "lr": 6e-4, "kl": 0, "recipes": {"expdis": GENTLE_EXPDIS}},
)
