"""One completion's reasoning, with what the detectors need to know about it."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from offleash.answers import math_answer, text_answer
from offleash.overthinking_audit.arrival import Answer
from offleash.overthinking_audit.markers import PUBLISHED, Markers, lowered
from offleash.overthinking_audit.remaining import Work
from offleash.overthinking_audit.spans import Span, merged, words_of
from offleash.replies.reasoning import has_reasoning_block, reasoning_bounds, reply_of

_SENTENCE_END = re.compile(r"[.!?][\"”')*]{0,3}\s+|\n\s*|[。！？]")
_STATEMENT = re.compile(
    r"(?:answer\b\**(?: is| would be| should be|:)|boxed\{)[\s*$\\(]{0,6}(-?\d[\d.,/]{0,30}+)(?! ?[-+*×])"
)
_EQUATION = re.compile(
    r"(?<![\d.])((?:\d[\d.,]{0,15} ?[-−+*×x÷/] ?){1,4}\d[\d.,]{0,15})"
    r" ?= ?\$?(-?\d[\d,]{0,15}(?:\.\d{1,9})?)(?! ?[-−+*×÷/\d])"
)
_ADMISSION = re.compile(
    r"oops|my (?:mistake|bad)\b|(?<!if )(?<!maybe )(?<!perhaps )(?<!think )"
    r"\bi (?:made (?:a mistake|an error)|mis(?:read|calculated|counted)|was wrong)"
    r"|that(?:'s| is| was) (?:wrong|incorrect|not (?:right|correct))|that can't be (?:right|correct)"
)
_SENTENCES_AROUND_AN_ADMISSION = 2


@dataclass(frozen=True)
class ReasoningTrace:
    """Spans are character offsets into `reasoning`, except for `bounds`, which are into the completion."""

    completion: str
    in_reasoning: bool = False
    question: str = ""
    gold: str | None = None
    correct: bool | None = None
    truncated: bool = False
    markers: Markers = PUBLISHED
    is_last: bool = True
    """An episode's earlier replies give no answer, though a tool call may end in a number."""

    def after(self, earlier_replies: Iterable[str]) -> list["ReasoningTrace"]:
        """Return the traces of an episode that ends in this one."""
        earlier = (replace(self, completion=each, truncated=False, is_last=False) for each in earlier_replies)
        return [*earlier, self]

    @cached_property
    def bounds(self) -> Span:
        return reasoning_bounds(self.completion, self.in_reasoning)

    @cached_property
    def reasoning(self) -> str:
        return self.completion[slice(*self.bounds)]

    @cached_property
    def reply(self) -> str:
        """Return the text outside the reasoning, which is empty if the completion has no reasoning block."""
        has_block = has_reasoning_block(self.completion, self.in_reasoning)
        return reply_of(self.completion, self.in_reasoning) if has_block else ""

    @cached_property
    def lowered(self) -> str:
        return lowered(self.reasoning)

    @cached_property
    def words(self) -> list[Span]:
        return words_of(self.reasoning)

    @cached_property
    def marked(self) -> list[tuple[str, Span]]:
        return list(self.markers.find(self.reasoning))

    @cached_property
    def doubts(self) -> list[Span]:
        """Return the spans of the markers that are not everyday words."""
        return [span for marker, span in self.marked if marker not in self.markers.everyday]

    @cached_property
    def answer(self) -> str | None:
        """Return the final answer. For reasoning that was cut off, that is the last answer it stated."""
        if not self.is_last:
            return None
        reply = reply_of(self.completion, self.in_reasoning)
        text, cut = (reply, self.truncated) if reply.strip() else (self.reasoning, True)
        return math_answer(text, cut, self.question) or text_answer(text, cut)

    @cached_property
    def results(self) -> list[Span]:
        """Return each span in which the reasoning arrives at the final answer.

        The first runs on to the end of any work that remained when the answer's value first came up.
        """
        if not (self.answer and (found := self.results_for(self.answer))):
            return []
        end = Work(self.lowered, lowered(self.question), Answer(self.answer), self.sentence_at).end_from(
            found[0]
        )
        return [(found[0][0], end), *(span for span in found if span[0] >= end)]

    @property
    def arrival(self) -> int | None:
        """Return the offset just after the first arrival at the final answer, or None."""
        return self.results[0][1] if self.results else None

    def results_for(self, answer: str | None) -> list[Span]:
        return list(Answer(answer).results(self.lowered, lowered(self.question))) if answer else []

    @cached_property
    def corrections(self) -> list[Span]:
        """Return the spans in which the reasoning corrects a mistake.

        The mistake is a stated answer other than the final one or, before the final one is reached, a
        calculation that is redone with another result or an error that the model admits.
        """
        end = len(self.reasoning) if self.arrival is None else self.arrival
        spans = []
        if self.answer and self.results:
            final = Answer(self.answer)
            for stated in _STATEMENT.finditer(self.lowered, 0, self.results[-1][0]):
                if not final.equals(stated[1].rstrip(".,/")):
                    corrected = self.results[bisect_left(self.results, (stated.end(), 0))]
                    spans.append((stated.end(), corrected[1]))
        latest: dict[str, re.Match[str]] = {}
        for equation in _EQUATION.finditer(self.lowered, 0, end):
            earlier = latest.get(left := equation[1].replace(" ", ""))
            if earlier and earlier[2].replace(",", "") != equation[2].replace(",", ""):
                spans.append((earlier.end(), equation.end()))
            latest[left] = equation
        for admission in _ADMISSION.finditer(self.lowered, 0, end):
            start, stop = self.sentence_at(admission.start(), _SENTENCES_AROUND_AN_ADMISSION)
            spans.append((start, min(stop, end)))
        return merged(spans)

    def sentence_at(self, place: int, around: int = 0) -> Span:
        """Return the span of the sentence at this offset, with `around` more sentences on each side."""
        starts = self._sentence_starts
        index = min(bisect_right(starts, place), len(starts) - 1)
        return starts[max(0, index - 1 - around)], starts[min(index + around, len(starts) - 1)]

    @cached_property
    def _sentence_starts(self) -> list[int]:
        text = self.reasoning.rstrip()
        return [
            len(text) - len(text.lstrip()),
            *(end.end() for end in _SENTENCE_END.finditer(text)),
            len(text),
        ]
