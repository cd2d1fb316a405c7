"""Mining a model's own markers: the words that set its overthinking traces apart from the rest."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from offleash.overthinking_audit.markers import lowered
from offleash.overthinking_audit.patterns import Patterns, flagged
from offleash.overthinking_audit.spans import amount, merged
from offleash.overthinking_audit.trace import ReasoningTrace

MOST_MINED = 50
_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{2,30}(?:'[^\W\d_]{1,3})?(?!\w)")
_OPENER = re.compile(rf"(?:(?<=[.!?] )|(?<=\n)){_WORD.pattern}")
_PRIOR_WORDS, _LEAST_Z, _LEAST_PROBLEMS = 500, 2.0, 3
# A word is protected unless it is this many times as frequent in flagged text as in the rest. A word that
# seldom opens a sentence seldom starts a detour, so it needs a far higher ratio.
_OPENER_RATIO, _OTHER_WORD_RATIO = 3, 20
# A word is an opener if at least this share of its flagged uses open a sentence.
_OPENER_SHARE = 0.25


@dataclass(frozen=True)
class MinedWord:
    word: str
    z: float
    """The z-score of the word's log-odds ratio between overthinking and efficient traces."""
    overthinking: float
    """Occurrences per 1,000 words of flagged text."""
    needed: float
    """Occurrences per 1,000 words of all other text."""
    protected: bool
    """Too common in needed reasoning to serve as a marker."""


class MarkerMiner:
    """Accumulates word counts over traces, without keeping their text."""

    def __init__(self, patterns: Patterns) -> None:
        self._patterns = patterns
        self._by_problem: defaultdict[Hashable, list[tuple[int, Counter[str]]]] = defaultdict(list)
        self._wasted: Counter[str] = Counter()
        self._needed: Counter[str] = Counter()
        self._opening: Counter[str] = Counter()
        self._totals = Counter[str]()

    def add(self, trace: ReasoningTrace, problem: Hashable) -> None:
        spans = merged(flagged(trace, self._patterns))
        topic = set(_WORD.findall(lowered(trace.question)))
        every = Counter(_WORD.findall(trace.lowered))
        wasted = Counter(word for span in spans for word in _WORD.findall(trace.lowered, *span))
        waste = amount(trace.words, spans)
        self._wasted.update(wasted)
        self._opening.update(word for span in spans for word in _OPENER.findall(trace.lowered, *span))
        reply = lowered(trace.reply)
        self._needed.update(every - wasted + Counter(_WORD.findall(reply)))
        self._totals.update(wasted=waste, needed=len(trace.words) - waste + len(reply.split()))
        own = Counter({word: count for word, count in every.items() if word not in topic})
        # The key "" counts all other words. "wait,wait" is one of `trace.words` and two here, hence the max.
        own[""] = max(0, len(trace.words) - own.total())
        self._by_problem[problem].append((waste, own))

    def words(self) -> list[MinedWord]:
        """Return the markers and then the protected words, each by falling z-score.

        The statistic is that of Monroe et al. (2008).
        """
        overthinking, efficient = self._split_counts()
        sizes, both = (overthinking.total(), efficient.total()), overthinking + efficient
        problems = Counter(
            word for traces in self._by_problem.values() for word in set().union(*(own for _, own in traces))
        )
        if not all(sizes):
            return []
        found = []
        for word, count in both.items():
            prior = _PRIOR_WORDS * count / sum(sizes)
            if word and problems[word] >= min(_LEAST_PROBLEMS, len(self._by_problem)) and count < sum(sizes):
                counts = overthinking[word] + prior, efficient[word] + prior
                odds = [
                    math.log(own / (size + _PRIOR_WORDS - own))
                    for own, size in zip(counts, sizes, strict=True)
                ]
                if (z := (odds[0] - odds[1]) / math.sqrt(1 / counts[0] + 1 / counts[1])) >= _LEAST_Z:
                    found.append(self._mined(word, z))
        found.sort(key=lambda each: (-each.z, each.word))
        markers = [each for each in found if not each.protected][:MOST_MINED]
        return markers + [each for each in found if each.protected][:MOST_MINED]

    def _split_counts(self) -> tuple[Counter[str], Counter[str]]:
        """Return the word counts of the traces with more flagged words than average, and with fewer.

        The average is over a problem's traces. Problems with a single trace are pooled into one group.
        """
        several = [traces for traces in self._by_problem.values() if len(traces) > 1]
        lone = [traces[0] for traces in self._by_problem.values() if len(traces) == 1]
        overthinking, efficient = Counter[str](), Counter[str]()
        for traces in filter(None, (*several, lone)):
            usual = statistics.fmean(waste for waste, _ in traces)
            for waste, words in traces:
                if waste != usual:
                    (overthinking if waste > usual else efficient).update(words)
        return overthinking, efficient

    def _mined(self, word: str, z: float) -> MinedWord:
        wasted = 1000 * self._wasted[word] / max(1, self._totals["wasted"])
        needed = 1000 * self._needed[word] / max(1, self._totals["needed"])
        ratio = (
            _OPENER_RATIO if self._opening[word] >= _OPENER_SHARE * self._wasted[word] else _OTHER_WORD_RATIO
        )
        return MinedWord(word, z, wasted, needed, wasted <= ratio * needed)


def markers_among(mined: Iterable[MinedWord]) -> list[str]:
    return [each.word for each in mined if not each.protected]


def marker_file(mined: Sequence[MinedWord]) -> str:
    """Return the text of a file for --markers, with the protected words commented out."""

    def line(each: MinedWord) -> str:
        word = f"# {each.word}" if each.protected else each.word
        return f"{word:24}# {each.z:6.1f} {each.overthinking:8.2f} {each.needed:8.2f}"

    lines = [
        "# Markers of overthinking, a word or phrase a line. Edit the list, and give the file to --markers.",
        "# After each: its z-score, and how often 1,000 words hold it in overthinking and in needed reasoning.",
        *(line(each) for each in mined if not each.protected),
    ]
    if protected := [line(each) for each in mined if each.protected]:
        lines += ["", "# Protected, since needed reasoning uses them too:", *protected]
    return "\n".join(lines) + "\n"
