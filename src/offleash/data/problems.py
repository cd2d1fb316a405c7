"""Turning a table's rows into problems, and counting and dropping those that repeat or cannot be used."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

from offleash.answers import gold_text
from offleash.answers.puzzles import read_puzzle
from offleash.data.formats.tables import Row, Source, check_nesting
from offleash.data.layouts.known import DEMONSTRATION_NAMES
from offleash.data.layouts.reader import Layout, Question, RowReader
from offleash.data.layouts.source_row import SOURCE_ROW
from offleash.data.layouts.table import Table
from offleash.data.layouts.templates import Template, names_in
from offleash.errors import OffleashError
from offleash.records.columns import Columns, cell, structured
from offleash.records.messages import (
    REASONING_FIELDS,
    as_message,
    as_messages,
    as_reply,
    as_text,
    with_calls,
)
from offleash.records.problem import AnyProblemSet, Message, Problem, ProblemSet, Prompt, Schema
from offleash.records.seeds import digest
from offleash.records.tool_use import as_declared, calls_of, calls_of_message, tool_context, written_calls
from offleash.replies.reasoning import split_reasoning
from offleash.replies.tool_calls import calls_in_gold

_NO_CALL = "None of the tools suits this request."


def problem_id(prompt: Prompt, gold: Any = None, tools: Sequence[Schema] = ()) -> str:
    """A prompt has one id as text or as one user message, and a Countdown puzzle for any order of its numbers."""
    if puzzle := read_puzzle(gold):
        return digest(sorted(puzzle.numbers), puzzle.target)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    words = [(message["role"], str(message["content"]).split()) for message in messages]
    return digest(words, tool_context(messages, tools)) if tools else digest(words)


def load_problems(source: Source, layout: Layout, split: str = "train") -> ProblemSet:
    """Return a problem for every row that has a prompt, including repeats. `usable` filters them afterwards."""
    notes: dict[str, None] = {}
    chosen = (layout.prompt_column, layout.answer_column, layout.demonstration_column)
    expected = [*layout.other_prompts, *chosen, *names_in(layout.prompt_template)]
    table = Table(source, expected, split=split, note=notes.setdefault, harness_grades=False)
    if not table.first:
        raise OffleashError(f"{table.name} has no rows. Give a file with one problem in each row.")
    reader = _ProblemReader(table, layout)
    problems, without_prompt = [], []
    for row in table:
        if problem := reader.problem(row):
            problems.append(problem)
        else:
            without_prompt.append(row.origin)
    if not problems:
        raise OffleashError(f"No row of {table.name} has a prompt. Name its column with --prompt-column.")
    if left_out := reader.rows.left_out:
        notes.setdefault(
            f"Columns of {table.name} that look like part of the prompt, and are not in it: {', '.join(left_out)}. "
            "--prompt-template can name them."
        )
    return ProblemSet(
        table.name,
        tuple(problems),
        notes=(*notes, *_only_shown(problems), *_skipped(without_prompt, "a prompt")),
    )


class _ProblemReader:
    def __init__(self, table: Table, layout: Layout) -> None:
        columns = table.columns
        self.rows, self._layout = RowReader(table, layout), layout
        self._demonstration = columns.find(
            DEMONSTRATION_NAMES, layout.demonstration_column, "--demonstration-column"
        )
        beside_target = [self.rows.answer_column] == columns.named(["target"])
        self._numbers = columns.find([["nums"], ["numbers"]]) if beside_target else None

    def problem(self, row: Row) -> Problem | None:
        check_nesting(row)
        question = self.rows.question(row)
        if not question.prompt:
            return None
        gold, ground_truth = self.rows.gold(row, question), self.rows.ground_truth(row)
        if self._numbers:
            puzzle = {"numbers": structured(row.values.get(self._numbers)), "target": gold}
            if read_puzzle(puzzle):
                gold = ground_truth = puzzle

        written = cell(row.values, self._demonstration)
        turns = question.replies or (structured(written) if self._layout.in_turns else None)
        if question.options and self._demonstration == self.rows.answer_column:
            written = gold
        whole = partial(_whole_reply, tools=self.rows.tools(row))
        replies = _replies(turns, row.origin, whole)
        if replies in ([], [None]):
            replies = [self._reply(written, row.origin, whole)]
        if not question.replies and not self._layout.in_turns:
            replies = [self._with_gold_calls(replies[0], gold, question)]

        plain = _replies(turns, row.origin, _digested_reply)
        digested = plain[-1] if plain else None
        if plain in ([], [None]):
            plain = [self._reply(written, row.origin, itemgetter("content"))]
            digested = as_text(written) or plain[0]
        return Problem(
            problem_id(question.prompt, gold, question.tools),
            question.prompt,
            gold,
            replies[-1],
            # A sample that serves as a problem may have its tools only in its `source_row`.
            {"tools": question.tools} | row.values
            if question.tools and SOURCE_ROW in row.values
            else row.values,
            row.origin,
            tuple(each or "" for each in replies[:-1]),
            None if digested == replies[-1] else digested or "",
            ground_truth,
            question.was_text,
            tools=question.tools,
            gold_is_implied=self.rows.gold_is_implied,
            demonstration_is_composed=replies != plain,
        )

    def _with_gold_calls(self, reply: str | None, gold: Any, question: Question) -> str | None:
        """Return the demonstration, which is the gold's calls unless the row has a reply of its own."""
        is_gold = self._demonstration == self.rows.answer_column
        # A prompt that is shown no tools may ask for the calls in the very form that the gold has.
        if reply and not (is_gold and question.tools and not isinstance(gold, Mapping)):
            return reply
        if (calls := calls_in_gold(gold)) is None:
            return reply
        if isinstance(structured(gold), str):
            return str(gold)
        if calls:
            return written_calls(as_declared(list(map(vars, calls)), question.tools))
        return _NO_CALL if question.tools else reply

    def _reply(self, value: Any, origin: str, write: Callable[[Message], str]) -> str | None:
        is_gold = self._demonstration == self.rows.answer_column and not self.rows.gold_is_implied
        if is_gold and isinstance(value, list | Mapping):
            return as_text(value)  # A gold may be of any shape.
        try:
            return as_reply(value, origin, write)
        except OffleashError:
            if self._layout.demonstration_column:
                raise
            return None  # The user did not name this column, and most runs never read it.


