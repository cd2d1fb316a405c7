"""Modular arithmetic that several worlds share. A tiny model learns the usual 120 facts in a minute."""

from collections.abc import Iterable, Sequence
from random import Random
from typing import Any

MODULUS = 20
MOVES = ("+3", "+8", "-4", "-7", "*3", "*7")


def result(value: int, move: str, modulus: int = MODULUS) -> int:
    return (value * int(move[1:]) if move.startswith("*") else value + int(move)) % modulus


def draw_chain(
    random: Random, length: int, allowed: Sequence[str] = MOVES, modulus: int = MODULUS
) -> tuple[str, list[str], list[int]]:
    """Return a random question, its moves, and its start value followed by the correct results."""
    values, moves = [random.randrange(modulus)], random.choices(allowed, k=length)
    for move in moves:
        values.append(result(values[-1], move, modulus))
    return spaced([values[0], *moves]), moves, values


def is_chain(gold: Any, length: int, modulus: int = MODULUS) -> bool:
    words = gold.split(" ") if isinstance(gold, str) else []
    return len(words) == length and set(words) <= set(map(str, range(modulus)))


def one_number(gold: Any) -> Sequence[str]:
    """The `solutions` of a world whose reply is a single number."""
    return [gold] if is_chain(gold, 1) else ()


def spaced(words: Iterable[object]) -> str:
    return " ".join(map(str, words))
