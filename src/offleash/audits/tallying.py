"""Adding to a tally the measures that belong to a whole set of samples, such as diversity."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from offleash.grading.verifiers.stories import StoryVerifier
from offleash.records.files import whole_rows
from offleash.records.run import RunFolder
from offleash.records.tally import Tally, tally
from offleash.replies.reasoning import reply_of

Row = Mapping[str, Any]
_WORD = re.compile(r"\w+(?:['’]\w+)?")
_MOST_STORIES, _PHRASE_WORDS = 5000, 3


def full_tally(rows: Iterable[Row]) -> Tally:
    written, human, seen = Prose(), Prose(), set()

    def passing() -> Iterator[Row]:
        for row in rows:
            if row.get("verifier") == StoryVerifier.name:
                written.add(reply_of(row["completion"], row["in_reasoning"]))
                if row["id"] not in seen:
                    seen.add(row["id"])
                    human.add(row["answer"])
            yield row

    result = tally(passing())
    story_measures = {
        "diversity": written.diversity(),
        "human_diversity": human.diversity(),
        "distance": written.distance(human),
    }
    known = {name: value for name, value in story_measures.items() if value is not None}
    return replace(result, measures=result.measures | known)


def pooled_tally(run: RunFolder, step: int) -> Tally:
    sets = run.evaluations()
    rows = (
        {**row, "id": (name, row["id"])} for name, files in sets.items() for row in whole_rows(files[step])
    )
    return replace(full_tally(rows), seconds_per_answer=run.seconds_per_answer(step, sets))


class Prose:
    """The word and trigram counts of a set of stories."""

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
