"""Comparing an answer with the gold by the gold's type. Only formulas reach algebra, and only one at a time."""

import re
from collections.abc import Callable, Iterable
from string import ascii_uppercase

from offleash.answers.equations import solved_value, split_modulus
from offleash.answers.golds import is_code, is_formula
from offleash.answers.lists import Items, is_list, items_in, order_counts
from offleash.answers.notation import SCALES, unwrapped, without_spaces
from offleash.answers.numbers import Number, read_number
from offleash.answers.texts import same_text
from offleash.answers.units import lacks_a_word, split_unit, units_agree, without_unit

Algebra = Callable[[str, str], bool | None]
"""Says whether a gold and an answer are equal formulas, or None if it cannot tell."""

_CLOCK = re.compile(r"0?(\d{1,2})(?::(\d\d))? ?(?:\(?([ap])\.? ?m\.?\)?)?", re.IGNORECASE)
_IN_BASE = re.compile(r"\(?(-?[\dA-F.]+)\)?(?: ?_\{? ?(\d+) ?\}?| \(?(?:in )?base[- ](\d+)\)?)")
_BASES = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8, "nine": 9, "ten": 10}
_BASE_NAME = re.compile(rf"\b(?:{'|'.join(_BASES)})\b")
_SPEAKS_OF_BASES = re.compile(r"\bbase\b|binary|octal|ternary|hexadecimal|进制|\d_\{?\d", re.IGNORECASE)
_SCALED = re.compile(r"(-?[\d.,]+)e(\d{1,2})(?!\d)")  # `tidy` writes "4 million" as 4e6.
_UNEVALUATED = re.compile(r"[-( ]*[\d.,]+(?:[ ()]*(?:[-+*x]|\\times|\\cdot|\\div)[ (]*-?[\d.,]+)+[) ]*")
_GREATER = re.compile(r"(>|\\geq)")
# With one of these, the items of a list are not its values.
_RANGE = re.compile(r"[<>]|\\(?:[lgn]eq|pm|mp|in)(?![a-z])")


def equal(gold: str, answer: str, question: str, algebra: Algebra) -> bool | None:
    """Compare a tidied gold and answer. Return None if that depends on what `algebra` cannot tell."""
    gold_number, number = read_number(gold), read_number(answer)
    if gold_number and number:
        is_same = gold_number.matches(number) or _same_in_scale(gold_number, answer, question)
        return is_same and not lacks_a_word(gold_number.unit, number.unit)
    if not answer or answer == gold:
        return bool(answer)
    if (same := _same_time(unwrapped(gold), unwrapped(answer))) is not None:
        return same
    if (same := _same_digits_in_base(gold, answer, question)) is not None:
        return same
    if not gold_number and not is_formula(gold, question):
        return same_text(_spelled_out(gold), _spelled_out(answer))
    if is_copy(gold, answer):
        return True
    golds, answers = items_in(gold), items_in(answer)
    if len(golds.items) > 1 and len(answers.items) > 1 and not _RANGE.search(gold + answer):
        return _same_items(golds, answers, question, algebra)
    return _same_formula(gold, answer, question, algebra)


def is_copy(gold: str, answer: str) -> bool:
    """Return whether the two differ only in spacing. Spaces do make a list of the number 1,250."""
    return without_spaces(gold) == without_spaces(answer) and not (", " in answer and read_number(gold))


def _same_items(gold: Items, answer: Items, question: str, algebra: Algebra) -> bool | None:
    # Without its brackets, a pair is no closed interval.
    needs_brackets = len(gold.items) == 2 and gold.brackets not in ("()", "{}")
    if gold.brackets not in ("", answer.brackets) and (answer.brackets or needs_brackets):
        return False
    if len(gold.items) != len(answer.items):
        return False

    def same(one: str, other: str) -> bool | None:
        return equal(one, other if "=" in one else solved_value(other), question, algebra)

    if order_counts(gold, answer, question):
        return _all(map(same, gold.as_tuple(), answer.as_tuple()))
    table = [[same(one, other) for other in answer.items] for one in gold.items]
    return _all(map(_any, (*table, *zip(*table, strict=True))))


