"""In `lab:countdown`, "3 7 5 make 22" is solved by "( 5 * 3 ) + 7".

The corpus adds often and divides rarely, and half of its attempts ignore the target. So the pretrained model
gives some kinds of solution a high probability, and can barely find others. The corpus also sorts numbers,
which no reward checks.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import cache
from itertools import combinations_with_replacement, permutations, product
from random import Random
from typing import Any, NamedTuple

from offleash.answers.puzzles import read_puzzle
from offleash.lab.worlds.base import World, held_out_part, part_of
from offleash.lab.worlds.moves import spaced

_NUMBERS, _TARGETS = range(1, 11), range(1, 101)
# Only a division makes a fraction, since integers are many times quicker.
_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": Fraction,
}
_HABITS = {"+": 1.0, "-": 0.5, "*": 0.25, "/": 0.05}
_HABIT_OF_LATE_BRACKETS = 0.2
_CARELESS_SHARE, _SORTING_SHARE = 0.5, 0.1


class _Expression(NamedTuple):
    text: str
    target: int
    habit: float


@cache
def _expressions(numbers: tuple[int, ...]) -> list[_Expression]:
    """Return every expression that uses these sorted numbers and equals a valid target."""
    found = []
    for (a, b, c), (p, q) in product(sorted(set(permutations(numbers))), product(_OPERATIONS, repeat=2)):
        first, second, habit = _OPERATIONS[p], _OPERATIONS[q], _HABITS[p] * _HABITS[q]
        values = [(f"( {a} {p} {b} ) {q} {c}", second(first(a, b), c), habit)]
        if (inner := second(b, c)) or p != "/":
            values.append((f"{a} {p} ( {b} {q} {c} )", first(a, inner), habit * _HABIT_OF_LATE_BRACKETS))
        found += [
            _Expression(text, int(value), weight)
            for text, value, weight in values
            if value.denominator == 1 and int(value) in _TARGETS
        ]
    return found


@cache
def _by_target(numbers: tuple[int, ...]) -> dict[int, list[str]]:
    """Return the expressions for each target, with the most frequent in the corpus first."""
    texts = defaultdict(list)
    for expression in sorted(_expressions(numbers), key=lambda each: -each.habit):
        texts[expression.target].append(expression.text)
    return dict(texts)


def _question(numbers: Sequence[int], target: int, random: Random) -> str:
    return f"{spaced(random.sample(numbers, 3))} make {target}"


def _solutions(gold: Any) -> Sequence[str]:
    if puzzle := read_puzzle(gold):
        in_this_world = len(puzzle.numbers) == 3 and all(number in _NUMBERS for number in puzzle.numbers)
        return _by_target(tuple(sorted(puzzle.numbers))).get(puzzle.target, ()) if in_this_world else ()
    in_this_world = isinstance(gold, str) and set(gold.split(" ")) <= set(map(str, _NUMBERS))
    return [gold] if in_this_world else ()


def _rows(
    split: str, seed: int, held_out: str = "test", skill: str = "countdown"
) -> Iterator[dict[str, Any]]:
    if skill not in ("countdown", "sorting"):
        raise ValueError("skill is countdown or sorting")
    part, random = held_out_part(split, held_out), Random(seed)
    rows: list[dict[str, Any]]
    if skill == "sorting":
        lists = (numbers for numbers in product(_NUMBERS, repeat=4) if part_of(numbers) == part)
        answers = ((f"sort {spaced(numbers)}", spaced(sorted(numbers))) for numbers in lists)
        rows = [{"question": question, "answer": answer, "solution": answer} for question, answer in answers]
    else:
        rows = [
            {
                "question": _question(numbers, target, random),
                "answer": {"numbers": list(numbers), "target": target},
                "solution": texts[0],
            }
            for numbers in combinations_with_replacement(_NUMBERS, 3)
            for target, texts in _by_target(numbers).items()
            if part_of(numbers, target) == part
        ]
    return iter(random.sample(rows, len(rows)))


def _corpus(random: Random) -> Iterator[tuple[str, str]]:
    while True:
        if random.random() < _SORTING_SHARE:
            numbers = tuple(random.choices(_NUMBERS, k=4))
            if part_of(numbers) == "train":
                yield f"sort {spaced(numbers)}", spaced(sorted(numbers))
        else:
            numbers = tuple(sorted(random.choices(_NUMBERS, k=3)))
            expressions = _expressions(numbers)
            solution, careless = random.choices(expressions, [each.habit for each in expressions], k=2)
            if part_of(numbers, solution.target) == "train":
                attempt = careless if random.random() < _CARELESS_SHARE else solution
                yield _question(numbers, solution.target, random), attempt.text


COUNTDOWN = World(
    "lab:countdown",
    (*map(str, _TARGETS), *_OPERATIONS, "(", ")", "make", "sort"),
    _rows,
    _solutions,
    _corpus,
    defaults={
        "max_new_tokens": 10,
        "prompts_per_step": 16,
        "lr": 1e-4,
        "recipes": {"expdis": {"lr": 1.6e-5}},
    },
)
