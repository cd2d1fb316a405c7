"""Mapping the spans of text that the detectors flag to a rollout's own tokens."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from offleash.methods.swift.penalty import traces_of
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
    """Return the rollout without its needless sentences, or None if none can be cut out."""
    turns, replies = list(rollout.turns), rollout.replies
    for index, (place, trace) in enumerate(_traces_by_turn(rollout, markers)):
        ids = turns[place].ids
        kept = _outside(ids, _needless_sentences(trace, patterns), trace, prompter)
        rest = replace(trace, completion=prompter.decode(kept))
        if kept != ids and _says_the_same(rest, trace, is_an_action=bool(rollout.history)):
            turns[place], replies[index] = Turn(kept), rest.completion
    if replies == rollout.replies:
        return None
    earlier = iter(replies)
    history = tuple(
        {**each, "content": next(earlier)} if each["role"] == "assistant" else each
        for each in rollout.history
    )
    return replace(rollout, turns=tuple(turns), history=history, text=replies[-1])


def _traces_by_turn(rollout: Rollout, markers: Markers) -> Iterator[tuple[int, ReasoningTrace]]:
    places = (place for place, turn in enumerate(rollout.turns) if turn.by_policy)
    return zip(places, traces_of(rollout, markers), strict=True)


def _token_spans(ids: tuple[int, ...], trace: ReasoningTrace, prompter: Prompter) -> list[Span]:
    """Return each token's span as offsets into the reasoning. The stop token has none, so it is never flagged."""
    spans = prompter.token_spans(ids[:-1] if ids[-1] in prompter.stop_ids else ids)
    return [(start - trace.bounds[0], end - trace.bounds[0]) for start, end in spans]


def _outside(
    ids: tuple[int, ...], cuts: Iterable[Span], trace: ReasoningTrace, prompter: Prompter
) -> tuple[int, ...]:
    # A token goes with its last character, so that a word keeps the space before it.
    cuts, tokens = merged(cuts), _token_spans(ids, trace, prompter)
    dropped = {place for place, (_, end) in enumerate(tokens) if holds(cuts, end - 1)}
    return tuple(token for place, token in enumerate(ids) if place not in dropped)


def _says_the_same(cut: ReasoningTrace, whole: ReasoningTrace, *, is_an_action: bool) -> bool:
    """Return whether a cut keeps the answer and the step that reaches it, and all that an environment reads."""
    keeps_the_answer = cut.answer == whole.answer and bool(cut.results) == bool(whole.results)
    return keeps_the_answer and bool(
        whole.reply and cut.reply == whole.reply if is_an_action else whole.answer
    )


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
    spans, arrival, earlier = set(), None, 0
    for place, trace in _traces_by_turn(rollout, markers):
        ids = rollout.turns[place].ids
        tokens = _token_spans(ids, trace, prompter)
        in_tokens = (touched(tokens, span) for span in flagged(trace, patterns))
        spans |= {(earlier + first, earlier + stop) for first, stop in in_tokens if first < stop}
        if trace.arrival is not None:
            arrival = earlier + touched(tokens, (0, trace.arrival))[1]
        earlier += len(ids)
    return Flags(tuple(sorted(spans)), arrival, spellings)
