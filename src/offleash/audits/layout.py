"""Identifying the columns of a samples file, and reading the samples in each of its rows."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from offleash.audits.grades import GradeReader
from offleash.audits.samples import Sample
from offleash.data.formats.tables import Row, Source
from offleash.data.layouts.harness import POOLED
from offleash.data.layouts.known import COMPLETION_NAMES, TRL_LOGS, VERL_LOGS
from offleash.data.layouts.reader import Layout, RowReader
from offleash.data.layouts.table import Table
from offleash.errors import OffleashError
from offleash.grading.rows import Grader, completion_cell, completions_in, find_completions, for_each, is_cut
from offleash.grading.verifiers.builtin import is_built_in
from offleash.records.columns import cell, is_blank, is_true, structured
from offleash.records.graded_by import GRADED_BY
from offleash.records.problem import Prompt
from offleash.records.rollout import STUDENT, TRUE_ACCURACY

ROWS_AT_ONCE = 200
ID_NAMES = [
    (name,) for name in ("id", "problem_id", "question_id", "unique_id", "task_id", "doc_id", "index", "idx")
]
# verl's `score` may hold a format bonus or a length penalty, and its `acc` is the grade.
GRADE_NAMES = (
    ("correct", "is_correct", "correctness"),
    ("acc", "accuracy", "exact_match"),
    ("score", "scores"),
    ("reward", "rewards"),
)
_EXTRACTED_NAMES = (("extracted",), ("pred", "preds", "extracted_answer", "answer_parsed"))
_BENCHMARK_NAMES = (("benchmark",), ("data_source",), ("dataset",))
REASONING_NAMES = (("reasoning_content", "reasoning", "thinking"),)


@dataclass(frozen=True)
class ReadingOptions:
    id_column: str | None = None
    correct_column: str | None = None
    completion_column: str | None = None
    answer_column: str | None = None
    verifier: str | Callable[..., Any] | None = None
    """Regrades the samples, whatever grades the rows hold."""
    verifier_threshold: float | None = None
    filter: str | None = None
    keep_solutions: bool = False
    labels: Sequence[str] = ()
    json_schema: Any = None


class SamplesFile:
    def __init__(self, source: Source, options: ReadingOptions, note: Callable[[str], None]) -> None:
        chosen = (options.id_column, options.correct_column, options.completion_column, options.answer_column)
        self.table = table = Table(
            source,
            [*chain(*ID_NAMES, *GRADE_NAMES, *COMPLETION_NAMES), *chosen],
            split="test",
            head=ROWS_AT_ONCE,
            note=note,
            harness_filter=options.filter,
            harness_metric=options.correct_column,
            harness_grades=not options.verifier,
        )
        self.options, self._note = options, note
        # A harness log also has each document's own columns, whose names may mislead, so its columns are fixed.
        grade = table.column_for("grade")
        self.has_fixed_columns = grade is not None
        if grade:
            self.options = replace(options, correct_column=grade, id_column=table.column_for("id"))

    def grader(self, reader: RowReader, completion: str) -> Grader:
        options = self.options
        return Grader(
            self.table,
            reader,
            completion,
            options.verifier,
            options.verifier_threshold,
            options.labels,
            options.json_schema,
        )

    def rows(self) -> Iterator[Row]:
        """Yield the rows, but of a run's log only those that are fair samples of its model."""
        left_out: Counter[str] = Counter()
        for row in self.table:
            if kind := _not_the_models_own(row.values):
                left_out[kind] += 1
            else:
                yield row
        if left_out:
            counts = ", ".join(f"{count:,} {kind}" for kind, count in left_out.items())
            self._note(
                f"Rollouts of {self.table.name} that are no fair samples of its model, and left out: {counts}."
            )

    def may_be_graded_unasked(self, grade: str | None) -> bool:
        """Return whether grading the file here would overrule no verifier. A null grade is a verifier's word too."""
        rows = (row.values for row in chain(self.table.first, self.table.again()))
        if grade is None:
            # The grader goes by the verifier that a row names, if that is built in.
            return "verifier" not in self.table.columns.names or all(
                is_blank(name := each.get("verifier")) or is_built_in(str(name)) for each in rows
            )
        return all(
            is_blank(cell(each, grade))
            and is_blank(each.get("verifier"))
            and GRADED_BY not in each
            and not _is_logged(each)
            for each in rows
        )

    def has_samples(self) -> bool:
        """Return whether the rows are samples, since a folder may also hold tables of totals."""
        options, columns = self.options, self.table.columns
        reader = RowReader(self.table, Layout(), of_samples=True)
        chosen = filter(None, (options.id_column, options.completion_column))
        return bool(
            reader.prompt_column
            or columns.named(chain(chosen, *ID_NAMES, *COMPLETION_NAMES, *REASONING_NAMES))
        )


def _is_logged(values: Mapping[str, Any]) -> bool:
    """Return whether a row is from a run's `rollouts.jsonl`. In any other, `role` and `hint` are the user's columns."""
    return "policy_version" in values and "stage" in values and "role" in values


def _not_the_models_own(values: Mapping[str, Any]) -> str | None:
    if not _is_logged(values):
        return None
    if values["role"] != STUDENT:
        return f"in the role of {values['role']}"
    if not (is_blank(values.get("hint")) and is_blank(values.get("privileged"))):
        return "with a hint"
    return "drawn after seeing earlier ones" if is_true(values.get("follow_up")) else None


