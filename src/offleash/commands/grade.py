"""`offleash grade` marks each sample of a file as correct or not."""

import os
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from offleash.data.formats.earlier_output import covering
from offleash.data.formats.folders import shards
from offleash.data.formats.tables import Row, Source, check_suffix, edit_rows, write_rows
from offleash.data.layouts.known import COMPLETION_NAMES
from offleash.data.layouts.reader import Layout, RowReader
from offleash.data.layouts.table import Table, batches
from offleash.errors import OffleashError
from offleash.grading.rows import Grader, completion_cell, find_completions, holds_several
from offleash.grading.verifiers.base import Verdict, Verifier, verifier_columns
from offleash.grading.verifiers.choosing import Choice
from offleash.records.columns import is_true
from offleash.records.display import Displayed
from offleash.records.files import explaining_disk_errors
from offleash.records.graded_by import GRADED_BY, VERIFIER_OPTIONS, graded_by_of
from offleash.records.rollout import outcome_of
from offleash.settings.problems import FUNCTION_TIMEOUT
from offleash.user_code.time_limit import time_limit

_ROWS_AT_ONCE = 500
_FOLLOWING_FROM_GRADES = ("answer", "extracted", "outcome", "verifier", VERIFIER_OPTIONS, GRADED_BY)


@dataclass(frozen=True, repr=False)
class GradeResult(Displayed):
    out: Path | None
    samples: int
    correct: int
    unknown: int
    """The samples without a usable gold, and those on which the verifier failed."""
    accuracy: float | None
    warnings: tuple[str, ...]
    rows: list[dict[str, Any]] | None = None
    """The graded rows if no `out` was given, and None otherwise."""
    verifier_choice: str | None = None
    """Which verifier the golds called for and why, unless the user or the rows named one."""

    def summary(self) -> list[tuple[str, object]]:
        counts = f"{self.correct:,} of {self.samples - self.unknown:,}"
        return [
            ("verifier", self.verifier_choice),
            ("correct", counts),
            ("not graded", self.unknown or None),
            ("out", self.out),
        ]


