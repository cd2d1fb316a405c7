"""A hint is the start of a problem's worked solution. This module cuts hints so that none holds the answer."""

import re
from bisect import bisect_left

from offleash.answers import math_answer
from offleash.answers.golds import gold_items
from offleash.answers.mentions import formulas_in, mentions
from offleash.answers.statements import statements_in
from offleash.grading.verifiers.base import Attempt, Verifier
from offleash.grading.verifiers.maths import MathVerifier
from offleash.records.problem import Problem, question_in

SHARES = (0.25, 0.5, 0.75)
"""The hints take these shares of the words before the answer. The rest would often leave only a last sum to do."""

_NOT_A_VARIABLE = re.compile(r"\\text\{[^{}]*\}|\\[A-Za-z]+|[^A-Za-z]")
_WORD = re.compile(r"[^\s，。；]+[，。；]*")


def hints_for(problem: Problem, verifier: Verifier) -> list[str]:
    """Return the problem's hints, the shortest first. It has none if its solution opens with the answer."""
    solution, question = problem.demonstration or "", question_in(problem.messages)
    answers = _answers(problem)

    def tells(end: int) -> bool:
        start = solution[:end]
        return bool(statements_in(start)) or any(mentions(start, answer, question) for answer in answers)

    # The last word is never given, whether or not an answer is found in it.
    ends = [word.end() for word in _WORD.finditer(solution)][:-1]
    ends = ends[: bisect_left(ends, True, key=tells)]
    if ends and isinstance(verifier, MathVerifier):
        limit = _first_equal_formula(problem, solution[: ends[-1]], verifier)
        ends = [end for end in ends if end <= limit]
    words = dict.fromkeys(count for share in SHARES if (count := int(share * len(ends))))
    hints = [solution[: ends[count - 1]] for count in words if not tells(ends[count - 1])]
    # Only the verifier knows what else would pass, such as the start of a program.
    verdicts = verifier.verify([Attempt(problem, hint) for hint in hints]) if hints else []
    return [hint for hint, verdict in zip(hints, verdicts, strict=True) if not verdict.correct]


def _answers(problem: Problem) -> list[str]:
    """Return the forms of the gold, and the answer that the solution itself ends on, which may be written otherwise."""
    own = math_answer(problem.demonstration or "") if isinstance(problem.answer, str) else None
    return [*gold_items(problem.answer)[0], *filter(None, [own])]


def _first_equal_formula(problem: Problem, text: str, verifier: MathVerifier) -> int:
    """Return where the text first has a formula that algebra finds equal to the gold, or else where it ends."""
    # Algebra is slow, and a formula in other variables than the gold's is seldom equal to it.
    variables = _variables_in(" ".join(gold_items(problem.answer)[0]))
    formulas = [each for each in formulas_in(text) if _variables_in(each[1]) <= variables]
    verdicts = verifier.verify([Attempt(problem, f"\\boxed{{{formula}}}") for _, formula in formulas])
    equal = (place for (place, _), verdict in zip(formulas, verdicts, strict=True) if verdict.correct)
    return next(equal, len(text))


def _variables_in(formula: str) -> set[str]:
    return set(_NOT_A_VARIABLE.sub("", formula))
