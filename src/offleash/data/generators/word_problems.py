"""The `word-problems` task tells short stories about small numbers, which a small model works through in prose."""

from collections.abc import Callable, Iterator
from random import Random
from typing import Any, NamedTuple

from offleash.lab.worlds.base import held_out_part, part_of

# At a temperature of 1, or when asked to explain, a model of 135M parameters rambles until it is cut off.
WORD_PROBLEM_DEFAULTS = {
    "max_new_tokens": 128,
    "temperature": 0.5,
    "prompts_per_step": 4,
    "lr": 5e-6,
    "recipes": {"expdis": {"lr": 1e-6}},
}

_NAMES = ("Ann", "Ben", "Carla", "David", "Emma", "Frank", "Grace", "Henry", "Julia", "Leo", "Maria", "Tom")
_THINGS = ("apples", "books", "cards", "coins", "cookies", "marbles", "pencils", "shells", "stamps", "toys")


class _Story(NamedTuple):
    """The texts are templates of the `name`, the `things`, the numbers `a`, `b` and `c`, and the `results`."""

    question: str
    solution: str
    results: Callable[[int, int, int], tuple[int, ...]]
    """The result of each step. The last is the answer."""


_HOW_MANY = "How many {things} does {name} have"
KINDS = {
    "gain": _Story(
        "{name} has {a} {things} and buys {b} more. " + _HOW_MANY + " now?",
        "{name} starts with {a} {things}. Buying {b} more makes {a} + {b} = {results[0]}.",
        lambda a, b, c: (a + b,),
    ),
    "loss": _Story(
        "{name} has {a} {things} and gives away {b}. " + _HOW_MANY + " left?",
        "{name} starts with {a} {things}. Giving away {b} leaves {a} - {b} = {results[0]}.",
        lambda a, b, c: (a - b,),
    ),
    "groups": _Story(
        "{name} has {c} boxes with {b} {things} in each box. " + _HOW_MANY + " in total?",
        "Each of the {c} boxes holds {b} {things}, which makes {c} * {b} = {results[0]}.",
        lambda a, b, c: (c * b,),
    ),
    "two gains": _Story(
        "{name} has {a} {things}, buys {b} more, and then gets {c} more as a gift. " + _HOW_MANY + " now?",
        "Buying {b} more makes {a} + {b} = {results[0]}. The gift makes {results[0]} + {c} = {results[1]}.",
        lambda a, b, c: (a + b, a + b + c),
    ),
    "gain and loss": _Story(
        "{name} has {a} {things}, buys {b} more, and then gives away {c}. " + _HOW_MANY + " now?",
        "Buying {b} more makes {a} + {b} = {results[0]}. Giving away {c} leaves {results[0]} - {c} = {results[1]}.",
        lambda a, b, c: (a + b, a + b - c),
    ),
}


def word_problems(
    split: str, seed: int, kind: str | None = None, held_out: str = "test"
) -> Iterator[dict[str, Any]]:
    """Yield problems of one kind, or of all in turn. A calculation is in one split, whatever its names and order."""
    if kind is not None and kind not in KINDS:
        raise ValueError(f"kind is one of {', '.join(KINDS)}")
    random, part = Random(seed), held_out_part(split, held_out)
    while True:
        for name in [kind] if kind else KINDS:
            yield _problem(name, part, random)


def _problem(kind: str, part: str, random: Random) -> dict[str, Any]:
    story = KINDS[kind]
    while True:
        numbers = {"a": random.randint(3, 12), "b": random.randint(2, 8), "c": random.randint(2, 6)}
        told = sorted(number for letter, number in numbers.items() if f"{{{letter}}}" in story.question)
        results = story.results(*numbers.values())
        # A reply that only repeats the story must not end on the answer.
        if results[-1] > 1 and results[-1] not in told and part_of(kind, *told) == part:
            break
    words = {"name": random.choice(_NAMES), "things": random.choice(_THINGS), "results": results, **numbers}
    return {
        "question": story.question.format_map(words),
        "answer": str(results[-1]),
        "solution": f"{story.solution.format_map(words)} The answer is {results[-1]}.",
        "kind": kind,
    }
