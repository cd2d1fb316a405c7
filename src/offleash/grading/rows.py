"""Grading the completions in a table's rows, whichever model or tool wrote them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

from offleash.answers.puzzles import read_puzzle
from offleash.data.formats.tables import Row
from offleash.data.layouts.known import ANSWER_NAMES, COMPLETION_NAMES
from offleash.data.layouts.reader import RowReader
from offleash.data.layouts.source_row import SOURCE_ROW
from offleash.data.layouts.table import Table
from offleash.errors import OffleashError
from offleash.grading.suites import holds_tests
from offleash.grading.verifiers.base import Attempt, Verdict, Verifier
from offleash.grading.verifiers.builtin import is_built_in, make_verifier, named_verifier
from offleash.grading.verifiers.choosing import Choice, choose_verifier, labels_among
from offleash.grading.verifiers.countdown import CountdownVerifier
from offleash.grading.verifiers.functions import FunctionError
from offleash.grading.verifiers.json_value import JsonVerifier, UnusableSchema
from offleash.grading.verifiers.label import LabelVerifier, as_label
from offleash.records.columns import Columns, cell, is_blank, is_missing, is_true, plain_name, structured
from offleash.records.finish_reasons import is_unfinished
from offleash.records.graded_by import VERIFIER_OPTIONS, options_in
from offleash.records.messages import as_messages, as_reply
from offleash.records.problem import Problem
from offleash.replies.reasoning import opens_reasoning

_RUN_TESTS = "Give --verifier code to run them in the sandbox."
_MOST_TOKENS = 2**22
# A spreadsheet writes FALSE in its own language.
_NO = {"", "0", "0.0", "n", "no", "f", "false", "falsch", "falso", "faux", "none", "null", "nan", "na", "n/a"}


def find_completions(table: Table, reader: RowReader, chosen: str | None) -> str | None:
    """Return the column of completions, which may be that of whole conversations."""
    found = table.columns.find(
        COMPLETION_NAMES, chosen or table.column_for("completion"), "--completion-column"
    )
    if found is None and reader.conversation and any(reader.question(row).replies for row in table.first):
        return reader.conversation
    return found


def completions_in(value: Any, origin: str = "A row") -> list[str]:
    """Return the completions in a cell, which holds one (as text or as messages) or a list of them."""
    return [as_reply(each, origin) or "" for each in (value if holds_several(value) else [value])]


def holds_several(value: Any) -> bool:
    """Return whether the value is a list of completions, rather than one completion's messages."""
    return isinstance(value, list) and not (value and isinstance(value[0], Mapping))


def completion_cell(row: Row, column: str | None, grade_column: str | None = None) -> Any:
    """Return the row's completion cell, parsing a list of completions that was saved as text.

    A single completion can look like a list too, so the text is parsed only if the column's name or the rest
    of the row suggests several.
    """
    value = cell(row.values, column)
    if SOURCE_ROW in row.values or not (isinstance(value, str) and holds_several(items := structured(value))):
        return value
    columns = Columns("", [row.values])
    grade = structured(cell(row.values, grade_column or columns.find([["correct"]])))
    gold = structured(cell(row.values, columns.find(ANSWER_NAMES)))
    plural = plain_name(column or "").endswith("s")
    likely = plural or (row.delimited and is_blank(grade) and not _are_replies(gold))
    return items if isinstance(grade, list) or (likely and _are_replies(items)) else value


def _are_replies(items: Any) -> bool:
    given = [each for each in items if each is not None] if isinstance(items, list) else []
    return bool(given) and all(
        isinstance(each, str) or (isinstance(each, list) and not holds_several(each)) for each in given
    )


def for_each(value: Any, count: int, row: Row, counted: str = "completions") -> list[Any]:
    """Return one value for each of a row's samples, from a cell with one value for all or a list of them."""
    values = structured(value)
    if not isinstance(values, list):
        return [value] * count
    if len(values) != count:
        raise OffleashError(
            f"{row.origin} has {count} {counted} and a list of {len(values)} beside them. Give one for each."
        )
    return values


def is_cut(value: Any) -> bool:
    """Return whether a `truncated` or `finish_reason` value says that the model did not end the reply itself."""
    return plain_name(str(value)) not in _NO and is_unfinished(value)


