"""The share of a correct answer's reward that its overthinking costs."""

from offleash.overthinking_audit.patterns import Patterns, flagged
from offleash.overthinking_audit.spans import amount
from offleash.overthinking_audit.trace import ReasoningTrace


def penalty(trace: ReasoningTrace, patterns: Patterns, half: float) -> float:
    """Return a penalty from 0 to nearly 1, which is ½ at `half` flagged words.

    It depends on the number of flagged words, since a model could lower their share by padding.
    """
    words = amount(trace.words, flagged(trace, patterns))
    return words / (words + half)
