"""A hint is the start of a problem's worked solution, cut so that it does not mention the answer.

A mention is far less than a final answer: a number counts whatever its sign, its unit or its part in the working.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from offleash.answers import math_answer
from offleash.answers.choices import gold_letters, option_letter, options_in
from offleash.answers.equations import solved_value
from offleash.answers.golds import gold_items
from offleash.answers.lists import is_list
from offleash.answers.notation import as_latex, plain_punctuation, tidy, unwrapped
from offleash.answers.numbers import SPELLED, Number, read_number, spelled_value
from offleash.answers.statements import statements_in
from offleash.grading.verifiers.base import Attempt, Verifier
from offleash.grading.verifiers.maths import MathVerifier
from offleash.records.problem import Problem, question_in

SHARES = (0.25, 0.5, 0.75)
"""Shares of the words before the answer. The rest would often leave only a last sum to do."""

_NOT_A_VARIABLE = re.compile(r"\\text\{[^{}]*\}|\\[A-Za-z]+|[^A-Za-z]")
_WORD = re.compile(r"[^\s，。；]+[，。；]*")
_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBERS = [
    re.compile(pattern)
    for pattern in (
        _DECIMAL,
        rf"(?:{_DECIMAL})(?: ?%|e-?\d+| ?(?:\\times|\\cdot|[x*]) ?10 ?\^ ?\{{?-?\d+\}}?)",
        r"\d+ ?/ ?\d+|\\frac ?(?:\{-?\d+\}|\d) ?(?:\{\d+\}|\d)",
        r"\d+ \d+ ?/ ?\d+|\d+ ?\\frac ?(?:\{\d+\}|\d) ?(?:\{\d+\}|\d)",
    )
]
_SYMBOL = re.compile(r"\\?[A-Za-z]+|[^\s{}]")
_FORMULA = re.compile(r"\$\$(.+?)\$\$|(?<!\\)\$(.+?)\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|\*\}(.+?)\\end", re.DOTALL)
_BETWEEN_SIDES = re.compile(r"&?=|\\approx|\\\\")


def hints_for(problem: Problem, verifier: Verifier) -> list[str]:
    """The shortest comes first. A problem has none if its solution opens with the answer."""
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


def mentions(text: str, answer: str, question: str = "") -> bool:
    """Return whether the text has the answer in any usual notation. Of a list, it must have every item."""
    return any(_has(text, form) for form in _forms(tidy(answer), question))


def formulas_in(text: str) -> Iterator[tuple[int, str]]:
    """Yield each side of each LaTeX equation in the text, after the place at which it starts."""
    for formula in _FORMULA.finditer(text):
        place = formula.start(formula.lastindex or 0)
        for side in _BETWEEN_SIDES.split(formula[formula.lastindex or 0]):
            place = text.index(side, place)
            if side := side.strip(" \n.,&"):
                yield place, side


def _forms(answer: str, question: str) -> list[str]:
    """Return the answer, the value that it assigns, and the text of any option that it names."""
    letters = option_letter(answer) or gold_letters(answer, question) or ""
    options = [tidy(option) for letter, option in options_in(question).items() if letter in letters]
    return list(filter(None, (answer, tidy(solved_value(answer, question)), letters, *options)))


def _has(text: str, answer: str) -> bool:
    if number := read_number(answer):
        wanted = replace(number, value=abs(number.value), unit="")
        return any(wanted.matches(replace(each, value=abs(each.value))) for each in _numbers_in(text))
    items = [item.strip() for item in re.split(r",|\band\b|\bor\b", unwrapped(answer))]
    if is_list(answer) and len(items) > 1 and all(_has(text, item) for item in items if item):
        return True
    symbols = _SYMBOL.findall(unwrapped(answer))
    pattern = r"[\s{}]*".join(map(re.escape, symbols))
    if symbols and symbols[0].isascii() and symbols[0].isalpha():
        pattern = rf"(?<![A-Za-z]){pattern}"
    if symbols and symbols[-1].isascii() and symbols[-1].isalpha():
        pattern = rf"{pattern}(?![A-Za-z])"
    # The option A is not the article a.
    return re.search(pattern, unwrapped(tidy(text)), re.IGNORECASE if len(answer) > 1 else 0) is not None


def _numbers_in(text: str) -> Iterator[Number]:
    # Tidying finds the 1000 in "1{,}000", and would lose the 18 in "18 100".
    for form in (as_latex(plain_punctuation(text)), tidy(text)):
        yield from filter(None, (read_number(each) for pattern in _NUMBERS for each in pattern.findall(form)))
    yield from filter(None, map(read_number, map(spelled_value, SPELLED.finditer(text))))
