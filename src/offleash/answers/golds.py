"""Reading a gold: the answer in it, its aliases and its type."""

import re
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from offleash.answers.choices import gold_letters
from offleash.answers.lists import asks_for_order
from offleash.answers.notation import plain_punctuation, tidy, unwrapped
from offleash.answers.numbers import read_number
from offleash.answers.sentences import Context, leading_value
from offleash.answers.statements import Form, statements_in
from offleash.answers.units import lacks_a_word, split_unit
from offleash.answers.values import FUNCTIONS
from offleash.records.columns import structured
from offleash.replies.reasoning import reply_of

_MATHS_NAME = re.compile(rf"(?<![A-Za-z])(?:{FUNCTIONS}|sinh|cosh|tanh|abs|and|or|for|all)(?![A-Za-z])")
_MATHS_SIGN = re.compile(r"[=^<>\\]|[\w)] ?[+*] ?[\w(]")
_WORD = re.compile(
    r"(?<![A-Za-z\d])(?!abc)(?=[A-Za-z]*[aeiouAEIOU])[A-Za-z]{3}|[A-Za-z][.&@]"
    r"|[^\W\d_a-zA-Z\u0370-\u03ff]"  # Variables are Latin or Greek.
)
# Algebra would multiply or subtract the parts of these.
_CODE = re.compile(
    r"""
      \d([-/.])\d+\1\d | ^\d+(?:[ ]?-[ ]?\d+)+$ | (?<![\d.])0\d+/ | /0\d       # 2019-05-08, 3-1, 03/06
    | \d[ ]-?\d++(?!/) | /\d+[ ]\d                                             # 4 1 7, but not 1 1/2
    | [A-Za-z](?<!\d[eE])\d | ^[A-Z]{2,}-\d                                    # NO2, e4, AB-12
    | ^(?:\(?[A-Z][a-z]?\)?(?:[ ]?_\{?\d+\}?[ ]?)?){2,}+$                      # H_2O, NaCl
    """,
    re.VERBOSE,
)
_ATOMS = re.compile(r"(?<!\\)[A-Z][a-z]?(?<!\dE)\d")  # 2H2 + O2
_BOX_OR_TAG = re.compile(r"\\boxed|</|\[/")
_ALIAS_FIELDS = ("target", "targets", "answer", "answers", "value", "aliases", "text", "ground_truth")


class AnswerType(Enum):
    """The gold's type is all that answer extraction may know about the gold."""

    DECIMAL = auto()
    """A whole number or a decimal, so an approximation may be wanted."""
    EXPRESSION = auto()
    """A fraction or any other formula without an equals sign."""
    EQUATION = auto()
    LETTERS = auto()
    YES_OR_NO = auto()
    WORDS = auto()
    """Any other text, such as a name, a date, a code or a row of brackets."""


def answer_type(tidied: str, question: str = "") -> AnswerType:
    if number := read_number(tidied):
        return AnswerType.EXPRESSION if number.places is None else AnswerType.DECIMAL
    if gold_letters(tidied, question):
        return AnswerType.LETTERS
    if tidied.lower() in ("yes", "no", "true", "false"):
        return AnswerType.YES_OR_NO
    if not is_formula(tidied, question):
        return AnswerType.WORDS
    return AnswerType.EQUATION if "=" in tidied or "\\pmod" in tidied else AnswerType.EXPRESSION


def is_formula(tidied: str, question: str = "") -> bool:
    """Return whether algebra may compare this gold. It would take "on" for "no", as products of o and n."""
    text = unwrapped(split_unit(tidied)[0])
    if re.fullmatch(r"[A-Za-z][A-Za-z ,]+", text) and not _MATHS_NAME.fullmatch(text.split()[0]):
        return _is_product(text, question)
    if not re.search(r"\w", re.sub(r"\\(?:[lgn]eq|times|div|cdot)", "", text)):
        return False
    return not is_code(text) and bool(_MATHS_SIGN.search(text) or not _WORD.search(_MATHS_NAME.sub("", text)))


def is_code(tidied: str) -> bool:
    """Return whether this only looks like arithmetic, as a date, a row of numbers or a chemical formula does."""
    if _MATHS_SIGN.search(tidied):
        return "=" not in tidied and _ATOMS.search(tidied) is not None
    return _CODE.search(_MATHS_NAME.sub("(", tidied)) is not None


def _is_product(letters: str, question: str) -> bool:
    """Return whether a few letters are variables, as mgh and nRT are, unless the question lacks them."""
    if not re.fullmatch(r"abc?|(?=[a-z])[^aeiou ,]{2,3}", letters):
        return False
    return not question or set(letters) <= set(re.findall(r"\b[A-Za-z]\b", question))


def is_sequence(gold: Any, question: str) -> bool:
    """Return whether a list holds an answer's parts and not its aliases: numbers, or words to be sorted."""
    held = structured(gold)
    if not isinstance(held, list | tuple) or len(held) < 2:
        return False
    if all(isinstance(item, str) for item in held):
        return asks_for_order(question) and all(item in question for item in held)
    return all(isinstance(item, int | list) for item in held)


def gold_text(gold: Any) -> str:
    """Return the answer in a gold, which may be a worked solution that states it as a reply would."""
    text = "" if gold is None else str(gold)
    _, hashes, last = text.rpartition("####")
    if hashes and not _BOX_OR_TAG.search(last):
        return last.strip()
    text = reply_of(text).strip()
    if text.isdecimal() or len(text) < len("答:5"):
        return text
    statements = statements_in(plain_punctuation(text))
    # A solution's box is its answer, whatever remarks follow it.
    statement = next(
        (each for each in statements if each.form is Form.BOX), statements[0] if statements else None
    )
    if statement is None:
        return text
    if statement.form in (Form.BOX, Form.FIELD):
        return statement.text
    # A unit is left out, but the "decrease" of "15% decrease" is none.
    worded = leading_value(statement.text, Context(units=True))
    if worded and lacks_a_word(split_unit(tidy(worded))[1], ""):
        return worded
    return leading_value(statement.text, Context()) or statement.text


def gold_items(gold: Any) -> tuple[list[str], bool]:
    """Return the answers that a gold lists, and whether it says that any one of them is right.

    A string counts as a list only if it spells a list of strings, since `[1, 4]` is an interval.
    """
    held = structured(gold)
    if isinstance(held, str):
        return list(filter(None, [gold_text(held)])), True
    if isinstance(held, Mapping):
        fields = [held[name] for name in _ALIAS_FIELDS if held.get(name) is not None]
        if fields or not isinstance(gold, str):
            return [item for field in fields for item in _texts(field)], True
    elif isinstance(held, list | tuple) and (held is gold or all(isinstance(item, str) for item in held)):
        return _texts(held) or _texts(gold if isinstance(gold, str) else None), False
    return _texts(gold), True


def _texts(value: Any) -> list[str]:
    items = value if isinstance(value, list | tuple) else [value]
    texts = (gold_text(item) for item in items if isinstance(item, str | int | float | list))
    return list(filter(None, texts))
