"""This module says whether a text mentions an answer anywhere, which is far less than giving it as the final one.

It errs towards yes: a number counts whatever its sign, its unit or its part in the working.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from offleash.answers.choices import gold_letters, option_letter, options_in
from offleash.answers.equations import solved_value
from offleash.answers.lists import is_list
from offleash.answers.notation import as_latex, plain_punctuation, tidy, unwrapped
from offleash.answers.numbers import SPELLED, Number, read_number, spelled_value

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
