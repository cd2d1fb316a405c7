"""The final answer of a reply, as mathematics or as text."""

import re
from collections import deque
from typing import Any

from offleash.text.statements import final_statements, plain_spaces

_SCALES = "hundred|thousand|million|billion|trillion"
_NUMBER = re.compile(
    r"(?:(?<![\w)\]}])[-−–])?[$€£]?"
    r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?:e[-+]?\d+)?(?:[/:^]\d+)?%?"
    rf"(?: (?:{_SCALES})\b)?"
)
# A closing dollar follows no space and precedes no digit, which tells it from a price.
_FORMULA = re.compile(
    r"\$\$([^$]{1,300})\$\$|(?<!\\)\$([^$\n]{0,300}[^$\s\\])\$(?!\d)|\\\((.{1,300}?)\\\)|\\\[(.{1,300}?)\\\]",
    re.DOTALL,
)
# One letter is a variable, unless it is the "I" or "a" that starts a phrase after the value.
_WORD = re.compile(
    rf"(?<![\\\w{{])(?!(?:sqrt|pi|sin|cos|tan|log|ln|{_SCALES})\b)[^\W\d_]{{2,}}"
    r"|(?:(?<=[\d%,;–—] )|(?<= \())[Ia](?= [^\W\d_]{2}|['’][a-z])"
)
_ALTERNATIVES = re.compile(r",? (?:or|and)(?: maybe| perhaps| possibly)? ")
_OR_BEFORE = re.compile(r"(-?[\d.]*\d),? or(?: maybe| perhaps| possibly)? $")
_NEARBY = 600


def math_answer(reply: str, truncated: bool = False) -> str | None:
    """The latest stated value or, in a finished reply that states none, the last number."""
    for statement in final_statements(reply, truncated):
        if value := statement.text if statement.boxed else _stated_value(statement.text):
            return value
    return None if truncated else _last_value(plain_spaces(reply))


def text_answer(reply: str, truncated: bool = False) -> str | None:
    """The latest statement or, in a finished reply without one, the whole reply."""
    if statements := final_statements(reply, truncated):
        return statements[0].text
    return None if truncated else reply.strip() or None


def gold_text(gold: Any) -> str:
    """The answer in a gold, which may be a number or a worked solution that ends in `####` or a box."""
    text = "" if gold is None else str(gold).strip()
    if "####" in text:
        return text.rpartition("####")[2].strip()
    return next((statement.text for statement in final_statements(text) if statement.boxed), text)


def _stated_value(sentence: str) -> str | None:
    """Several values make a list, which equals no single one of them."""
    bold = [part for part in sentence.split("**")[1:-1:2] if _NUMBER.search(part)]
    if len(bold) == 1 and not _ALTERNATIVES.search(sentence):
        sentence = bold[0]
    first, *others = _ALTERNATIVES.split(sentence[-_NEARBY:].replace("**", ""))
    values = [_leading_value(first) or _last_value(first), *map(_leading_value, others)]
    return ", ".join(dict.fromkeys(filter(None, values))) or None


def _leading_value(text: str) -> str | None:
    """The formula that the text starts with, without the words that follow it."""
    formula = _FORMULA.match(text)
    if formula and not text[formula.end() :].startswith(", $"):
        return _content(formula)
    before_words = _WORD.split(text, maxsplit=1)[0].rstrip(" ,;:.(-–—")
    return before_words if re.search(r"[\d\\]", before_words) else None


def _last_value(text: str) -> str | None:
    last = deque(_NUMBER.finditer(text), maxlen=1)
    if not last:
        return None
    number = last[0]
    # The 4 of $\frac{3}{4}$ is not an answer: the whole formula is.
    for formula in _FORMULA.finditer(text, max(0, number.start() - _NEARBY), number.end() + _NEARBY):
        if formula.start() <= number.start() < formula.end():
            return _content(formula)
    rival = _OR_BEFORE.search(text, max(0, number.start() - 40), number.start())
    return f"{rival[1]}, {number[0]}" if rival else number[0]


def _content(formula: re.Match[str]) -> str:
    return next(filter(None, formula.groups())).strip()
