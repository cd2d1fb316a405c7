"""Counting the words or tokens in spans, which are (start, end) pairs of character offsets."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from operator import itemgetter

Span = tuple[int, int]

# The length limit splits up text without spaces, such as a row of zeros.
WORD = re.compile(r"\S{1,40}")
_START, _END = itemgetter(0), itemgetter(1)


def words_of(text: str) -> list[Span]:
    return [word.span() for word in WORD.finditer(text)]


def merged(spans: Iterable[Span]) -> list[Span]:
    """Return the spans in order, with those that overlap or touch merged into one."""
    result: list[Span] = []
    for start, end in sorted(spans):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(end, result[-1][1])
        else:
            result.append((start, end))
    return result


def holds(spans_in_order: Sequence[Span], place: int) -> bool:
    """The spans must come from `merged`."""
    index = bisect_right(spans_in_order, place, key=_START)
    return index > 0 and place < spans_in_order[index - 1][1]


def touched(units: Sequence[Span], span: Span) -> Span:
    """Return the index range, with an exclusive end, of the words or tokens that a span overlaps."""
    return (
        bisect_right(units, span[0], key=_END),
        bisect_left(units, span[1], key=_START),
    )


def amount(units: Sequence[Span], spans: Iterable[Span]) -> int:
    """Return how many words or tokens the spans overlap, counting each once."""
    return sum(max(0, stop - first) for first, stop in merged(touched(units, span) for span in merged(spans)))
