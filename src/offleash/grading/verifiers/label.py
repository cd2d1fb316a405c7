"""Grading a classification: the reply must name the gold, and no other label of the set."""

import re
from collections.abc import Iterable
from typing import Any

from offleash.answers import text_answer
from offleash.answers.labels import LabelSet, label_key
from offleash.grading.verifiers.base import Attempt, Verdict, Verifier
from offleash.records.seeds import digest

_LONGEST_LABEL = 100
_STATED = re.compile(
    r"^[ *#-]{0,9}(?:label|class|classification|category|sentiment|intent|topic)\**:[ *]*(\S.*)",
    re.IGNORECASE | re.MULTILINE,
)


def as_label(gold: Any) -> str | None:
    """None if the gold is too long or too structured to be a label."""
    text = str(gold).strip() if isinstance(gold, str | int | float) else ""
    return text if 0 < len(text) <= _LONGEST_LABEL and "\n" not in text else None


class LabelVerifier(Verifier):
    name = "label"

    def __init__(self, labels: Iterable[str]) -> None:
        self._labels = LabelSet(labels)

    @property
    def options(self) -> dict[str, Any]:
        return {"labels": list(self._labels.by_key.values())} if self._labels.by_key else {}

    @property
    def fingerprint(self) -> str:
        return f"{super().fingerprint}, {digest(sorted(self._labels.by_key))}"

    def accepts(self, gold: Any) -> bool:
        return as_label(gold) is not None and label_key(gold) in self._labels.by_key

    def verify_one(self, attempt: Attempt) -> Verdict:
        answer = text_answer(attempt.reply, attempt.truncated, attempt.question)
        stated = _STATED.findall(answer or "")
        label = self._labels.only_label_in("\n".join(stated) or answer or "")
        return Verdict(label is not None and label_key(label) == label_key(attempt.problem.answer), label)
