"""Reading a grade or a score as correct, incorrect or unknown."""

import math
from typing import Any

from offleash.errors import OffleashError

_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(("true", "yes", "correct", "pass"), True),
    **dict.fromkeys(("false", "no", "incorrect", "wrong", "fail"), False),
    **dict.fromkeys(("", "null", "none", "unknown", "n/a"), None),
}


class GradeReader:
    """Converts grades to booleans, and counts the partial scores that it meets.

    Without a threshold, only a score of exactly 1 is correct. A higher one is an error, since it implies another
    scale.
    """

    def __init__(self, threshold: float | None) -> None:
        self._threshold = threshold
        self.partial = 0

    def __call__(self, value: Any, origin: str) -> bool | None:
        if value is None or value is True or value is False:
            return value
        if isinstance(value, str) and value.strip().lower() in _WORDS:
            return _WORDS[value.strip().lower()]
        try:
            score = float(value)
        except (TypeError, ValueError):
            raise OffleashError(
                f"{origin}: {repr(value)[:60]} is not a grade. Write true, false or a score, "
                "or name another column with --correct-column."
            ) from None
        if math.isnan(score):
            return None
        if self._threshold is not None:
            return score >= self._threshold
        if score > 1:
            raise OffleashError(
                f"{origin} has the score {score:g}, so 1 is not the full score. Say from which score a sample "
                "is correct with --verifier-threshold, or grade the completions afresh with --verifier math."
            )
        self.partial += 0 < score < 1
        return score == 1
