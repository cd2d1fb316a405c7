"""The `sums` task asks for one number after two solved examples, so a problem has exactly one correct reply."""

import math
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Any

from offleash.lab.worlds.base import held_out_part, part_of

_EXAMPLES = "15 + 27 = 42\n64 - 9 = 55\n"
_Sum = tuple[str, Sequence[int], int]
"""An operator, its operands and the result."""


def _sum(*numbers: int) -> _Sum:
    return "+", numbers, sum(numbers)


def _difference(first: int, second: int) -> _Sum:
    return "-", sorted((first, second), reverse=True), abs(first - second)


def _product(*numbers: int) -> _Sum:
    return "*", numbers, math.prod(numbers)


KINDS: dict[str, Callable[[Random], _Sum]] = {
    "short sum": lambda random: _sum(random.randint(10, 99), random.randint(2, 19)),
    "sum": lambda random: _sum(random.randint(10, 499), random.randint(10, 499)),
    "difference": lambda random: _difference(random.randint(10, 499), random.randint(10, 499)),
    "three terms": lambda random: _sum(*(random.randint(2, 99) for _ in range(3))),
    "product": lambda random: _product(random.randint(10, 99), random.randint(2, 9)),
    "long product": lambda random: _product(random.randint(11, 99), random.randint(11, 99)),
}


def sums(split: str, seed: int, kind: str | None = None, held_out: str = "test") -> Iterator[dict[str, Any]]:
    """Yield problems of one kind, or of all in turn. The same operands in another order are in the same split."""
    if kind is not None and kind not in KINDS:
        raise ValueError(f"kind is one of {', '.join(KINDS)}")
    random, part = Random(seed), held_out_part(split, held_out)
    while True:
        for name in [kind] if kind else KINDS:
            while True:
                operator, numbers, result = KINDS[name](random)
                asked = f" {operator} ".join(map(str, numbers))
                if part_of(operator, *sorted(numbers)) == part and str(result) not in _EXAMPLES.split():
                    break
            yield {"question": f"{_EXAMPLES}{asked} = ", "answer": str(result), "kind": name}
