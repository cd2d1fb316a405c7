"""Adding to a tally the measures that belong to a whole set of samples, such as diversity."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from statistics import fmean
from typing import Any

from offleash.audits.prose import Phrase, shared_with_others, trigrams, word_distance, words_in
from offleash.grading.verifiers.stories import StoryVerifier
from offleash.records.files import whole_rows
from offleash.records.run import RunFolder
from offleash.records.tally import Tally, tally
from offleash.replies.reasoning import reply_of

Row = Mapping[str, Any]
_MOST_STORIES = 5000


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
        self._stories: list[set[Phrase]] = []

    def add(self, story: str) -> None:
        self.words.update(words := words_in(story))
        if len(words) > 2 and len(self._stories) < _MOST_STORIES:
            self._stories.append(set(trigrams(words)))

    def diversity(self) -> float | None:
        """Return the share of a story's trigrams that another story lacks, averaged over all pairs."""
        return 1 - fmean(shared_with_others(self._stories)) if len(self._stories) > 1 else None

    def distance(self, other: "Prose") -> float | None:
        return word_distance(self.words, other.words)