def grade(
    samples: Source,
    *,
    out: str | os.PathLike[str] | None = None,
    verifier: str | Callable[..., Any] | None = None,
    verifier_threshold: float = 1.0,
    labels: Sequence[str] = (),
    json_schema: str | os.PathLike[str] | dict[str, Any] | None = None,
    function_timeout: float = FUNCTION_TIMEOUT,
    completion_column: str | None = None,
    answer_column: str | None = None,
) -> GradeResult:
    """Set `correct` in every row of a file or list of samples, and keep all else as it is.

    Without a `verifier`, the golds choose one. `out` is a new file, the samples' own file, or what grading them
    wrote before. Without it, the result has the graded `rows`.

    Example:
        samples = [{"completion": "The answer is 42.", "answer": "42"}, {"completion": "41", "answer": "42"}]
        result = offleash.grade(samples)
        print(result.accuracy, [row["correct"] for row in result.rows])  # 0.5 [True, False]
    """
    path = None if out is None else Path(out).expanduser()
    if path is not None:
        check_suffix(path)
    notes: dict[str, None] = {}
    expected = [*chain(*COMPLETION_NAMES), completion_column, answer_column]

    def open_table() -> Table:
        return Table(samples, expected, head=_ROWS_AT_ONCE, note=notes.setdefault, harness_grades=False)

    table = open_table()
    if not table.first:
        raise OffleashError(f"{table.name} has no rows. Give a file with one sample in each row.")
    reader = RowReader(table, Layout(answer_column=answer_column), of_samples=True)
    completion = find_completions(table, reader, completion_column)
    if completion is None:
        raise table.columns.missing("completion", "--completion-column")
    grade_column = table.columns.find([["correct"]]) or "correct"
    counts: Counter[bool | None] = Counter()

    files = _files_of(samples)
    as_input = [file for file in files if path and path.exists() and path.samefile(file)]
    is_whole_input = bool(files) and as_input == files
    in_place = path is not None and is_whole_input and files[0].suffix.lower() == path.suffix.lower()
    # An earlier output may lie in the folder of samples, and must not be read as input.
    left_out = () if in_place else tuple(f"{file}, " for file in as_input if len(files) > 1)

    def rows_of(table: Table) -> Iterator[Row]:
        return (row for row in table.every_row() if not row.origin.startswith(left_out))

    rows = rows_of(table)
    if path is not None and not in_place and path.exists() and path.stat().st_size:
        rewritten = {grade_column, reader.answer_column or "answer", *_FOLLOWING_FROM_GRADES}
        if isinstance(samples, Iterator):  # An iterator can be read only once, so check while grading.
            rows = covering(rows, path, completion, grade_column, rewritten)
        else:
            with explaining_disk_errors(path):
                deque(covering(rows_of(open_table()), path, completion, grade_column, rewritten), maxlen=0)

    with (
        time_limit(function_timeout),
        Grader(table, reader, completion, verifier, verifier_threshold, labels, json_schema) as grader,
    ):

        def graded() -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
            """Yield each row as its file has it, and the values that grading sets in it."""
            for batch in batches(rows, _ROWS_AT_ONCE):
                for row, (used, verdicts) in zip(batch, grader(batch), strict=True):
                    if table.is_sample(row):
                        counts.update(verdict.correct for verdict in verdicts)
                    values = row.stored or row.values
                    changes = _grades(values, verdicts, grade_column, completion_cell(row, completion))
                    if used:
                        changes |= _stamp(values, used, grader.choice)
                    if grade_column == reader.answer_column:  # The grade takes the gold's place.
                        changes["answer"] = row.values.get(grade_column)
                    yield values, changes
            if len(grader.failures) >= counts.total() > 0:
                raise OffleashError(grader.failures[0])

        whole_rows = (values | changes for values, changes in graded())
        kept = list(whole_rows) if path is None else None
        if path is not None:
            with explaining_disk_errors(path):
                if in_place:
                    columns = table.first[0].stored or table.first[0].values
                    edit_rows(path, columns, (changes for _, changes in graded()))
                else:
                    write_rows(path, whole_rows, files)

    known = counts[True] + counts[False]
    return GradeResult(
        path,
        counts.total(),
        counts[True],
        counts[None],
        counts[True] / known if known else None,
        (*notes, *grader.notes()),
        kept,
        grader.choice.sentence(table.name) if grader.choice else None,
    )


def _stamp(sample: dict[str, Any], verifier: Verifier, choice: Choice | None) -> dict[str, Any]:
    """Return the columns that record the verifier, unless a part of the file would get the same one anyway."""
    columns = verifier_columns(verifier)
    is_our_own = GRADED_BY in sample or {"verifier", "outcome"} <= sample.keys()
    if not is_our_own:
        was_chosen = choice is not None and choice.verifier == verifier.name
        has_options = VERIFIER_OPTIONS in columns or VERIFIER_OPTIONS in sample
        return columns if has_options or (was_chosen and verifier.name not in ("math", "countdown")) else {}
    graded_by = graded_by_of(sample)
    if graded_by.get("verifier") != verifier.fingerprint:
        graded_by.pop("problem", None)  # That digest covered what the previous verifier read.
    return columns | {GRADED_BY: graded_by | {"verifier": verifier.fingerprint}}


def _grades(values: dict[str, Any], verdicts: list[Verdict], column: str, completion: Any) -> dict[str, Any]:
    if holds_several(completion):
        return {column: [verdict.correct for verdict in verdicts]}
    [verdict] = verdicts
    grades: dict[str, Any] = {column: verdict.correct}
    # In rows that `eval` wrote, these two follow from the grade and would contradict the new one.
    if {"outcome", "extracted", "truncated"} <= values.keys():
        grades["extracted"] = verdict.extracted
        grades["outcome"] = outcome_of(
            verdict.correct, is_true(values["truncated"]), verdict.extracted is not None
        )
    return grades


def _files_of(samples: Source) -> list[Path]:
    """Return the files that the samples are read from, which are none for rows in memory or on the hub."""
    if not isinstance(samples, str | os.PathLike):
        return []
    path = Path(samples).expanduser()
    if path.is_dir():
        return shards(path, "train", lambda note: None)
    return [path] if path.exists() else []
