"""Stretches of a text, and how many of its words or tokens they take."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from operator import itemgetter

Span = tuple[int, int]

# The bound cuts up text without spaces, such as a row of zeros.
WORD = re.compile(r"\S{1,40}")
_START, _END = itemgetter(0), itemgetter(1)


def words_of(text: str) -> list[Span]:
    return [word.span() for word in WORD.finditer(text)]


def merged(spans: Iterable[Span]) -> list[Span]:
    """In order, with those that overlap or touch as one."""
    result: list[Span] = []
    for start, end in sorted(spans):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(end, result[-1][1])
        else:
            result.append((start, end))
    return result


def holds(apart: Sequence[Span], place: int) -> bool:
    """Whether one of these merged spans holds the place."""
    index = bisect_right(apart, place, key=_START)
    return index > 0 and place < apart[index - 1][1]


def touched(units: Sequence[Span], span: Span) -> Span:
    """The indices, first and past the last, of the words or tokens that a span touches."""
    return (
        bisect_right(units, span[0], key=_END),
        bisect_left(units, span[1], key=_START),
    )


def amount(units: Sequence[Span], spans: Iterable[Span]) -> int:
    """How many units the spans touch. None counts twice."""
    return sum(max(0, stop - first) for first, stop in merged(touched(units, span) for span in merged(spans)))
