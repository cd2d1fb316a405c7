"""Grading maths answers. Simple cases are compared here, and formulas by math-verify in a worker."""

import re
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

from offleash.answers.choices import gold_letters, option_letter
from offleash.answers.equality import Algebra, equal, is_copy
from offleash.answers.equations import solved_value
from offleash.answers.extraction import readings
from offleash.answers.golds import AnswerType, answer_type, gold_items, is_sequence
from offleash.answers.notation import tidy, unwrapped
from offleash.answers.numbers import read_number
from offleash.answers.units import split_unit
from offleash.grading.verifiers.base import Attempt, Verdict, Verifier
from offleash.grading.verifiers.golds import is_answer, passes_only_itself
from offleash.grading.verifiers.workers import Workers

LONGEST_ANSWER = 1000

_TEXT = (AnswerType.WORDS, AnswerType.YES_OR_NO)
_PLAIN_WORD = re.compile(r"(?<![\\\w{])(?!(?:and|or|for|all|sin|cos|tan|log|ln|sqrt)\b)[a-z]{2,}\b")
_GRAMMAR = re.compile(r"\b(?:the|an?|of|to|in|is|are|and|that|it|we|so|then)\b")
_MOST_WORDS_OF_A_PHRASE, _MOST_WORDS_BESIDE_A_FORMULA = 12, 3
_EMPTY_CELL = re.compile(r"n/a|nan|null|not found|\?+", re.IGNORECASE)
_ROUNDING_BETWEEN_SPELLINGS = Fraction(2, 100)


class MathVerifier(Verifier):
    """An answer is correct if it equals the gold, as a number, a formula, a choice or a text, whichever the gold is."""

    name, rules_version = "math", 3

    def __init__(self, deadline: float = 3.0) -> None:
        self._workers = Workers(deadline)

    def accepts(self, gold: Any) -> bool:
        return is_answer(gold) and any(map(_is_gradable, gold_items(gold)[0]))

    def verify(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        """Grade once to learn which formulas need algebra, compare those in parallel, and grade them again."""
        pairs: dict[tuple[str, str], bool | None] = {}

        def algebra(gold: str, answer: str) -> bool | None:
            return pairs.setdefault((gold, answer), None)

        verdicts = [self._verdict(attempt, algebra) for attempt in attempts]
        pairs |= zip(list(pairs), self._workers.compare(list(pairs)), strict=True)
        return [
            self._verdict(attempt, algebra) if verdict.correct is None else verdict
            for attempt, verdict in zip(attempts, verdicts, strict=True)
        ]

    def close(self) -> None:
        self._workers.close()

    def _verdict(self, attempt: Attempt, algebra: Algebra) -> Verdict:
        reply, question = attempt.reply, attempt.question
        golds = self._spellings(attempt.problem.answer, question)
        return _best([_compare(reply, gold, attempt.truncated, question, algebra) for gold in golds])

    def _spellings(self, gold: Any, question: str) -> list[str]:
        """Return the accepted forms of the gold. A list of different values is one answer with several parts."""
        items, any_is_right = gold_items(gold)
        items = [tidy(item) for item in items if len(item) <= LONGEST_ANSWER]
        if len(items) == 1 and (letter := option_letter(items[0])):
            return [letter, *items]
        if (
            any_is_right
            or len(items) < 2
            or (not is_sequence(gold, question) and self._are_one_answer(items))
        ):
            return items
        return [", ".join(items), f"[{', '.join(items)}]"]

    def _are_one_answer(self, items: Sequence[str]) -> bool:
        if any(answer_type(item) in _TEXT for item in items):
            return True
        return all(
            _is_rounded_alike(items[0], item) or equal(items[0], item, "", self._workers.compare_one)
            for item in items[1:]
        )


def _is_rounded_alike(first: str, second: str) -> bool:
    one, other = read_number(first), read_number(second)
    if not (one and other) or one.places == other.places:
        return False
    return abs(one.value - other.value) <= _ROUNDING_BETWEEN_SPELLINGS * abs(one.value)


def _compare(reply: str, gold: str, truncated: bool, question: str, algebra: Algebra) -> Verdict:
    wanted = answer_type(gold, question)
    found = readings(reply, wanted, truncated, question, units=bool(split_unit(gold)[1]))
    if found == [gold]:
        return Verdict(True, gold)
    *longer, answer = [each if len(each) <= LONGEST_ANSWER else "" for each in found] or [""]
    if wanted is AnswerType.LETTERS:
        return Verdict(answer == gold_letters(gold, question), answer or None)
    for reading in longer:
        if equal(gold, tidy(reading), question, algebra) if wanted in _TEXT else _is_copy(gold, reading):
            return Verdict(True, reading)
    return Verdict(equal(gold, tidy(answer), question, algebra), answer or None)


def _is_copy(gold: str, reading: str) -> bool:
    # Tidying is slow, and most readings are whole sentences.
    return len(reading) < 3 * len(gold) + 20 and is_copy(gold, tidy(reading))


def _best(verdicts: Sequence[Verdict]) -> Verdict:
    """Right, else unknown, else wrong."""
    return min(verdicts, key=lambda each: (True, None, False).index(each.correct), default=Verdict(None))


@lru_cache(maxsize=4096)
def _is_gradable(gold: str) -> bool:
    if len(gold) > LONGEST_ANSWER or _EMPTY_CELL.fullmatch(gold):
        return False
    tidied = tidy(gold)
    if gold.isdecimal():
        return True
    if not read_number(tidy(solved_value(tidied))) and _is_prose_or_broken(tidied):
        return False
    return passes_only_itself(gold, lambda reply: _compare(reply, tidied, False, "", lambda *_: None).correct)


def _is_prose_or_broken(tidied: str) -> bool:
    """Return whether only a copy would match the gold, since it is a worked solution or lacks a brace."""
    text = unwrapped(tidied)
    if "\\" in text and len(re.findall(r"(?<!\\)\{", text)) != len(re.findall(r"(?<!\\)\}", text)):
        return True
    if re.search(r"[\d=\\]", text):
        return len(_PLAIN_WORD.findall(text)) > _MOST_WORDS_BESIDE_A_FORMULA
    return len(text.split()) > _MOST_WORDS_OF_A_PHRASE and len(_GRAMMAR.findall(text)) > 1
