"""Whether a text is stuck in a loop."""

SHORTEST_SPAN, REPEATS = 40, 4


def loops(text: str) -> bool:
    """Whether a span of 40 characters or more stands four times running.

    A regular expression would take quadratic time. Instead, for spans between one size and its double, a loop
    must cover a whole block of that size, and that block comes again one span later.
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
    """Whether the text around `start` equals that around `again` for long enough to make a loop."""
    needed = (REPEATS - 1) * (again - start)
    before = 0
    while before < min(start, needed) and text[start - before - 1] == text[again - before - 1]:
        before += 1
    return text.startswith(text[start : start + needed - before], again) and again + needed - before <= len(
        text
    )
