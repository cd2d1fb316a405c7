"""The share of a correct answer's reward that its overthinking costs."""

from collections.abc import Iterable

from offleash.overthinking_audit.patterns import Patterns, flagged
from offleash.overthinking_audit.spans import amount
from offleash.overthinking_audit.trace import ReasoningTrace


def penalty(traces: Iterable[ReasoningTrace], patterns: Patterns, half: float) -> float:
    """Return a penalty from 0 to nearly 1, which is ½ at `half` flagged words.

    It depends on the number of flagged words, since a model could lower their share by padding.
    """
    words = sum(amount(trace.words, flagged(trace, patterns)) for trace in traces)
    return words / (words + half)
