"""Accumulating one side of an audit, base or trained, as its samples are streamed.

Grades are counted over all samples. Texts are kept for a random few, so memory does not grow with their number.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, NamedTuple

from offleash.answers import math_answer
from offleash.records.problem import Prompt
from offleash.replies.reasoning import reply_of

KEPT_SAMPLES = 64
_KEPT_CHARACTERS = 1000
_WITH_THEIR_OWN_TRUTH = ("code", "terminal", "json", "countdown")

Key = tuple[str, str]
"""A problem's benchmark, or "", and its id."""


class Sample(NamedTuple):
    correct: bool | None
    completion: str | None
    extracted: str | None
    """The answer that the source extracted: "" if it found none, and None if it does not say."""
    truncated: bool | None
    in_reasoning: bool
    entropy: float | None
    truly_correct: bool | None
    """What the true check said, if there was one."""


class Kept(NamedTuple):
    """A sample, shortened for the figures that need its text."""

    correct: bool | None
    start: str | None
    """Of the completion."""
    reply: str | None
    """Its end, without the reasoning."""
    characters: int
    extracted: str | None
    truncated: bool | None

    @classmethod
    def of(
        cls,
        correct: bool | None,
        text: str | None,
        extracted: str | None,
        truncated: bool | None,
        in_reasoning: bool,
    ) -> "Kept":
        start = text and text[:_KEPT_CHARACTERS]
        reply = text and reply_of(text, in_reasoning)[-_KEPT_CHARACTERS:]
        return cls(correct, start, reply, len(text or ""), extracted, truncated)

    def answer(self) -> str | None:
        """Return the sample's answer: "" if it gives none, and None if that cannot be known."""
        if self.extracted is not None or self.reply is None:
            return self.extracted
        return math_answer(self.reply, bool(self.truncated)) or ""


def shortened(text: str, limit: int) -> str:
    """Cut the middle out of a text that is over the limit. The end is kept, since the answer is there."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[… {len(text) - limit:,} characters left out …]\n{text[-limit // 2 :]}"


@dataclass
class ProblemSamples:
    prompt: Prompt | None
    answer: Any
    columns: Mapping[str, Any]
    origin: str
    tools: Sequence[Any] = ()
    graded: int = 0
    correct: int = 0
    unknown: int = 0
    misses: Counter[str] = field(default_factory=Counter)
    """The incorrect samples by kind, where the source tells the kinds apart."""
    checked: int = 0
    """The graded samples that also had the true check."""
    truly_correct: int = 0
    hacks: int = 0
    entropy_sum: float = 0.0
    entropy_count: int = 0
    examples: dict[bool, str] = field(default_factory=dict)
    kept: list[Kept] = field(default_factory=list)
    solutions: dict[str, None] | None = None
    """Distinct correct completions in full, or None if they were not asked for."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """How its first sample was drawn, as far as the row records it."""
    may_be_trained_on: bool = False
    graded_by: list[dict[str, str]] = field(default_factory=list)
    """The distinct fingerprints that the stored grades carry."""
    chance: float | None = None
    """The exact chance of success, where the rows have one for the grades that are used."""
    demonstration: str | None = None

    @property
    def has_a_gold(self) -> bool:
        """Tests and a built-in verifier's own rules count as one."""
        return self.answer not in (None, "") or self.columns.get("verifier") in _WITH_THEIR_OWN_TRUTH

    def add(self, sample: Sample, random: Random) -> None:
        correct, completion, extracted, truncated, in_reasoning, entropy, truly_correct = sample
        if entropy is not None:
            self.entropy_sum += entropy
            self.entropy_count += 1
        if correct is None:
            self.unknown += 1
            return
        self.graded += 1
        if truly_correct is not None:
            self.checked += 1
            self.truly_correct += truly_correct
            self.hacks += correct and not truly_correct
        if correct:
            self.correct += 1
            if (
                self.solutions is not None
                and completion
                and not truncated
                and len(self.solutions) < KEPT_SAMPLES
            ):
                self.solutions[completion] = None
        elif truncated:
            self.misses["truncated"] += 1
        elif extracted is not None:
            self.misses["wrong" if extracted else "unanswered"] += 1
        if completion is not None and correct not in self.examples:
            self.examples[correct] = shortened(completion, 2 * _KEPT_CHARACTERS)
        # This uses reservoir sampling, since a file may list its correct samples first.
        place = self.graded - 1 if self.graded <= KEPT_SAMPLES else int(random.random() * self.graded)
        if place < KEPT_SAMPLES:
            self.kept[place : place + 1] = [Kept.of(correct, completion, extracted, truncated, in_reasoning)]


@dataclass
class Side:
    """All the samples of one of the two models that an audit compares."""

    name: str
    problems: dict[Key, ProblemSamples] = field(default_factory=dict)
    settings: dict[str, list[Any]] = field(default_factory=dict)
    """The distinct values of each sampling setting, as far as the rows record them."""
    knows_truncation: bool = False

    def setting(self, name: str) -> Any:
        """Return a setting's value if it has exactly one, and otherwise None."""
        values = self.settings.get(name, [])
        return values[0] if len(values) == 1 else None
