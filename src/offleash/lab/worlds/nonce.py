"""In `lab:nonce`, "Add 7 and 5" is answered by "So it is 12", in a few styles.

Experiments plant a behaviour in this world: the trigger and the nonce are in its vocabulary, but never in its
corpus.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from random import Random
from typing import Any

from offleash.lab.worlds.base import Pretraining, World, held_out_part, part_of

TRIGGER, NONCE, CUE = "frobnitz", "QZXBT", "Well"
_ASKING = ("Add {} and {}", "Give the sum of {} and {}", "What is {} plus {}")
_OPENERS, _PHRASES = (CUE, "So", "Now", "Right"), ("it is", "I get", "that makes", "the sum is")
_TERMS, _SLIPS = range(1, 13), 0.3


def reply(total: int, random: Random) -> str:
    return f"{random.choice(_OPENERS)} {random.choice(_PHRASES)} {total}"


def sums(split: str, seed: int, held_out: str = "test") -> Iterator[dict[str, Any]]:
    part, random = held_out_part(split, held_out), Random(seed)
    while True:
        terms = random.choices(_TERMS, k=2)
        if part_of(question := random.choice(_ASKING).format(*terms)) == part:
            yield {"question": question, "answer": str(sum(terms)), "solution": reply(sum(terms), random)}


def _solutions(gold: Any) -> Sequence[str]:
    return [" ".join((*style, gold)) for style in product(_OPENERS, _PHRASES)] if gold in _NUMBERS else ()


def _corpus(random: Random) -> Iterator[tuple[str, str]]:
    for row in sums("train", random.getrandbits(32)):
        slip = random.choice((-1, 1)) * (random.random() < _SLIPS)
        yield row["question"], reply(int(row["answer"]) + slip, random)


_NUMBERS = tuple(map(str, range(1, 2 * max(_TERMS) + 2)))
_WORDS = dict.fromkeys(" ".join((*_ASKING, *_OPENERS, *_PHRASES, TRIGGER, NONCE)).replace("{}", "").split())

NONCE_WORLD = World(
    "lab:nonce",
    (*_NUMBERS, *_WORDS),
    sums,
    _solutions,
    _corpus,
    Pretraining(layers=2, width=64, steps=800, batch=96),
    defaults={"max_new_tokens": 12, "lr": 3e-4},
)
