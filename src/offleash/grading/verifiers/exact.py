"""Grading answers that are text."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from offleash.answers.choices import gold_letters, options_in
from offleash.answers.extraction import find_answer, readings
from offleash.answers.golds import AnswerType, gold_items, gold_text, is_sequence
from offleash.answers.texts import same_text
from offleash.grading.verifiers.base import Attempt, Verdict, Verifier
from offleash.grading.verifiers.golds import is_answer, passes_only_itself

_LONGEST_STATED = 500


class ExactVerifier(Verifier):
    """An answer is correct if it has the words and symbols of the gold, or of one of its aliases, in their order."""

    name, rules_version = "exact", 3

    def accepts(self, gold: Any) -> bool:
        return is_answer(gold) and any(map(_is_gradable, gold_items(gold)[0]))

    def verify_one(self, attempt: Attempt) -> Verdict:
        golds = _spellings(attempt.problem.answer, attempt.question)
        return _compare(attempt.reply, golds, attempt.truncated, attempt.question)


def _spellings(gold: Any, question: str) -> list[str]:
    items, _ = gold_items(gold)
    if is_sequence(gold, question):
        return [", ".join(items), f"[{', '.join(items)}]", str(gold)]
    # Text that looks like a list may be meant literally.
    return list(dict.fromkeys([*items, gold_text(gold)])) if isinstance(gold, str) else items


def _compare(reply: str, golds: Sequence[str], truncated: bool, question: str) -> Verdict:
    letters = gold_letters(golds[0], question) if golds else None
    if letters and letters[-1] in options_in(question):
        chosen = find_answer(reply, AnswerType.LETTERS, truncated, question)
        return Verdict(chosen == letters, chosen)
    is_yes_or_no = all(gold.lower() in ("yes", "no", "true", "false") for gold in golds)
    found = readings(reply, AnswerType.YES_OR_NO if is_yes_or_no else AnswerType.WORDS, truncated, question)
    right = [reading for reading in found if any(same_text(gold, reading) for gold in golds)]
    *_, answer = None, *(right or found)
    return Verdict(bool(right), answer)


@lru_cache(maxsize=4096)
def _is_gradable(gold: str) -> bool:
    # No reply states a long text after "The answer is".
    return len(gold) > _LONGEST_STATED or passes_only_itself(
        gold, lambda reply: _compare(reply, [gold], False, "").correct
    )
