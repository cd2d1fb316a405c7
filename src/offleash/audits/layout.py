"""Which column of a samples file is what, and the samples in one of its rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from offleash.audits.grades import GradeReader
from offleash.audits.samples import Sample
from offleash.records.columns import Columns, cell, is_true, structured
from offleash.records.tables import Row
from offleash.tasks.grading import COMPLETION_NAMES, completion_cell, completions_in, for_each, is_cut
from offleash.tasks.sources import ANSWER_NAMES, PROMPT_NAMES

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
EXPECTED_NAMES = [*chain(*ID_NAMES, *GRADE_NAMES, *COMPLETION_NAMES, *ANSWER_NAMES, *PROMPT_NAMES)]


@dataclass(frozen=True)
class ReadingOptions:
    id_column: str | None = None
    correct_column: str | None = None
    completion_column: str | None = None
    answer_column: str | None = None
    verifier: str | Callable[..., Any] | None = None
    """Grade afresh with this, whatever grades the rows hold."""
    verifier_threshold: float | None = None
    filter: str | None = None
    keep_solutions: bool = False


class SampleLayout:
    def __init__(self, columns: Columns, first: Sequence[Row], options: ReadingOptions) -> None:
        names = set(columns.names)
        from_trl = {"step", "prompt", "completion", "advantage"} <= names
        from_verl = {"input", "output", "score", "step"} <= names
        self.prompt = "input" if from_verl else columns.find(PROMPT_NAMES)
        # Neither TRL nor verl logs an id that stays with a problem.
        self.id = columns.find(() if from_trl or from_verl else ID_NAMES, options.id_column, "--id-column")
        self.completion = columns.find(COMPLETION_NAMES, options.completion_column, "--completion-column")
        self.answer = columns.find(ANSWER_NAMES, options.answer_column)
        self.benchmark = columns.find(_BENCHMARK_NAMES)
        self.step = columns.find([["step"]])
        # TRL has a column for each reward function, and only its name can tell that one judges the answer.
        telling = [
            name for name in columns.names if any(word in name.lower() for word in ("accura", "correct"))
        ]
        tiers = [["correct"], telling] if from_trl else GRADE_NAMES
        self.grade = (
            None if options.verifier else columns.find(tiers, options.correct_column, "--correct-column")
        )
        can_grade = bool(self.completion and (self.answer or options.verifier))
        if can_grade and all(
            cell(row.values, self.grade) in (None, "") and cell(row.values, self.answer) for row in first
        ):
            self.grade = None
        if self.id is None and self.prompt is None:
            raise columns.missing("id or prompt", "--id-column")
        if self.grade is None and not can_grade:
            raise columns.missing("grade", "--correct-column")
        self._extracted = columns.find([*_EXTRACTED_NAMES, *([["answers"]] if self.answer else [])])
        self._truncated = columns.find([["truncated"], ["finish_reason"]])
        self._entropy = columns.find([["entropy"]])
        self._in_reasoning = columns.find([["in_reasoning"]]) or "in_reasoning"
        self._nested = bool(self.grade and self.grade not in names)
        self.knows_truncation = self._truncated is not None

    def samples(self, row: Row, read_grade: GradeReader) -> list[Sample]:
        """A row holds one sample, or a list in each of these columns."""
        values: Mapping[Any, Any] = row.values
        grade = cell(values, self.grade) if self._nested else values.get(self.grade)
        completion = completion_cell(row, self.completion, self.grade)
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
        values: Mapping[Any, Any] = row.values
        completions = completions_in(completion_cell(row, self.completion), row.origin)
        others = [for_each(values.get(name), len(verdicts), row) for name in (self._truncated, self._entropy)]
        return [
            self._sample(verdict.correct, completion, verdict.extracted or "", truncated, entropy, values)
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
        )


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError):
        return None
