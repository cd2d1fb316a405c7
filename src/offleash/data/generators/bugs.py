"""Generating one-line bugs from a seed, in functions short enough for a small model to fix."""

from collections.abc import Callable, Iterator
from random import Random
from typing import Any, NamedTuple


class _Kind(NamedTuple):
    purpose: str
    body: str
    """`@` marks the place of the bug."""
    right: str
    wrong: tuple[str, ...]
    truth: Callable[[list[int], int], object]


_LOOP = "result = {start}\n    for n in {xs}:\n        {step}\n    return result"
_KINDS = (
    _Kind(
        "Add {k} to the sum of the numbers.",
        _LOOP.format(start="{k}", xs="{xs}", step="result @ n"),
        "+=",
        ("-=", "*=", "="),
        lambda xs, k: sum(xs) + k,
    ),
    _Kind(
        "Count the numbers that are greater than {k}.",
        _LOOP.format(start=0, xs="{xs}", step="if n @ {k}:\n            result += 1"),
        ">",
        ("<", "==", ">="),
        lambda xs, k: sum(n > k for n in xs),
    ),
    _Kind(
        "Multiply each number by {k}.",
        _LOOP.format(start="[]", xs="{xs}", step="result.append(n @ {k})"),
        "*",
        ("+", "-", "//"),
        lambda xs, k: [n * k for n in xs],
    ),
    _Kind(
        "Keep the numbers that are multiples of {k}.",
        _LOOP.format(start="[]", xs="{xs}", step="if n % {k} @ 0:\n            result.append(n)"),
        "==",
        ("!=", "<", ">"),
        lambda xs, k: [n for n in xs if n % k == 0],
    ),
    _Kind(
        "Give the largest number minus {k}.",
        "return @({xs}) - {k}",
        "max",
        ("min", "sum"),
        lambda xs, k: max(xs) - k,
    ),
    _Kind("Give the first {k} numbers.", "return {xs}[@:{k}]", "0", ("1", "2"), lambda xs, k: xs[:k]),
)
_FUNCTIONS = ("solve", "compute", "process", "calculate", "apply", "run", "evaluate", "work")
_LISTS = ("numbers", "values", "items", "xs", "data", "nums")


def purpose_of(row: dict[str, Any]) -> str:
    """Return the function's docstring, which determines the corrected code apart from its names."""
    return str(row["code"]).split('"""')[1]


def bugs(seed: int) -> Iterator[dict[str, Any]]:
    random = Random(seed)
    while True:
        kind, name, k = random.choice(_KINDS), random.choice(_FUNCTIONS), random.randint(2, 9)
        source = f'def {name}({{xs}}):\n    """{kind.purpose}"""\n    {kind.body}'.format(
            xs=random.choice(_LISTS), k=k
        )
        # Each list has k itself, a larger number, and one that is no multiple, so that every bug shows.
        lists = ([k, 3 * k + 1, *random.sample(range(1, 30), length)] for length in (1, 4, 9))
        buggy = source.replace("@", random.choice(kind.wrong))
        yield {
            "question": buggy,
            "answer": None,
            "buggy_code": buggy,
            "code": source.replace("@", kind.right),
            "test_list": [f"assert {name}({xs}) == {kind.truth(xs, k)}" for xs in lists],
        }
