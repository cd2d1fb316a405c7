"""Which of a rollout's own tokens overthink."""

from collections.abc import Sequence
from dataclasses import replace

from offleash.engine.prompts import Prompter
from offleash.records.rollout import Group, Rollout
from offleash.rewards.overthinking import trace_of
from offleash.text.overthinking.markers import Markers
from offleash.text.overthinking.patterns import Patterns, flagged
from offleash.text.overthinking.spans import Span, touched


def with_flags(
    groups: Sequence[Group], prompter: Prompter, patterns: Patterns, markers: Markers
) -> list[Group]:
    spelled = prompter.spellings(markers.words)
    return [
        tuple(replace(_flagged(rollout, prompter, patterns, markers), markers=spelled) for rollout in group)
        for group in groups
    ]


def _flagged(rollout: Rollout, prompter: Prompter, patterns: Patterns, markers: Markers) -> Rollout:
    trace, last = trace_of(rollout, markers), rollout.turns[-1].ids
    # The stop token is no part of the text, and is never flagged.
    tokens = prompter.token_spans(last[:-1] if last[-1] in prompter.stop_ids else last)
    earlier, offset = rollout.length - len(last), trace.bounds[0]

    def in_tokens(span: Span) -> Span:
        first, stop = touched(tokens, (offset + span[0], offset + span[1]))
        return earlier + first, earlier + stop

    spans = {span for span in map(in_tokens, flagged(trace, patterns)) if span[0] < span[1]}
    arrival = None if trace.arrival is None else in_tokens((0, trace.arrival))[1]
    return replace(rollout, flagged=tuple(sorted(spans)), arrival=arrival)