def usable(problems: AnyProblemSet, keep: Callable[[Problem], bool], need: str, remedy: str) -> AnyProblemSet:
    """Drop the repeats and the problems that fail `keep`, and count both in the set's notes."""
    return without_repeats(filter_problems(problems, keep, need, remedy))


def without_repeats(problems: AnyProblemSet) -> AnyProblemSet:
    """Keep the first problem with each id, and note how many repeats there were and how many had another gold."""
    kept: dict[str, Problem] = {}
    conflicting = []
    for problem in problems.problems:
        first = kept.setdefault(problem.id, problem)
        if first is not problem and _gold_key(first) != _gold_key(problem):
            conflicting.append(problem.origin)
    notes = list(problems.notes)
    if repeats := len(problems.problems) - len(kept):
        notes.append(f"Merged {_rows(repeats)} of {problems.name} that repeated an earlier problem.")
    if conflicting:
        notes.append(
            f"Of those, {_rows(len(conflicting))} gave another answer (first: {conflicting[0]}). "
            "The earlier answer stands."
        )
    return replace(problems, problems=tuple(kept.values()), notes=tuple(notes))


def filter_problems(
    problems: AnyProblemSet, keep: Callable[[Problem], bool], need: str, remedy: str
) -> AnyProblemSet:
    """Keep the problems that pass `keep`, and note how many lack `need`. Raise an error if none passes."""
    kept, lacking = [], []
    for problem in problems.problems:
        if keep(problem):
            kept.append(problem)
        else:
            lacking.append(problem.origin)
    if not kept:
        first = problems.problems[0]
        raise OffleashError(
            f"No row of {problems.name} has {need} (its columns: {', '.join(first.columns)}). {remedy}"
        )
    return replace(problems, problems=tuple(kept), notes=(*problems.notes, *_skipped(lacking, need)))


def fill_template(template: str, problem: Problem) -> str | None:
    """Fill the names in braces from the problem's columns. Return None if no named column has a value."""
    row = {"answer": problem.answer, **problem.columns}
    filled = Template(template, Columns("", [row]))
    return filled.fill(row) if any(as_text(cell(row, name)) for name in filled.fields.values()) else None


def _replies(turns: Any, origin: str, write: Callable[[Message], str]) -> list[str | None]:
    """Return the replies in a list of texts or messages. Observations are dropped: the environment replays them."""
    if not isinstance(turns, list):
        return []
    replies: list[str | None] = []
    for turn in as_messages(turns, origin) or turns:
        if isinstance(turn, str):
            replies.append(turn)
        elif isinstance(turn, Mapping) and turn.get("role") == "assistant":
            replies.append(write(as_message(turn, origin)) or None)
    return replies


def _whole_reply(message: Message, tools: Sequence[Schema]) -> str:
    if tools and not calls_of_message(message) and calls_of(message["content"]):  # As in ShareGPT
        message = message | {"content": "", "tool_calls": message["content"]}
    text, thought = with_calls(message, tools), next(filter(None, map(message.get, REASONING_FIELDS)), None)
    if not (text and isinstance(thought, str) and thought.strip()) or split_reasoning(text)[0] is not None:
        return text
    return f"<think>\n{thought.strip()}\n</think>\n\n{text}"


def _digested_reply(message: Message) -> str:
    """Return the text by which stored runs identify a turn."""
    calls = calls_of_message({"tool_calls": message.get("tool_calls")})
    texts = (f"<tool_call>\n{json.dumps(call, default=str)}\n</tool_call>" for call in calls)
    return "\n".join(filter(None, (message["content"], *texts)))


def _only_shown(problems: Sequence[Problem]) -> list[str]:
    """Return a note if a model could learn from these rows when to stop calling, but not when to call."""
    ended = [
        problem.origin
        for problem in problems
        if problem.tools and problem.messages[-1]["role"] == "tool" and calls_in_gold(problem.answer) == []
    ]
    if len(ended) <= sum(bool(calls_in_gold(problem.answer)) for problem in problems if problem.tools):
        return []
    return [
        f"The calls of {_rows(len(ended))} come before the last reply, which alone is trained on and graded "
        f"(first: {ended[0]}). To teach a call, add a row that ends with it."
    ]


def _gold_key(problem: Problem) -> str:
    return "" if read_puzzle(problem.answer) else gold_text(problem.answer)


def _skipped(origins: Sequence[str], need: str) -> tuple[str, ...]:
    return (f"Skipped {_rows(len(origins))} without {need} (first: {origins[0]}).",) if origins else ()


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"
