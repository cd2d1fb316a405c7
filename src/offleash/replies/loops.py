"""This module detects degenerate repetition in a text."""

SHORTEST_SPAN, REPEATS = 40, 4


def loops(text: str) -> bool:
    """Return whether a span of 40 characters or more occurs four times in a row.

    A regular expression would take quadratic time. Instead, the search doubles a block size. A loop whose
    period is between that size and twice that size must cover a whole block, which recurs one period later.
    """
    size = SHORTEST_SPAN
    while REPEATS * size <= len(text):
        for start in range(0, len(text) - 2 * size + 1, size):
            block, again = text[start : start + size], start + size - 1
            while (again := text.find(block, again + 1, start + 3 * size)) >= 0:
                if _recurs(text, start, again):
                    return True
        size *= 2
    return False


def _recurs(text: str, start: int, again: int) -> bool:
    """Return whether the text around `start` equals that around `again` for long enough to make a loop."""
    needed = (REPEATS - 1) * (again - start)
    before = 0
    while before < min(start, needed) and text[start - before - 1] == text[again - before - 1]:
        before += 1
    after = needed - before
    return text.startswith(text[start : start + after], again) and again + after <= len(text)
