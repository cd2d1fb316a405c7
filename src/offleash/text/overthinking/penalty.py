"""How much of a correct answer's reward its overthinking costs."""

from offleash.text.overthinking.patterns import Patterns, flagged
from offleash.text.overthinking.spans import amount
from offleash.text.overthinking.trace import Trace


def penalty(trace: Trace, patterns: Patterns, half: float) -> float:
    """0 up to nearly 1, and ½ at `half` flagged words. It goes by their number, since padding lowers a share."""
    words = amount(trace.words, flagged(trace, patterns))
    return words / (words + half)
