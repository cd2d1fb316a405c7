"""Passing one text and no other, so that a model's chance of success can be computed exactly."""

from typing import Any

from offleash.grading.verifiers.base import Attempt, Verdict, Verifier


class VerbatimVerifier(Verifier):
    """A completion is correct if it ended by itself and is the gold, character for character."""

    name = "verbatim"

    def accepts(self, gold: Any) -> bool:
        return isinstance(gold, str | int) and str(gold) != ""

    def verify_one(self, attempt: Attempt) -> Verdict:
        if attempt.truncated:
            return Verdict(False)
        return Verdict(attempt.completion == str(attempt.problem.answer), attempt.completion or None)