class SampleLayout:
    def __init__(self, file: SamplesFile) -> None:
        table, options = file.table, file.options
        columns, first = table.columns, table.first
        names = set(columns.names)
        logs = {each.name for each in table.layouts} & {TRL_LOGS, VERL_LOGS}
        self.reader = RowReader(table, Layout(answer_column=options.answer_column), of_samples=True)
        self.prompt, self.answer = self.reader.prompt_column, self.reader.answer_column
        # Neither TRL nor verl logs an id that stays with a problem.
        self.id = columns.find(() if logs else ID_NAMES, options.id_column, "--id-column")
        self.completion = find_completions(table, self.reader, options.completion_column)
        self.benchmark = columns.find(_BENCHMARK_NAMES)
        self.step = columns.find([["step"]])
        # TRL has a column for each reward function, and only the name shows which one grades the answer.
        named_as_grades = [
            name for name in columns.names if any(word in name.lower() for word in ("accura", "correct"))
        ]
        tiers = [["correct"], named_as_grades] if TRL_LOGS in logs else GRADE_NAMES
        self.grade = (
            None if options.verifier else columns.find(tiers, options.correct_column, "--correct-column")
        )
        can_grade = bool(self.completion and (self.answer or options.verifier))
        if can_grade and not options.verifier:
            stored = None if self.grade == self.answer else self.grade
            has_golds = not any(is_blank(cell(row.values, self.answer)) for row in first)
            if (has_golds or not stored) and file.may_be_graded_unasked(stored):
                self.grade = None
            elif not stored:
                raise OffleashError(
                    f"The samples of {table.name} have no grades, and name a verifier that is not built in. "
                    "Give it as --verifier."
                )
        if self.id is None and self.prompt is None:
            raise columns.missing("id or prompt", "--id-column")
        if self.grade is None and not can_grade:
            raise columns.missing("grade", "--correct-column")
        extracted = [*_EXTRACTED_NAMES, *([["answers"]] if self.answer not in (None, "answers") else [])]
        self._extracted = columns.find(extracted[:1] if file.has_fixed_columns else extracted)
        self._truncated = columns.find([["truncated"], ["finish_reason"]])
        self._entropy = columns.find([["entropy"]])
        self._in_reasoning = columns.find([["in_reasoning"]]) or "in_reasoning"
        self._nested = bool(self.grade and self.grade not in names)
        self.knows_truncation = self._truncated is not None

    def prompt_of(self, row: Row) -> Prompt | None:
        """Return the row's whole prompt or, for a harness document without one, the document's hash."""
        return self.reader.question(row).prompt or row.values.get("doc_hash")

    def samples(self, row: Row, read_grade: GradeReader) -> list[Sample]:
        """Return a row's samples. It holds either one, or several as a list in each column."""
        values: Mapping[Any, Any] = row.values
        grade = cell(values, self.grade) if self._nested else values.get(self.grade)
        completion = None if values.get(POOLED) else completion_cell(row, self.completion, self.grade)
        completions = None if completion is None else completions_in(completion, row.origin)
        if isinstance(grade, str):
            grade = structured(grade)
        if not isinstance(grade, list):
            [completion] = for_each(completions, 1, row, "grades")
            extracted, truncated, entropy = (
                values.get(self._extracted),
                values.get(self._truncated),
                values.get(self._entropy),
            )
            return [
                self._sample(read_grade(grade, row.origin), completion, extracted, truncated, entropy, values)
            ]
        others = (values.get(name) for name in (self._extracted, self._truncated, self._entropy))
        lists = [for_each(each, len(grade), row, "grades") for each in (completions, *others)]
        return [
            self._sample(read_grade(each, row.origin), text, extracted, truncated, entropy, values)
            for each, text, extracted, truncated, entropy in zip(grade, *lists, strict=True)
        ]

    def regraded(self, row: Row, verdicts: Sequence[Any]) -> list[Sample]:
        """Return a row's samples with the grades and extracted answers of `verdicts`."""
        values: Mapping[Any, Any] = row.values
        completions = completions_in(completion_cell(row, self.completion), row.origin)
        others = [for_each(values.get(name), len(verdicts), row) for name in (self._truncated, self._entropy)]
        return [
            self._sample(
                verdict.correct,
                completion,
                verdict.extracted or "",
                truncated,
                entropy,
                {"measures": verdict.measures, **values},
            )
            for verdict, completion, truncated, entropy in zip(verdicts, completions, *others, strict=True)
        ]

    def _sample(
        self,
        correct: bool | None,
        completion: str | None,
        extracted: Any,
        truncated: Any,
        entropy: Any,
        values: Mapping[str, Any],
    ) -> Sample:
        if extracted is not None or self._extracted:
            extracted = (
                "" if extracted in (None, "[invalid]", "[INVALID]", "[unparseable]") else str(extracted)[:200]
            )
        if truncated is not None and truncated is not False:
            truncated = is_cut(truncated)
        if entropy is not None and not isinstance(entropy, float):
            entropy = _number(entropy)
        return Sample(
            correct,
            completion,
            extracted,
            truncated,
            is_true(values.get(self._in_reasoning)),
            entropy if entropy == entropy else None,
            _truth(values.get("measures")),
        )


def _truth(measures: Any) -> bool | None:
    measures = measures and structured(measures)
    found = measures.get(TRUE_ACCURACY) if isinstance(measures, dict) else None
    return None if found is None else bool(found)


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError):
        return None
