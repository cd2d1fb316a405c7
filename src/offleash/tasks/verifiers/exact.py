"""Exact match: the answer is the gold, letter for letter, apart from case, spacing and a final full stop."""

from collections.abc import Sequence
from typing import Any

from offleash.tasks.verifiers.base import Attempt, Verdict, Verifier
from offleash.text.answers import gold_text, text_answer
from offleash.text.reasoning import reply_of


class ExactVerifier(Verifier):
    name = "exact"

    def accepts(self, gold: Any) -> bool:
        return isinstance(gold, str | int | float) and bool(gold_text(gold))

    def verify(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        return [_verdict(attempt) for attempt in attempts]


def _verdict(attempt: Attempt) -> Verdict:
    answer = text_answer(reply_of(attempt.completion, attempt.in_reasoning), attempt.truncated)
    return Verdict(answer is not None and _plain(answer) == _plain(gold_text(attempt.problem.answer)), answer)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")
