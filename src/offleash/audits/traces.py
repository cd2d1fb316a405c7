"""Reading anyone's samples as traces. They need only a completion."""

import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from offleash.audits.grades import GradeReader
from offleash.audits.layout import EXPECTED_NAMES, GRADE_NAMES, ID_NAMES, ReadingOptions
from offleash.audits.reading import as_run, evaluated_steps, files_in
from offleash.errors import OffleashError
from offleash.records.columns import Columns, cell, is_blank, is_true
from offleash.records.problem import Problem
from offleash.records.tables import Row, Source, read_rows, source_name
from offleash.tasks.grading import COMPLETION_NAMES, Grader, completion_cell, completions_in, for_each, is_cut
from offleash.tasks.sources import ANSWER_NAMES, PROMPT_NAMES, as_prompt, read_gold
from offleash.text.answers import gold_text
from offleash.text.overthinking.markers import Markers
from offleash.text.overthinking.trace import Trace, question_in
from offleash.text.reasoning import opens_reasoning

LONGEST_TRACE = 4_000_000
_ROWS_AT_ONCE = 200
_REASONING_NAMES = (("reasoning_content", "reasoning", "thinking"),)


@dataclass(frozen=True)
class Sampled:
    trace: Trace
    origin: str
    problem: Hashable
    labels: dict[str, str]
    """Its value in each column to split by."""


class TraceReader:
    def __init__(self, options: ReadingOptions, by: Sequence[str] | None, markers: Markers) -> None:
        """Without `by`, the traces are split by their model, step or file, where those differ."""
        self._options, self._by, self._markers = options, by, markers
        self._read_grade = GradeReader(options.verifier_threshold)

    def read(self, source: Source) -> Iterator[Sampled]:
        """Of a run, every evaluation."""
        folder = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
        if run := as_run(source):
            if not evaluated_steps(run):
                raise OffleashError(
                    f"{run.path} has no finished evaluation. Give {run.rollouts_file} instead."
                )
            for name, files in run.evaluations().items():
                for file in files.values():
                    yield from self._of_file(file, {"file": name})
        elif folder and folder.is_dir():
            for stem, file in files_in(folder):
                yield from self._of_file(file, {"file": stem})
        else:
            yield from self._of_file(source, {})

    def _of_file(self, source: Source, known: Mapping[str, str]) -> Iterator[Sampled]:
        options = self._options
        chosen = filter(None, (options.completion_column, options.answer_column, options.correct_column))
        rows = read_rows(source, expected=[*EXPECTED_NAMES, *chosen], split="test")
        if not (first := list(islice(rows, _ROWS_AT_ONCE))):
            return
        columns = Columns(source_name(source), ({**known, **row.values} for row in first))
        layout = _Layout(columns, first, options)
        by = {
            name: found
            for name in (("model", "step", "file") if self._by is None else self._by)
            if (found := columns.find([[name]], None if self._by is None else name, "--by"))
        }
        with ExitStack() as stack:
            grader = None
            if layout.grade is None and (layout.gold or options.verifier):
                threshold = 1.0 if options.verifier_threshold is None else options.verifier_threshold
                grader = stack.enter_context(
                    Grader(columns, options.verifier, threshold, layout.completion, layout.gold)
                )
            for batch in chain([first], iter(lambda: list(islice(rows, _ROWS_AT_ONCE)), [])):
                of_rows = [layout.traces(row, self._markers) for row in batch]
                grades = (
                    [[verdict.correct for verdict in of_row] for of_row in grader(batch)]
                    if grader
                    else [
                        layout.grades(row, len(each), self._read_grade)
                        for row, each in zip(batch, of_rows, strict=True)
                    ]
                )
                for row, traces, correct in zip(batch, of_rows, grades, strict=True):
                    values = {**known, **row.values}
                    labels = {name: _label(cell(values, column)) for name, column in by.items()}
                    for trace, grade in zip(traces, correct, strict=True):
                        problem = trace.question or (
                            known.get("file"),
                            str(cell(values, layout.id) or row.origin),
                        )
                        yield Sampled(replace(trace, correct=grade), row.origin, problem, labels)


class _Layout:
    def __init__(self, columns: Columns, first: Sequence[Row], options: ReadingOptions) -> None:
        self.completion = columns.find(COMPLETION_NAMES, options.completion_column, "--completion-column")
        self._reasoning = columns.find(_REASONING_NAMES)
        if self.completion is None or self.completion == self._reasoning:
            self.completion, self._reasoning = self._reasoning, None
        if self.completion is None:
            raise columns.missing("completion", "--completion-column")
        self.id, self._prompt = columns.find(ID_NAMES), columns.find(PROMPT_NAMES)
        self.gold = columns.find(ANSWER_NAMES, options.answer_column, "--answer-column")
        # A score or reward may be anything, so only a column that says it is a grade counts unasked.
        self.grade = columns.find(GRADE_NAMES[:2], options.correct_column, "--correct-column")
        if options.verifier or all(is_blank(cell(row.values, self.grade)) for row in first):
            self.grade = None
        self._truncated = columns.find([["truncated"], ["finish_reason"]])
        self._in_reasoning = columns.find([["in_reasoning"]])

    def traces(self, row: Row, markers: Markers) -> list[Trace]:
        values = row.values
        messages = Problem("", as_prompt(cell(values, self._prompt), row.origin)).messages
        in_reasoning = is_true(cell(values, self._in_reasoning)) or opens_reasoning(messages[-1]["content"])
        texts = completions_in(completion_cell(row, self.completion, self.grade), row.origin)
        if len(texts) == 1 and isinstance(apart := cell(values, self._reasoning), str) and apart.strip():
            texts, in_reasoning = [f"{apart}</think>{texts[0].rpartition('</think>')[2]}"], True
        if any(len(text) > LONGEST_TRACE for text in texts):
            raise OffleashError(
                f"{row.origin} has a completion of over {LONGEST_TRACE:,} characters. Remove the row."
            )
        gold = read_gold(row, self.gold)
        known = None if isinstance(gold, dict | list) else gold_text(gold) or None
        cuts = for_each(cell(values, self._truncated), len(texts), row)
        return [
            Trace(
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
        given = for_each(cell(row.values, self.grade), count, row)
        return [read_grade(each, row.origin) for each in given]


def _label(value: Any) -> str:
    return "(blank)" if is_blank(value) else str(value).strip()[:200]
