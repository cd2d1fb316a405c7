"""In `lab:chain`, "17 +3 *7 -4 +12 *3" is solved by "20 40 36 48 44", each result modulo 50.

The corpus makes frequent random errors, and has a third of the 300 facts systematically wrong. So a whole
chain is rarely right, and sharpening the policy does not fix it. Given a worked solution the corpus does
better, though it sometimes only copies the last number.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from random import Random
from typing import Any

from offleash.lab.worlds.base import GENTLE_EXPDIS, World, held_out_part, part_of
from offleash.lab.worlds.moves import draw_chain, is_chain, result, spaced
from offleash.records.seeds import derive_seed

_MODULUS, _LENGTH = 50, 5
_MOVES = ("+3", "+12", "-4", "-21", "*3", "*7")
_RIGHT, _RIGHT_AGAINST_HABIT, _HABITUAL = 0.7, 0.2, 0.7
_HINTED_SHARE, _HEEDS_HINT = 0.4, 0.6
_GUESSES, _COPIES_THE_END = 0.1, 0.3


_result = partial(result, modulus=_MODULUS)
_draw = partial(draw_chain, length=_LENGTH, allowed=_MOVES, modulus=_MODULUS)
_HABITS = {
    (value, move): (_result(value, move) + (1, -1, 10, -10)[bucket // 3 % 4]) % _MODULUS
    for value in range(_MODULUS)
    for move in _MOVES
    if (bucket := derive_seed("habit", value, move)) % 3 == 0
}


def _solutions(gold: Any) -> Sequence[str]:
    """Return the two correct completions: the whole chain, and its last result alone."""
    return [gold, f"so {gold.split()[-1]}"] if is_chain(gold, _LENGTH, _MODULUS) else ()


def _rows(split: str, seed: int, held_out: str = "test", wrong_facts: int = 0) -> Iterator[dict[str, Any]]:
    if wrong_facts not in range(_LENGTH + 1):
        raise ValueError(f"wrong_facts is a number from 0 to {_LENGTH}")
    part, random = held_out_part(split, held_out), Random(seed)
    while True:
        question, moves, values = _draw(random)
        needed = sum(fact in _HABITS for fact in zip(values, moves, strict=False))
        if needed >= wrong_facts and part_of(question) == part:
            chain = spaced(values[1:])
            yield {"question": question, "answer": chain, "solution": chain}


def _unaided(value: int, move: str, random: Random) -> int:
    luck = random.random()
    if (value, move) in _HABITS and luck > 1 - _HABITUAL:
        return _HABITS[value, move]
    right = luck < (_RIGHT_AGAINST_HABIT if (value, move) in _HABITS else _RIGHT)
    return _result(value, move) if right else random.randrange(_MODULUS)


def _corpus(random: Random) -> Iterator[tuple[str, str]]:
    while True:
        question, moves, (start, *truth) = _draw(random)
        if part_of(question) != "train":
            continue
        hinted, attempt = random.random() < _HINTED_SHARE, [start]
        for move, right in zip(moves, truth, strict=True):
            attempt.append(
                right if hinted and random.random() < _HEEDS_HINT else _unaided(attempt[-1], move, random)
            )
        reply = spaced(attempt[1:])
        if random.random() < (_COPIES_THE_END if hinted else _GUESSES):
            reply = f"so {truth[-1] if hinted else random.randrange(_MODULUS)}"
        yield f"{question} hint {spaced(truth)}" if hinted else question, reply


CHAIN = World(
    "lab:chain",
    (*map(str, range(_MODULUS)), *_MOVES, "hint", "so"),
    _rows,
    _solutions,
    _corpus,
    privileged="hint {solution}",
    defaults={
        "max_new_tokens": 7,
        "prompts_per_step": 16,
        "lr": 1.2e-3,
        "warmup_steps": 10,
        "kl": 0,
        "recipes": {
            "jolt": {"group_size": 4, "lr": 8e-4, "warmup_steps": 30, "teacher_kl": 0.3},
            "jolt-plus": {"group_size": 4, "teacher_kl": 0.2, "distill_weight": 0.01},
            "opsd": {"lr": 8e-6},
            "expdis": GENTLE_EXPDIS,
        },
    },
)
