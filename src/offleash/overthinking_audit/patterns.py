"""A detector for each pattern of overthinking, which returns spans of the reasoning in linear time."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise

from offleash.overthinking_audit.markers import lowered
from offleash.overthinking_audit.spans import WORD, Span, holds, merged
from offleash.overthinking_audit.trace import ReasoningTrace

# Increase this with every change that can move a flagged span, so that a resumed run notices the change.
RULES_VERSION = 3

Detector = Callable[[ReasoningTrace], Iterable[Span]]
Patterns = Mapping[str, Detector]

_CHECK = re.compile(
    r"\b(?:double[- ]?check|re-?check|cross-?check|verif(?:y|ying|ication)|recalculat|recomput"
    r"|(?:me|i|i'll|let's|quick|sanity) (?:check|confirm|review|test)|check(?::| again))"
)
# These are ordinary words too: "she needs to make sure", "he rolls once more".
_POSSIBLE_CHECK = re.compile(
    r"\b(?:recap\b|make sure|to be (?:sure|safe|thorough)|(?:to|should|just|also) (?:check|confirm|review|test)"
    r"|checking\b(?! account)|check (?:if|that)|(?:over|through) (?:it|this|that|the \w+|each \w+) again"
    r"|(?:another|a different) (?:way|method|approach)\b|once more|one more time)"
)
_ADDRESSED_TO_ITSELF = re.compile(
    r"\b(?:i|me|let's|let us|we (?:can|could|should)|alternatively)\b"
    r"|^\W*(?:(?:now|just|and|but|so|also|wait),? ){0,2}(?:to|as a|check\w*|make|recap|another|going|once|one more)\b"
)
# In "they wait" and "the clerk has to verify", someone in the problem does it.
_VERBS_OF_A_STORY = ("wait", "check", "double", "verify", "recalculate", "recheck", "retry", "revisit")
_DONE_IN_THE_STORY = re.compile(
    r"\b(?:(?:he|she|they)(?: will| must| would| can| (?:have|need) to)?|(?:has|needs) to|the \w+ (?:will|must)"
    r"|(?:writes?|wrote|pays? (?:by|with)|receives?) a) $"
)
_SWITCH = re.compile(
    r"\b(?:alternatively|on second thought"
    r"|(?:another|different|other|better|simpler|easier) (?:way|method|approach|angle|strategy)\b"
    r"|(?:try|approach|think about) (?:\w+ ){0,3}(?:differently|instead|else))"
)
_WORKED_OUT = re.compile(r"(?:=|\bequals|\banswer\b[^.\n]{0,20}|\d is|\bwhich is|\bgives)[ $*\\(]{0,4}-?\d")
_DISMISSED = re.compile(r"\b(?:but|no|not|since|so)\b|n't")
_GIVING_UP = re.compile(
    r"\bover-?complicat|\b(?:too|more|getting) (?:complicated|confusing|messy)"
    r"|(?:\bnot|n't) (?:be )?(?:help(?:ful|ing)?|work(?:ing)?)\b"
    r"|scratch that|never mind|start (?:over|again|from scratch)"
)
_CONCLUDING = re.compile(r"\b(?:so|therefore|thus|hence|answer|total)\b")
_SENTENCES_OF_AN_APPROACH, _LONGEST_LEAD_IN, _LONGEST_SUBJECT = 4, 200, 30
_LOOP_WORDS, _LOOP_TIMES, _QUOTED_WORDS = 12, 3, 6


def hedging(trace: ReasoningTrace) -> list[Span]:
    """Return the markers of doubt, except those in a check that corrects a mistake.

    An everyday marker such as "but" counts only in a sentence that also has a marker of doubt.
    """
    doubts = (start for start, _ in trace.doubts if not _is_in_the_story(trace, start))
    doubting = merged(map(trace.sentence_at, doubts))
    return [
        span for _, span in trace.marked if holds(doubting, span[0]) and not holds(trace.corrections, span[0])
    ]


def reverifying(trace: ReasoningTrace) -> list[Span]:
    """Return the span from the first check after the final answer was reached to the closing sentence."""
    if (arrival := trace.arrival) is None:
        return []
    cues = [start for start, _ in trace.doubts if start >= arrival]
    cues += [check.start() for check in _CHECK.finditer(trace.lowered, arrival)]
    cues = [cue for cue in cues if not _is_in_the_story(trace, cue)]
    for check in _POSSIBLE_CHECK.finditer(trace.lowered, arrival):
        start = max(trace.sentence_at(check.start())[0], check.start() - _LONGEST_LEAD_IN)
        if _ADDRESSED_TO_ITSELF.search(trace.lowered[start : check.end()]):
            cues.append(check.start())
            break
    if not cues:
        return []
    opening, last = trace.sentence_at(min(cues))[0], trace.sentence_at(len(trace.reasoning))
    return [(opening if opening >= arrival else min(cues), last[0] if last[0] > max(cues) else last[1])]


def switching(trace: ReasoningTrace) -> list[Span]:
    """Return the approaches that are given up, or left for the next with neither a result nor a reason."""
    turns = list(dict.fromkeys(trace.sentence_at(cue.start()) for cue in _SWITCH.finditer(trace.lowered)))
    text, arrival = trace.lowered, trace.arrival or len(trace.reasoning)
    spans = [trace.sentence_at(cue.start()) for cue in _GIVING_UP.finditer(text, 0, arrival)]
    if turns and turns[0][1] <= arrival:
        before = trace.sentence_at(turns[0][0], around=_SENTENCES_OF_AN_APPROACH)[0]
        if not _WORKED_OUT.search(text, before, turns[0][0]):
            spans.append(turns[0])
    for (start, end), (next_start, next_end) in pairwise(turns):
        announces_the_next = end == next_start and "alternatively" not in text[start:end]
        settled = _WORKED_OUT.search(text, start, next_start) or _DISMISSED.search(text, start, next_start)
        if not (announces_the_next or settled):
            spans.append((start, next_end))
    return [span for span in merged(spans) if not holds(trace.corrections, span[0])]


def looping(trace: ReasoningTrace) -> list[Span]:
    """Return the third and later occurrences of any run of twelve words, unless it quotes the question."""
    runs = list(_ngrams(WORD.findall(trace.lowered), _LOOP_WORDS))
    repeated = {run for run, times in Counter(runs).items() if times >= _LOOP_TIMES}
    if not repeated:
        return []
    quotations = _phrases(lowered(trace.question))
    repeated = {run for run in repeated if quotations.isdisjoint(_phrases(" ".join(run)))}
    seen: Counter[tuple[str, ...]] = Counter()
    spans = []
    for index, run in enumerate(runs):
        if run in repeated:
            seen[run] += 1
            if seen[run] >= _LOOP_TIMES:
                spans.append((trace.words[index][0], trace.words[index + _LOOP_WORDS - 1][1]))
    return merged(spans)


def abandoning(trace: ReasoningTrace) -> list[Span]:
    """Return the span from the first doubt after the gold was concluded, if the final answer is wrong."""
    if trace.correct is not False or not trace.answer:
        return []
    for _, reached in trace.results_for(trace.gold):
        start, end = trace.sentence_at(reached - 1)
        if _CONCLUDING.search(trace.lowered, max(start, reached - 300), min(end, reached + 300)):
            for doubt, _ in trace.doubts:
                if doubt >= reached:
                    return [(doubt, len(trace.reasoning))]
            return []
    return []


def _is_in_the_story(trace: ReasoningTrace, cue: int) -> bool:
    """Return whether the cue is a verb whose subject is someone in the problem, and not the model."""
    is_verb = trace.lowered.startswith(_VERBS_OF_A_STORY, cue)
    return is_verb and bool(_DONE_IN_THE_STORY.search(trace.lowered, max(0, cue - _LONGEST_SUBJECT), cue))


def _ngrams(words: list[str], length: int) -> Iterable[tuple[str, ...]]:
    return zip(*(words[offset:] for offset in range(length)), strict=False)


def _phrases(text: str) -> set[tuple[str, ...]]:
    return set(_ngrams(re.findall(r"\w+", text), _QUOTED_WORDS))


BUILT_IN: Patterns = {
    "hedging": hedging,
    "re-verifying": reverifying,
    "switching": switching,
    "looping": looping,
    "abandoning": abandoning,
}
# Most of this detector's flags are wrong, so traces that show it are counted and their text is not flagged.
UNRELIABLE = frozenset({"switching"})


def flagged(trace: ReasoningTrace, patterns: Patterns) -> list[Span]:
    """Return the spans that training acts on.

    Abandoning is only reported, since it needs the gold and occurs only in wrong completions.
    """
    detectors = (detect for name, detect in patterns.items() if name not in (*UNRELIABLE, "abandoning"))
    return sorted({span for detect in detectors for span in detect(trace)})
