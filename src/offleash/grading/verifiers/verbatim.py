"""Passing one text and no other, so that a model's chance of success can be computed exactly."""

from collections.abc import Sequence
from typing import Any

from offleash.grading.verifiers.base import Attempt, Verdict, Verifier


class VerbatimVerifier(Verifier):
    """A completion is correct if it ended by itself and is the gold, character for character."""

    name = "verbatim"

    def accepts(self, gold: Any) -> bool:
        return isinstance(gold, str | int) and str(gold) != ""

    def verify(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        return [
            Verdict(False)
            if each.truncated
            else Verdict(each.completion == str(each.problem.answer), each.completion or None)
            for each in attempts
        ]