def starts_in_reasoning(stored: Any, problem: Problem) -> bool:
    """Go by a row's `in_reasoning`, and only without one by its prompt, which a chat template may have closed."""
    return opens_reasoning(problem.messages[-1]["content"]) if is_missing(stored) else is_true(stored)


class Graded(NamedTuple):
    verifier: Verifier | None
    verdicts: list[Verdict]
    """One for each of the row's completions."""


class Grader:
    """Verifies rows of completions batch by batch, and keeps count of what it could not grade."""

    def __init__(
        self,
        table: Table,
        reader: RowReader,
        completion: str,
        verifier: str | Callable[..., Any] | None,
        threshold: float | None,
        labels: Sequence[str] = (),
        json_schema: Any = None,
    ) -> None:
        self._table, self._reader, self._completion, columns = table, reader, completion, table.columns
        # A later row may have one of these where the first rows do not.
        self._truncated, self._finish_reason, self._in_reasoning, self._named = (
            columns.find([[name]]) or name
            for name in ("truncated", "finish_reason", "in_reasoning", "verifier")
        )
        reader.check_one_gold()
        verifier = named_verifier(verifier, labels, json_schema)
        self._labels = list(map(str, labels))
        self._chosen = (
            make_verifier(verifier, 1.0 if threshold is None else threshold, json_schema=json_schema)
            if verifier
            else None
        )
        if reader.answer_column is None and not (self._chosen and self._chosen.accepts(None)):
            missing = columns.missing("answer", "--answer-column")
            raise missing if verifier else OffleashError(f"{missing} If it has tests, give --verifier code.")
        self._made: dict[tuple[str, str], Verifier] = {}
        self.choice: Choice | None = None
        """Set once a row has been graded by the verifier that suits the file's golds."""
        self.without_gold: list[str] = []
        self.failures: list[str] = []
        self._empty: list[str] = []
        self._with_tests: list[str] = []
        self._passed_over: dict[str, None] = {}
        self._rows = 0

    def __call__(self, rows: Sequence[Row]) -> list[Graded]:
        used: list[Verifier | None] = [None] * len(rows)
        problems = [self._reader.problem(row) for row in rows]
        attempts = list(map(self._attempts, rows, problems))
        verdicts = [[Verdict(None)] * len(of_row) for of_row in attempts]
        places: defaultdict[Verifier, list[tuple[int, int]]] = defaultdict(list)
        for index, (row, of_row) in enumerate(zip(rows, attempts, strict=True)):
            gold = problems[index].answer
            if not self._chosen and holds_tests(gold):
                self._with_tests.append(row.origin)
                continue
            verifier = used[index] = self._verifier_of(row, gold)
            if verifier.accepts(gold):
                places[verifier] += [(index, position) for position in range(len(of_row))]
                self._empty += [row.origin for attempt in of_row if not attempt.completion]
            else:
                self.without_gold.append(row.origin)
        self._rows += len(rows)
        if len(self._with_tests) == self._rows > 0:
            raise OffleashError(f"{self._with_tests[0]}: the gold is a program's tests. {_RUN_TESTS}")
        for verifier, wanted in places.items():
            results = self._verify(verifier, [attempts[index][position] for index, position in wanted])
            for (index, position), verdict in zip(wanted, results, strict=True):
                verdicts[index][position] = verdict
        return list(map(Graded, used, verdicts))

    def notes(self) -> list[str]:
        notes = []
        if self.without_gold:
            notes.append(
                f"Rows without a usable gold: {len(self.without_gold):,} (first: {self.without_gold[0]})."
            )
        if self._with_tests:
            notes.append(
                f"Rows whose gold is a program's tests, and so not graded: {len(self._with_tests):,} "
                f"(first: {self._with_tests[0]}). {_RUN_TESTS}"
            )
        if self.failures:
            notes.append(f"Samples that the verifier failed on: {len(self.failures):,}. {self.failures[0]}")
        if self._empty:
            notes.append(
                f"Missing completions, graded as empty text: {len(self._empty):,} (first: {self._empty[0]})."
            )
        if self._passed_over:
            notes.append(
                f"Samples that {' or '.join(self._passed_over)} had graded were now graded by a built-in "
                "verifier, since a file cannot name code to run. Give --verifier to grade them as before."
            )
        source_rows = self._reader.source_rows
        if source_rows and source_rows.lacking and self._chosen and self._chosen.reads_columns:
            origin, names = next(iter(source_rows.lacking.items()))
            notes.append(
                f"Samples graded without their problem's longest columns: {len(source_rows.lacking):,} (first: "
                f"{origin}, without {', '.join(names)}). Keep each problem's sample 0, which holds them."
            )
        return notes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for verifier in filter(None, (self._chosen, *self._made.values())):
            verifier.close()

    def _verifier_of(self, row: Row, gold: Any) -> Verifier:
        """A row may name a built-in verifier, but can never name code to run."""
        if self._chosen and (
            self._chosen.options or not isinstance(self._chosen, LabelVerifier | JsonVerifier)
        ):
            return self._chosen
        name, carried = self._name_for(row, gold), row.values.get(VERIFIER_OPTIONS)
        key = name, str(carried)
        if key not in self._made:
            options = options_in(carried)
            if name == LabelVerifier.name:
                options["labels"] = [*self._labels, *map(str, options.get("labels") or self._golds_as_labels)]
            self._made[key] = make_verifier(name, **options)
        verifier = self._made[key]
        # A gold may have been edited, or lie beyond what could be read ahead of a stream.
        if name == LabelVerifier.name and not verifier.accepts(gold) and (label := as_label(gold)):
            return LabelVerifier([*verifier.options["labels"], label])
        return verifier

    def _name_for(self, row: Row, gold: Any) -> str:
        named = row.values.get(self._named)
        if self._chosen or (isinstance(named, str) and is_built_in(named)):
            return str(self._chosen.name if self._chosen else named)
        if self._reader.source_rows and not is_missing(named):
            self._passed_over[str(named)] = None
        self.choice = self.choice or choose_verifier(map(self._reader.problem, self._table.again()))
        return CountdownVerifier.name if read_puzzle(gold) else self.choice.verifier

    @cached_property
    def _golds_as_labels(self) -> set[str]:
        return set(labels_among(map(self._reader.problem, self._table.again())))

    def _attempts(self, row: Row, problem: Problem) -> list[Attempt]:
        values = row.values
        in_reasoning = starts_in_reasoning(values.get(self._in_reasoning), problem)
        completion = completion_cell(row, self._completion)
        if self._reader.source_rows and isinstance(completion, str) and self._truncated in values:
            return [_as_sampled(row, problem, completion, in_reasoning, is_cut(values[self._truncated]))]
        texts = completions_in(completion, row.origin)
        ends = [values.get(self._truncated), values.get(self._finish_reason)]
        cuts = [for_each(end, len(texts), row) for end in ends if end is not None]
        return [
            Attempt(problem, text, (), in_reasoning, any(map(is_cut, cut)))
            for text, *cut in zip(texts, *cuts, strict=True)
        ]

    def _verify(self, verifier: Verifier, attempts: Sequence[Attempt]) -> list[Verdict]:
        """If a user's function fails, retry one by one, so that only the failures go ungraded."""
        try:
            return verifier.verify(attempts) if attempts else []
        except (FunctionError, UnusableSchema) as error:
            if len(attempts) > 1:
                return [verdict for attempt in attempts for verdict in self._verify(verifier, [attempt])]
            self.failures.append(str(error))
            return [Verdict(None)]


def _as_sampled(row: Row, problem: Problem, completion: str, in_reasoning: bool, truncated: bool) -> Attempt:
    """Return the attempt that one of Offleash's own samples was graded as."""
    values = row.values
    # In any other row, `history` is the problem's own column.
    is_episode = not is_missing(values.get("played_in")) or "prompt_ids" in values
    stored = structured(values.get("history") if is_episode else None)
    history = as_messages(stored, row.origin) or []
    # A tool may have returned None. Where Parquet has padded every message with nulls, they mean nothing.
    if history and history[0] == stored[0]:
        history = stored
    ids, tokens = structured(values.get("completion_ids")), str(values.get("tokens"))
    if not isinstance(ids, list):
        ids = bytes(min(int(tokens), _MOST_TOKENS) if tokens.isdecimal() else 0)
    return Attempt(problem, completion, ids, in_reasoning, truncated, history)
