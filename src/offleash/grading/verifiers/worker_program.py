"""A maths worker's program. It reads a gold and an answer per line, and prints whether they are equal.

The kernel kills it when one comparison reaches the deadline, which works inside a long C call and after the
parent has exited. The deadline is in CPU time, so neither a queue nor a busy machine changes a grade.
"""

import json
import logging
import re
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from math_verify import LatexNormalizationConfig, verify
from math_verify.grader import should_treat_as_complex

_MEMORY_BYTES = 4 << 30
_RELATIVE_TOLERANCE = 1e-5
# By default math-verify takes the h of πr²h for a unit, and R for r.
_NORMALIZATION = LatexNormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
_CONVERSION = ConversionConfig(lowercase_symbols=False)
_SET_BUILDER = re.compile(r"\\?\{ ?[a-z](?: ?\\in ?\\mathbb ?\{?R\}?)? ?[|:](.*?)\\?\}")
_E_NOTATION = re.compile(r"(?<![\w.])(\d+(?:\.\d*)?)[eE]([-+]?\d+)")
_EULER = re.compile(r"(?<![A-Za-z\\])e(?![A-Za-z])")
_PLAIN_NAME = re.compile(
    r"(?<![\\A-Za-z])(?:np\.|math\.)?(pi|(?:arc)?(?:sin|cos|tan)|log|ln|exp)(?![A-Za-z])"
)
# The parser drops primes and transposes. As powers of symbols, they count.
_PRIMES, _TRANSPOSE = re.compile("'+"), re.compile(r"\^T")
_INEQUALITY = re.compile(r"[<>]|\\[lg]eq")


def equal(gold: str, answer: str) -> bool:
    # As a division, 3:4:5 would equal 3:5:4.
    if gold.count(":") > 1 and "\\{" not in gold:
        terms, others = gold.split(":"), answer.split(":")
        return len(terms) == len(others) and all(map(equal, terms, others))
    # If either side uses Euler's number, 2e-1 means 2·e − 1 and is not scientific notation.
    if not _EULER.search(_E_NOTATION.sub("", f"{gold} {answer}")):
        gold, answer = (_E_NOTATION.sub(r"(\1 \\times 10^{\2})", each) for each in (gold, answer))
    first, second = _parse(gold), _parse(answer)
    if first is None or second is None:
        return False
    is_set = bool(_SET_BUILDER.fullmatch(answer) or _INEQUALITY.search(answer))
    same = verify(first, second, allow_set_relation_comp=is_set, timeout_seconds=None)
    return same and not _numbers_differ(first, second)


def _parse(formula: str) -> Any:
    """Parse the whole formula or nothing. math-verify's own `parse` would settle for a part of it."""
    if condition := _SET_BUILDER.fullmatch(formula):
        formula = condition[1]
    formula = _PLAIN_NAME.sub(r"\\\1 ", formula).replace("infinity", r"\infty")
    formula = _PRIMES.sub(lambda primes: rf"^{{{len(primes[0])} \xi}}", _TRANSPOSE.sub(r"^{\\chi}", formula))
    try:
        return latex2sympy(
            formula,
            is_real=not should_treat_as_complex(formula),
            normalization_config=_NORMALIZATION,
            conversion_config=_CONVERSION,
        )
    except Exception:  # The parser raises plain Exception.
        return None


def _numbers_differ(gold: Any, answer: Any) -> bool:
    """Compare numbers by relative error, since math-verify's fixed rounding makes all tiny values equal."""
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
    equal("x+1", "1+x")  # This warms up the parser, so its start-up counts against no deadline.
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
