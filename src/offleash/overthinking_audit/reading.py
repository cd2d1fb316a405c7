"""Reading samples from any tool as reasoning traces. A row needs only a completion."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from offleash.answers import gold_text
from offleash.audits.grades import GradeReader
from offleash.audits.layout import (
    GRADE_NAMES,
    ID_NAMES,
    REASONING_NAMES,
    ROWS_AT_ONCE,
    ReadingOptions,
    SamplesFile,
)
from offleash.audits.reading import as_run, judged_step, samples_files
from offleash.data.formats.tables import Row, Source
from offleash.data.layouts.harness import POOLED
from offleash.data.layouts.reader import Layout, RowReader
from offleash.data.layouts.table import batches
from offleash.errors import OffleashError
from offleash.grading.rows import (
    completion_cell,
    completions_in,
    find_completions,
    for_each,
    is_cut,
    starts_in_reasoning,
)
from offleash.grading.suites import holds_tests
from offleash.overthinking_audit.markers import Markers
from offleash.overthinking_audit.trace import ReasoningTrace
from offleash.records.columns import Columns, cell, is_blank
from offleash.records.problem import question_in
from offleash.replies.reasoning import reply_of

LONGEST_TRACE = 4_000_000


@dataclass(frozen=True)
class Sampled:
    trace: ReasoningTrace
    origin: str
    problem: Hashable
    labels: dict[str, str]
    """The row's value in each column that the traces are grouped by."""
    step: int | None


class TraceReader:
    """Reads files, folders and runs, and grades the traces that need it."""

    def __init__(self, options: ReadingOptions, by: Sequence[str] | None, markers: Markers) -> None:
        """Group by the columns in `by` or, if it is None, by model, step or file where those differ."""
        self._options, self._by, self._markers = options, by, markers
        self._read_grade = GradeReader(options.verifier_threshold)
        self.notes: dict[str, None] = {}

    def read(self, source: Source) -> Iterator[Sampled]:
        """Yield the source's traces. For a run, yield those of every evaluation."""
        options, note = self._options, self.notes.setdefault
        if run := as_run(source):
            if judged_step(run) is None:
                raise OffleashError(
                    f"{run.path} has no finished evaluation. Give {run.rollouts_file} instead."
                )
            for name, files in run.evaluations().items():
                for path in files.values():
                    yield from self._read_file(SamplesFile(path, options, note), {"file": name})
        else:
            for stem, file in samples_files(source, options, note):
                yield from self._read_file(file, {"file": stem} if stem else {})

    def _read_file(self, file: SamplesFile, known: Mapping[str, str]) -> Iterator[Sampled]:
        table, options = file.table, file.options
        if not table.first:
            return
        columns = Columns(table.name, ({**known, **row.values} for row in table.first))
        layout = _Layout(file)
        by = {
            name: found
            for name in (("model", "step", "file") if self._by is None else self._by)
            if (found := columns.find([[name]], None if self._by is None else name, "--by"))
        }
        with ExitStack() as stack:
            grader = None
            if options.verifier or (layout.has_golds and file.may_be_graded_unasked(layout.grade)):
                grader = stack.enter_context(file.grader(layout.reader, layout.completion))
            for batch in batches(file.rows(), ROWS_AT_ONCE):
                traces_by_row = [layout.traces(row, self._markers) for row in batch]
                if grader:
                    grades = [[verdict.correct for verdict in verdicts] for _, verdicts in grader(batch)]
                else:
                    grades = [
                        layout.grades(row, len(each), self._read_grade)
                        for row, each in zip(batch, traces_by_row, strict=True)
                    ]
                for row, traces, correct in zip(batch, traces_by_row, grades, strict=True):
                    values = {**known, **row.values}
                    labels = {name: _label(cell(values, column)) for name, column in by.items()}
                    step = int(given) if str(given := cell(values, layout.step)).isdecimal() else None
                    for trace, grade in zip(traces, correct, strict=True):
                        problem = trace.question or (
                            known.get("file"),
                            str(cell(values, layout.id) or row.origin),
                        )
                        yield Sampled(replace(trace, correct=grade), row.origin, problem, labels, step)


class _Layout:
    def __init__(self, file: SamplesFile) -> None:
        table, options = file.table, file.options
        columns, first = table.columns, table.first
        self.reader = RowReader(table, Layout(answer_column=options.answer_column), of_samples=True)
        self.reader.check_one_gold()
        completion = find_completions(table, self.reader, options.completion_column)
        self._reasoning = None if file.has_fixed_columns else columns.find(REASONING_NAMES)
        if completion is None or completion == self._reasoning:
            completion, self._reasoning = self._reasoning, None
        if completion is None:
            raise columns.missing("completion", "--completion-column")
        self.completion, self.id = completion, table.column_for("id") or columns.find(ID_NAMES)
        tested = any(holds_tests(self.reader.written_gold(row)) for row in first)
        self.has_golds = self.reader.answer_column is not None and not tested
        # A score or reward may be anything, so by default only a column named as a grade counts.
        self.grade = columns.find(GRADE_NAMES[:2], options.correct_column, "--correct-column")
        if options.verifier or self.grade == self.reader.answer_column:
            self.grade = None
        self.step = columns.find([["step"]])
        self._truncated = columns.find([["truncated"], ["finish_reason"]])
        self._in_reasoning = columns.find([["in_reasoning"]])

    def traces(self, row: Row, markers: Markers) -> list[ReasoningTrace]:
        values = row.values
        problem = self.reader.problem(row)
        messages = problem.messages
        in_reasoning = starts_in_reasoning(cell(values, self._in_reasoning), problem)
        texts = completions_in(completion_cell(row, self.completion, self.grade), row.origin)
        if (
            len(texts) == 1
            and isinstance(reasoning_cell := cell(values, self._reasoning), str)
            and reasoning_cell.strip()
        ):
            texts, in_reasoning = [f"{reasoning_cell}</think>{reply_of(texts[0])}"], True
        if any(len(text) > LONGEST_TRACE for text in texts):
            raise OffleashError(
                f"{row.origin} has a completion of over {LONGEST_TRACE:,} characters. Remove the row."
            )
        gold = problem.answer if self.has_golds else None
        known = None if isinstance(gold, dict | list) else gold_text(gold) or None
        cuts = for_each(cell(values, self._truncated), len(texts), row)
        return [
            ReasoningTrace(
                text,
                in_reasoning,
                question_in(messages),
                known,
                None,
                is_cut(cut),
                markers,
            )
            for text, cut in zip(texts, cuts, strict=True)
        ]

    def grades(self, row: Row, count: int, read_grade: GradeReader) -> list[bool | None]:
        given = for_each(None if row.values.get(POOLED) else cell(row.values, self.grade), count, row)
        return [read_grade(each, row.origin) for each in given]


def _label(value: Any) -> str:
    return "(blank)" if is_blank(value) else str(value).strip()[:200]
