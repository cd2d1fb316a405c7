"""The maths verifier. Plain numbers are compared here, exactly; the rest goes to math-verify in a worker."""

import re
from collections.abc import Sequence
from typing import Any

from offleash.tasks.verifiers.base import Attempt, Verdict, Verifier
from offleash.tasks.verifiers.workers import Workers
from offleash.text.answers import gold_text, math_answer, text_answer
from offleash.text.numbers import read_number, tidy
from offleash.text.reasoning import reply_of

LONGEST_ANSWER = 1000

_CLOCK = re.compile(r"0?(\d{1,2}:\d\d) ?(?:\\text\{ ?)?(?:([ap])\.?m\.?)?\}?", re.IGNORECASE)
_WORDS = re.compile(r"\(?([^\W\d_]+(?: [^\W\d_]+)*)\)?")
_UNWORKED = re.compile(r"[-( ]*[\d.,]+(?:[ ()]*(?:[-+*×x·÷]|\\times|\\cdot|\\div)[ (]*-?[\d.,]+)+[) ]*")


class MathVerifier(Verifier):
    name = "math"

    def __init__(self, deadline: float = 3.0) -> None:
        self._workers = Workers(deadline)

    def accepts(self, gold: Any) -> bool:
        return isinstance(gold, str | int | float) and 0 < len(gold_text(gold)) <= LONGEST_ANSWER

    def verify(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        golds = [tidy(gold_text(attempt.problem.answer)) for attempt in attempts]
        answers = [_answer(attempt, gold) for attempt, gold in zip(attempts, golds, strict=True)]
        pairs = [(gold, tidy(answer or "")) for gold, answer in zip(golds, answers, strict=True)]
        equal = {pair: _plainly_equal(*pair) for pair in dict.fromkeys(pairs)}
        undecided = [pair for pair, result in equal.items() if result is None]
        equal.update(zip(undecided, self._workers.compare(undecided), strict=True))
        return [Verdict(equal[pair], answer) for pair, answer in zip(pairs, answers, strict=True)]

    def close(self) -> None:
        self._workers.close()


def _answer(attempt: Attempt, gold: str) -> str | None:
    extract = text_answer if _WORDS.fullmatch(gold) else math_answer
    answer = extract(reply_of(attempt.completion, attempt.in_reasoning), attempt.truncated)
    return answer if answer and len(answer) <= LONGEST_ANSWER else None


def _plainly_equal(gold: str, answer: str) -> bool | None:
    """Whether the two are equal, or None where it takes algebra to tell."""
    if not answer:
        return False
    if gold_number := read_number(gold):
        result = answer if ", " in answer else answer.rpartition("=")[2].strip()
        if number := read_number(result):
            return gold_number.matches(number)
        # Restating "37 + 48" does not answer it.
        if _UNWORKED.fullmatch(result):
            return False
    gold_time, time = _CLOCK.fullmatch(gold), _CLOCK.fullmatch(answer)
    if gold_time and time:
        halves_of_day = {clock[2].lower() for clock in (gold_time, time) if clock[2]}
        return gold_time[1] == time[1] and len(halves_of_day) < 2
    gold_words, words = _WORDS.fullmatch(gold), _WORDS.fullmatch(answer)
    if gold_words and words:
        # As algebra, "on" would equal "no".
        return gold_words[1].casefold() == words[1].casefold()
    if gold_time or time:
        return False
    return True if gold == answer else None
