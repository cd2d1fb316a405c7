"""`offleash grade`"""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from offleash.errors import OffleashError
from offleash.records.columns import Columns, is_true
from offleash.records.files import explaining_disk_errors
from offleash.records.rollout import outcome_of
from offleash.records.tables import Row, Source, read_rows, source_name, write_rows
from offleash.tasks.grading import COMPLETION_NAMES, Grader, completion_cell, holds_several
from offleash.tasks.sources import ANSWER_NAMES
from offleash.tasks.verifiers.base import Verdict

_ROWS_AT_ONCE = 500


@dataclass(frozen=True)
class GradeResult:
    out: Path | None
    samples: int
    correct: int
    unknown: int
    """Samples without a usable gold, and those on which the verifier failed."""
    accuracy: float | None
    warnings: tuple[str, ...]
    rows: list[dict[str, Any]] | None = None
    """The graded rows, where no `out` was given."""


def grade(
    samples: Source,
    *,
    out: str | os.PathLike[str] | None = None,
    verifier: str | Callable[..., Any] | None = None,
    verifier_threshold: float = 1.0,
    completion_column: str | None = None,
    answer_column: str | None = None,
) -> GradeResult:
    """Set `correct` in every row of a file or list of samples, and keep all else as it is."""
    expected = [*chain(*COMPLETION_NAMES, *ANSWER_NAMES), *filter(None, (completion_column, answer_column))]
    rows = read_rows(samples, expected=expected)
    batches = iter(lambda: list(islice(rows, _ROWS_AT_ONCE)), [])
    first = next(batches, None)
    if first is None:
        raise OffleashError(f"{source_name(samples)} has no rows. Give a file with one sample in each row.")
    columns = Columns(source_name(samples), (row.values for row in first))
    grade_column = columns.find([["correct"]]) or "correct"
    counts: Counter[bool | None] = Counter()

    with Grader(columns, verifier, verifier_threshold, completion_column, answer_column) as grader:

        def graded() -> Iterator[dict[str, Any]]:
            for batch in chain([first], batches):
                for row, verdicts in zip(batch, grader(batch), strict=True):
                    counts.update(verdict.correct for verdict in verdicts)
                    yield _with_grades(row, verdicts, grade_column, completion_cell(row, grader.completion))
            if len(grader.failures) == counts.total() > 0:
                raise OffleashError(grader.failures[0])

        path = None if out is None else Path(out).expanduser()
        kept = list(graded()) if path is None else None
        if path is not None:
            with explaining_disk_errors(path):
                write_rows(path, graded())

    known = counts[True] + counts[False]
    return GradeResult(
        path,
        counts.total(),
        counts[True],
        counts[None],
        counts[True] / known if known else None,
        tuple(grader.notes()),
        kept,
    )


def _with_grades(row: Row, verdicts: list[Verdict], column: str, completion: Any) -> dict[str, Any]:
    if holds_several(completion):
        return {**row.values, column: [verdict.correct for verdict in verdicts]}
    [verdict] = verdicts
    graded = {**row.values, column: verdict.correct}
    # In rows that `eval` wrote, these two follow from the grade and would contradict the new one.
    if {"outcome", "extracted", "truncated"} <= graded.keys():
        graded["extracted"] = verdict.extracted
        graded["outcome"] = outcome_of(
            verdict.correct, is_true(graded["truncated"]), verdict.extracted is not None
        )
    return graded