def _same_formula(gold: str, answer: str, question: str, algebra: Algebra) -> bool | None:
    if (congruence := split_modulus(gold))[1]:
        others = split_modulus(answer)
        return _all(
            equal(one, other, question, algebra) for one, other in zip(congruence, others, strict=True)
        )
    if "=" not in answer and (value := solved_value(gold, question)) != gold:
        return equal(value, answer, question, algebra)
    # An equation that gave a value would have been reduced to it, so this one is unsolved.
    if "=" in answer and "=" not in gold and not is_list(answer) and "|" not in answer:
        return False
    # Restating "37 + 48" does not answer it.
    if read_number(gold) and _UNEVALUATED.fullmatch(answer):
        return False
    units = split_unit(gold)[1], split_unit(answer)[1]
    gold, answer = without_unit(gold, answer), without_unit(answer, gold)
    if lacks_a_word(*units) or not units_agree(*units) or (is_code(answer) and not answer.isalpha()):
        return False
    gold, answer = _ascending(gold), _ascending(answer)
    return is_copy(gold, answer) or algebra(gold, answer)


def _any(results: Iterable[bool | None]) -> bool | None:
    """Return True if one result is, and otherwise None if one is unknown."""
    return min(results, key=(True, None, False).index, default=False)


def _all(results: Iterable[bool | None]) -> bool | None:
    return min(results, key=(False, None, True).index)


def _ascending(formula: str) -> str:
    """Write the chain `a > c > b` as `b < c < a`."""
    if len(_GREATER.findall(formula)) < 2 or is_list(formula) or re.search(r"<|\\leq", formula):
        return formula
    return " ".join(
        {">": "<", r"\geq": r"\leq"}.get(part, part.strip()) for part in reversed(_GREATER.split(formula))
    )


def _spelled_out(text: str) -> str:
    """Write H_{2}O as H2O, and the order CAB as C A B."""
    text = re.sub(r" ?_\{?(\d+)\}? ?", r"\1", unwrapped(text))
    return " ".join(text) if ascii_uppercase.startswith("".join(sorted(text))) else text


def _same_in_scale(gold: Number, answer: str, question: str) -> bool:
    """Return whether the answer is "4 million" for a gold of 4, where the question counts in millions."""
    scaled = _SCALED.match(answer)
    if not scaled or not any(SCALES[word] == int(scaled[2]) and word in question for word in SCALES):
        return False
    number = read_number(scaled[1])
    return number is not None and gold.matches(number)


def _same_time(gold: str, answer: str) -> bool | None:
    """Compare clock times, or return None if neither is one. As ratios, 2:10 would equal 4:20."""
    clocks = [_CLOCK.fullmatch(each) for each in (gold, answer)]
    if not any(clock and (clock[2] or clock[3]) for clock in clocks):
        return None
    first, second = clocks
    if not (first and second):
        as_ratios = {
            re.sub(r"\\frac\{(\d+)\}\{(\d+)\}", r"\1:\2", each).replace("/", ":") for each in (gold, answer)
        }
        return len(as_ratios) == 1
    halves_of_day = {clock[3].lower() for clock in (first, second) if clock[3]}
    return (first[1], first[2] or "00") == (second[1], second[2] or "00") and len(halves_of_day) < 2


def _base_in_figures(name: re.Match[str]) -> str:
    return str(_BASES[name[0]])


def _same_digits_in_base(gold: str, answer: str, question: str) -> bool | None:
    """Compare numerals that have a base, or return None. math-verify would take 52_8 for 52_9."""
    first, second = (
        _IN_BASE.fullmatch(_BASE_NAME.sub(_base_in_figures, unwrapped(each))) for each in (gold, answer)
    )
    numerals = [each for each in (first, second) if each and re.search(r"\d|..", each[1])]
    if not numerals:
        return None
    digits = {(each[1] if each else text).lstrip("0") for each, text in ((first, gold), (second, answer))}
    bases = {int(each[2] or each[3]) for each in numerals}
    base_is_expected = first or bases == {10} or _SPEAKS_OF_BASES.search(question)
    return len(digits) == 1 and len(bases) == 1 and bool(base_is_expected)
