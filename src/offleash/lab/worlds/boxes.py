"""In `lab:boxes`, "box 7 12" asks what is in box 12 of shelf 7, which only a tool can tell.

The corpus mostly guesses, and the boxes' contents in it are random. So the pretrained model knows how to call
the tool, but seldom does.
"""

from collections.abc import Iterator
from itertools import product
from random import Random
from typing import Any

from offleash.lab.worlds.base import GENTLE_EXPDIS, Pretraining, World, held_out_part, part_of
from offleash.lab.worlds.moves import MODULUS, one_number
from offleash.records.seeds import derive_seed

_NUMBERS = range(MODULUS)
_CALL = ('{"name":"look","arguments":{"shelf":', ',"box":', "}}")
_LOOKS = 0.1


def look(shelf: int, box: int) -> int:
    """What a box holds."""
    return derive_seed("content", shelf, box) % len(_NUMBERS)


def _rows(split: str, seed: int, held_out: str = "test") -> Iterator[dict[str, Any]]:
    part = held_out_part(split, held_out)
    rows = [
        {"question": f"box {shelf} {box}", "answer": str(look(shelf, box)), "solution": str(look(shelf, box))}
        for shelf, box in product(_NUMBERS, repeat=2)
        if part_of(shelf, box) == part
    ]
    return iter(Random(seed).sample(rows, len(rows)))


def _corpus(random: Random) -> Iterator[tuple[str, str]]:
    while True:
        shelf, box, content = random.choices(_NUMBERS, k=3)
        if part_of(shelf, box) == "train":
            question, call = f"box {shelf} {box}", f"{_CALL[0]} {shelf} {_CALL[1]} {box} {_CALL[2]}"
            yield question, call if random.random() < _LOOKS else str(random.choice(_NUMBERS))
            yield f"{question} <reply> {call} <end> {content}", str(content)


BOXES = World(
    "lab:boxes",
    (*map(str, _NUMBERS), *_CALL, "box"),
    _rows,
    one_number,
    _corpus,
    Pretraining(layers=2, width=48, steps=600),
    tools=(look,),
    defaults={"max_new_tokens": 12, "lr": 1e-3, "recipes": {"expdis": GENTLE_EXPDIS}},
)
