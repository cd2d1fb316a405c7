"""This module adds to a tally the measures that belong to a whole set of samples, such as diversity."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from offleash.audits.prose import Prose
from offleash.grading.verifiers.stories import StoryVerifier
from offleash.records.files import whole_rows
from offleash.records.run import RunFolder
from offleash.records.tally import Tally, tally
from offleash.replies.reasoning import reply_of

Row = Mapping[str, Any]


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
    """Return the tally of all of a run's eval sets together at one step."""
    sets = run.evaluations()
    rows = (
        {**row, "id": (name, row["id"])} for name, files in sets.items() for row in whole_rows(files[step])
    )
    return replace(full_tally(rows), seconds_per_answer=run.seconds_per_answer(step, sets))
