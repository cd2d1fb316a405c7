"""Mapping the spans of text that the detectors flag to a rollout's own tokens."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from offleash.methods.swift.penalty import trace_of
from offleash.overthinking_audit.markers import Markers
from offleash.overthinking_audit.patterns import Patterns, flagged
from offleash.overthinking_audit.spans import Span, holds, merged, touched
from offleash.overthinking_audit.trace import ReasoningTrace
from offleash.records.rollout import Group, Rollout, Turn

if TYPE_CHECKING:
    from offleash.engine.prompts import Prompter
    from offleash.engine.spellings import Spellings


class Flags(NamedTuple):
    """A note of where a rollout overthinks. Its positions count the rollout's own tokens."""

    spans: tuple[Span, ...]
    arrival: int | None
    """The rollout took this many tokens to first reach its answer."""
    markers: Spellings
    """As the model's tokens spell them."""


def with_flags(
    groups: Sequence[Group], prompter: Prompter, patterns: Patterns, markers: Markers
) -> list[Group]:
    spellings = prompter.spellings(markers.words)
    return [
        tuple(rollout.with_note(_flags(rollout, prompter, patterns, markers, spellings)) for rollout in group)
        for group in groups
    ]


def without_flagged(
    rollout: Rollout, prompter: Prompter, patterns: Patterns, markers: Markers
) -> Rollout | None:
    """Return the rollout without its needless sentences, or None if none can be cut out.

    A cut that changes the answer or loses the step that reaches it is not made, and nor is one in an episode.
    """
    trace, ids = trace_of(rollout, markers), rollout.ids
    if len(rollout.turns) > 1 or not trace.answer:
        return None
    tokens, offset = prompter.token_spans(ids[:-1] if ids[-1] in prompter.stop_ids else ids), trace.bounds[0]
    cuts = merged((offset + start, offset + end) for start, end in _needless_sentences(trace, patterns))
    # A token goes with its last character, so that a word keeps the space before it.
    dropped = {place for place, (_, end) in enumerate(tokens) if holds(cuts, end - 1)}
    kept = tuple(token for place, token in enumerate(ids) if place not in dropped)
    cut = replace(rollout, turns=(Turn(kept),), text=prompter.decode(kept))
    rest = trace_of(cut, markers)
    is_sound = rest.answer == trace.answer and bool(rest.results) == bool(trace.results)
    return cut if dropped and is_sound else None


def _needless_sentences(trace: ReasoningTrace, patterns: Patterns) -> Iterator[Span]:
    """Yield the sentences that are flagged throughout, or that are flagged anywhere and follow the answer.

    Before the answer, a sentence that opens with "Hmm" may go on to a step that the rest depends on.
    """
    spans, arrival = merged(flagged(trace, patterns)), trace.arrival or len(trace.reasoning)
    for sentence, words in groupby(trace.words, lambda word: trace.sentence_at(word[0])):
        is_flagged = [holds(spans, start) for start, _ in words]
        if all(is_flagged) or (any(is_flagged) and sentence[0] >= arrival):
            yield sentence


def _flags(
    rollout: Rollout, prompter: Prompter, patterns: Patterns, markers: Markers, spellings: Spellings
) -> Flags:
    trace, last = trace_of(rollout, markers), rollout.turns[-1].ids
    # The stop token is no part of the text, and is never flagged.
    tokens = prompter.token_spans(last[:-1] if last[-1] in prompter.stop_ids else last)
    earlier, offset = rollout.length - len(last), trace.bounds[0]

    def in_tokens(span: Span) -> Span:
        first, stop = touched(tokens, (offset + span[0], offset + span[1]))
        return earlier + first, earlier + stop

    spans = {span for span in map(in_tokens, flagged(trace, patterns)) if span[0] < span[1]}
    arrival = None if trace.arrival is None else in_tokens((0, trace.arrival))[1]
    return Flags(tuple(sorted(spans)), arrival, spellings)
