"""Operations modulo 20 that several worlds share. A tiny model learns their 120 facts in a minute."""

from random import Random

MODULUS = 20
MOVES = {"+3": (1, 3), "+8": (1, 8), "-4": (1, -4), "-7": (1, -7), "*3": (3, 0), "*7": (7, 0)}


def result(value: int, move: str) -> int:
    factor, term = MOVES[move]
    return (factor * value + term) % MODULUS


def draw_chain(random: Random, length: int) -> tuple[str, list[str], list[int]]:
    """Return a random question, its moves, and its start value followed by the correct results."""
    values, moves = [random.randrange(MODULUS)], random.choices(list(MOVES), k=length)
    for move in moves:
        values.append(result(values[-1], move))
    return " ".join([str(values[0]), *moves]), moves, values
