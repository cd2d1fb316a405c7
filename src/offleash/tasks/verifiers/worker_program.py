"""The program that a maths worker runs: a gold and an answer in, true or false out, a line each.

The kernel ends it when one comparison uses up the deadline. That works inside a long C call and after the
parent has gone. The deadline is in processor time, so neither a queue nor a busy machine changes a grade.
"""

import json
import logging
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

_MEMORY_BYTES = 4 << 30
_RELATIVE_TOLERANCE = 1e-5


def equal(gold: str, answer: str) -> bool:
    golds, answers = _parse(gold), _parse(answer)
    if not golds or not answers:
        return gold.replace(" ", "") == answer.replace(" ", "")
    return verify(golds, answers, timeout_seconds=None) and not _numbers_differ(golds[0], answers[0])


def _parse(formula: str) -> list[Any]:
    """The whole formula or nothing: math-verify would otherwise settle for a number somewhere inside it."""
    parsed: list[Any] = parse(
        f"\\boxed{{{formula}}}",
        [LatexExtractionConfig(boxed_match_priority=0)],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return parsed


def _numbers_differ(gold: Any, answer: Any) -> bool:
    """math-verify rounds to a fixed number of places, so that all tiny values look like zero."""
    if not all(isinstance(side, sympy.Expr) and side.is_number for side in (gold, answer)):
        return False
    try:
        first, second = gold.doit().evalf(30, chop=False), answer.doit().evalf(30, chop=False)
        return bool(abs(first - second) > _RELATIVE_TOLERANCE * max(abs(first), abs(second), 1e-100))
    except TypeError:  # Infinities have no difference.
        return False


def main(deadline: float) -> None:
    logging.disable()
    with suppress(ValueError):  # macOS does not enforce this limit, and may refuse it.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    equal("x+1", "1+x")  # The parser's start-up is no answer's fault.
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, deadline)
        try:
            result: bool | None = equal(*json.loads(line))
        except (MemoryError, OverflowError, RecursionError):
            result = False
        except Exception:
            result = None
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
