"""This module measures how diverse a set of stories is, and how far its words are from another set's."""

import math
import re
from collections import Counter

_WORD = re.compile(r"\w+(?:['’]\w+)?")
_MOST_STORIES, _PHRASE_WORDS = 5000, 3


class Prose:
    """This accumulates the word and trigram counts of a set of stories."""

    def __init__(self) -> None:
        self.words: Counter[str] = Counter()
        self._phrases: Counter[tuple[str, ...]] = Counter()
        self._stories: list[tuple[tuple[str, ...], ...]] = []

    def add(self, story: str) -> None:
        words = _WORD.findall(story.lower())
        self.words.update(words)
        own = tuple(dict.fromkeys(zip(*(words[offset:] for offset in range(_PHRASE_WORDS)), strict=False)))
        if own and len(self._stories) < _MOST_STORIES:
            self._phrases.update(own)
            self._stories.append(own)

    def diversity(self) -> float | None:
        """Return the share of a story's trigrams that another story lacks, averaged over all pairs.

        Unlike the share of distinct trigrams, it does not fall as the number of stories grows.
        """
        others = len(self._stories) - 1
        if others < 1:
            return None
        shared = (
            sum(self._phrases[phrase] - 1 for phrase in own) / (len(own) * others) for own in self._stories
        )
        return 1 - math.fsum(shared) / len(self._stories)

    def distance(self, other: "Prose") -> float | None:
        """Return the Jensen–Shannon divergence of the two sets' word frequencies, in bits.

        It is 0 for equal frequencies, and 1 when the sets have no word in common.
        """
        sizes = self.words.total(), other.words.total()
        if not all(sizes):
            return None
        pairs = (
            (self.words[word] / sizes[0], other.words[word] / sizes[1]) for word in self.words | other.words
        )
        return math.fsum(own * math.log2(2 * own / sum(pair)) for pair in pairs for own in pair if own) / 2
