"""Problems from a table: which column is what, which rows repeat, and which cannot be used."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from offleash.errors import OffleashError
from offleash.records.columns import Columns, cell, is_blank, is_missing, structured
from offleash.records.problem import Message, Problem, ProblemSet, Prompt
from offleash.records.seeds import digest
from offleash.records.tables import Row, Source, check_nesting, read_rows, source_name
from offleash.tasks.verifiers.builtin import verifier_for
from offleash.tasks.verifiers.countdown import read_puzzle
from offleash.text.answers import gold_text
from offleash.text.tool_calls import written_call

_Set = TypeVar("_Set", bound=ProblemSet)

# Names in one tier are equally likely, so a table with two of them needs a flag. An earlier tier wins.
PROMPT_NAMES = (("prompt",), ("question", "problem"), ("messages",), ("query", "instruction"), ("input",))
ANSWER_NAMES = (
    ("reward_model.ground_truth",),
    (
        "answer",
        "ground_truth",
        "gold",
        "gts",
        "final_answer",
        "gold_answer",
        "expected_answer",
        "correct_answer",
    ),
    ("target", "label", "reference"),
    ("solution",),
)
_DEMONSTRATION_NAMES = [
    (name,) for name in ("demonstration", "completion", "response", "solution", "output", "answer")
]
_HALVES = (("body", "question", " "), ("context", "question", "\n\n"), ("instruction", "input", "\n\n"))
_FIELD = re.compile(r"(?<!\{)\{([^{}]+)\}(?!\})")


@dataclass(frozen=True)
class Layout:
    prompt_column: str | None = None
    answer_column: str | None = None
    demonstration_column: str | None = None
    prompt_template: str | None = None
    in_turns: bool = False
    """For an environment. A demonstration may then be several replies, and MBPP's `text` is a prompt."""
    other_prompts: Sequence[str] = ()


def problem_id(prompt: Prompt, gold: Any = None) -> str:
    """One id for the same words, as text or as one message, and for one puzzle in any order."""
    if puzzle := read_puzzle(gold):
        return digest(sorted(puzzle.numbers), puzzle.target)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return digest([(message["role"], str(message["content"]).split()) for message in messages])


def load_problems(source: Source, layout: Layout, split: str = "train") -> ProblemSet:
    """Every row that has a prompt, repeats and all. `usable` then says which of them to keep."""
    name = source_name(source)
    expected = [key for tier in (*PROMPT_NAMES, *ANSWER_NAMES) for key in tier]
    expected += layout.other_prompts
    expected += filter(None, (layout.prompt_column, layout.answer_column, layout.demonstration_column))
    rows = list(
        read_rows(source, expected=[*expected, *_FIELD.findall(layout.prompt_template or "")], split=split)
    )
    if not rows:
        raise OffleashError(f"{name} has no rows. Give a file with one problem in each row.")
    columns = Columns(name, (row.values for row in rows))
    read_prompt = _prompt_reader(columns, layout)
    answer = columns.find(ANSWER_NAMES, layout.answer_column, "--answer-column")
    demonstration = columns.find(_DEMONSTRATION_NAMES, layout.demonstration_column, "--demonstration-column")
    numbers = (
        columns.find((("nums",), ("numbers",))) if answer and answer == columns.find((("target",),)) else None
    )
    # A `messages` column holds whole conversations. In any other, a last assistant message is a reply's start.
    conversations = (columns.find(PROMPT_NAMES, layout.prompt_column, None) or "").lower() == "messages"

    problems, without_prompt = [], []
    for row in rows:
        check_nesting(row)
        prompt, reply = as_prompt(read_prompt(row.values), row.origin), None
        written = structured(cell(row.values, demonstration)) if layout.in_turns else None
        if conversations and isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            start = [each["role"] for each in prompt].index("assistant") if layout.in_turns else -1
            prompt, reply, written = prompt[:start], prompt[-1]["content"], prompt[start:]
        if not prompt:
            without_prompt.append(row.origin)
            continue
        gold = read_gold(row, answer)
        if numbers and read_puzzle(
            puzzle := {"numbers": structured(row.values.get(numbers)), "target": gold}
        ):
            gold = puzzle
        *lead_up, reply = _replies(written, row.origin) or [reply]
        as_written = None
        if not (reply or lead_up):
            as_written = as_text(cell(row.values, demonstration))
            reply = _demonstration(row, demonstration, answer, layout)
        problems.append(
            Problem(
                problem_id(prompt, gold),
                prompt,
                gold,
                reply,
                row.values,
                row.origin,
                tuple(each or "" for each in lead_up),
                None if as_written == reply else as_written,
            )
        )
    if not problems:
        raise OffleashError(f"No row of {name} has a prompt. Name its column with --prompt-column.")
    golds = (problem.answer for problem in problems if problem.answer is not None)
    notes = _skipped(without_prompt, "a prompt")
    return ProblemSet(name, tuple(problems), verifier_for(next(golds, None)), notes=notes)


def usable(problems: _Set, keep: Callable[[Problem], bool], need: str, remedy: str) -> _Set:
    """The set without its repeats and without the rows that lack what is needed, both counted in its notes."""
    return without_repeats(with_what_is_needed(problems, keep, need, remedy))


def without_repeats(problems: _Set) -> _Set:
    kept: dict[str, Problem] = {}
    conflicting = [
        problem.origin
        for problem in problems.problems
        if _gold_key(kept.setdefault(problem.id, problem)) != _gold_key(problem)
    ]
    notes = list(problems.notes)
    if repeats := len(problems.problems) - len(kept):
        notes.append(f"Merged {_rows(repeats)} of {problems.name} that repeated an earlier problem.")
    if conflicting:
        notes.append(
            f"Of those, {_rows(len(conflicting))} gave another answer (first: {conflicting[0]}). "
            "The earlier answer stands."
        )
    return replace(problems, problems=tuple(kept.values()), notes=tuple(notes))


def with_what_is_needed(problems: _Set, keep: Callable[[Problem], bool], need: str, remedy: str) -> _Set:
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
    """With the problem's columns in place of their names in braces. None if it names none that has a value."""
    row = {"answer": problem.answer, **problem.columns}
    fields = _fields_of(template, Columns("", [row]))
    return _filled(template, fields, row) if any(as_text(cell(row, key)) for key in fields.values()) else None


def read_gold(row: Row, column: str | None) -> Any:
    gold = cell(row.values, column)
    if isinstance(gold, list) and len(gold) == 1:
        gold = gold[0]
    if row.decimal_commas and isinstance(gold, str) and re.fullmatch(r"\s*-?[\d.]*\d,\d+\s*", gold):
        raise OffleashError(
            f"{row.origin}: in a file with semicolons, the comma in {gold!r} may be a decimal mark. "
            "Write a decimal with a point, a whole number without commas, or a list with a space after each comma."
        )
    if is_missing(gold) or (isinstance(gold, float) and not math.isfinite(gold)):
        return None
    return gold.strip() if isinstance(gold, str) else gold


def as_prompt(value: Any, origin: str) -> Prompt:
    """Text or a list of messages, which a CSV cell may hold too."""
    if is_missing(value):
        return ""
    messages = structured(value)
    if messages and isinstance(messages, list) and all(map(_is_message, messages)):
        return [_message(message, origin) for message in messages]
    if isinstance(value, list | Mapping):
        raise OffleashError(
            f"{origin}: a prompt is text, or a list of messages that each have a role and content."
        )
    return str(value)


def as_text(value: Any) -> str | None:
    """Any cell as text. Of messages, the last."""
    if isinstance(value, list) and value and isinstance(value[-1], Mapping):
        value = value[-1].get("content")
    return None if is_blank(value) else str(value)


def as_reply(value: Any, origin: str) -> str | None:
    """Text, a message, or the last of several. None where the model has not replied."""
    held = structured(value)
    last = held[-1] if isinstance(held, list) and held else held
    # A reply may itself be JSON, so text stays text unless it is plainly a message or an API's response.
    if isinstance(value, str) and not (
        _is_message(last) or (isinstance(last, Mapping) and {"choices", "usage"} <= last.keys())
    ):
        last = value
    elif isinstance(last, Mapping) and last.keys() & {"content", "tool_calls"}:
        replied = str(last.get("role")).lower() not in ("user", "human", "system", "tool")
        last = _message(last, origin)["content"] if replied else None
    elif isinstance(last, Mapping | list) or (isinstance(held, list) and len(held) > 1):
        found = f"an object with {', '.join(map(str, last))[:100]}" if isinstance(last, Mapping) else "a list"
        raise OffleashError(
            f"{origin}: a reply is text, or a message with a role and content, and this is {found}. "
            "Put its text in a column of its own."
        )
    return None if is_missing(last) else str(last)


def _demonstration(row: Row, column: str | None, answer: str | None, layout: Layout) -> str | None:
    value = cell(row.values, column)
    if column == answer and isinstance(value, list | Mapping):  # A gold may be of any shape.
        return as_text(value)
    try:
        return as_reply(value, row.origin)
    except OffleashError:
        if layout.demonstration_column:
            raise
        return None  # Most runs never read a column that nobody named.


def _replies(turns: Any, origin: str) -> list[str | None]:
    """Of a list of replies, or of messages, whose observations the environment gives again."""
    replies: list[str | None] = []
    for turn in turns if isinstance(turns, list) else ():
        if isinstance(turn, str):
            replies.append(turn)
        elif isinstance(turn, Mapping) and turn.get("role") == "assistant":
            calls = (written_call(call.get("function", call)) for call in turn.get("tool_calls") or ())
            replies.append("\n".join(filter(None, (_message(turn, origin)["content"], *calls))) or None)
    return replies


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value and "content" in value


def _message(fields: Mapping[str, Any], origin: str) -> Message:
    content = fields.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
            raise OffleashError(
                f"{origin}: a message holds something other than text. Remove images and audio."
            )
        content = "".join(str(part.get("text", "")) for part in content)
    present = {key: value for key, value in fields.items() if value is not None}
    return {**present, "content": "" if content is None else str(content)}


def _prompt_reader(columns: Columns, layout: Layout) -> Callable[[Mapping[str, Any]], Any]:
    template = layout.prompt_template
    if template is None:
        names = (
            (*PROMPT_NAMES, *((name,) for name in layout.other_prompts), ("text",))
            if layout.in_turns
            else PROMPT_NAMES
        )
        prompt = columns.find(names, layout.prompt_column, "--prompt-column")
        if prompt is None:
            raise columns.missing("prompt", "--prompt-column")
        # SVAMP's question makes no sense without its body, nor an Alpaca instruction without its input.
        pairs = [
            (columns.find(((first,),)), columns.find(((second,),)), gap) for first, second, gap in _HALVES
        ]
        for first, second, gap in pairs:
            if first and second and prompt in (first, second) and not layout.prompt_column:
                return lambda row: gap.join(
                    str(row[key]) for key in (first, second) if not is_blank(row.get(key))
                )
        return lambda row: cell(row, prompt)
    fields = _fields_of(template, columns)
    if not fields:
        raise OffleashError(
            f"--prompt-template names no column of {columns.source}. Put one of {columns} in braces."
        )
    return lambda row: _filled(template, fields, row)


def _fields_of(template: str, columns: Columns) -> dict[str, str]:
    return {field: key for field in _FIELD.findall(template) if (key := columns.find(((field,),)))}


def _filled(template: str, fields: Mapping[str, str], row: Mapping[str, Any]) -> str:
    return _FIELD.sub(
        lambda field: (as_text(cell(row, fields[field[1]])) or "") if field[1] in fields else field[0],
        template,
    )


def _gold_key(problem: Problem) -> str:
    return "" if read_puzzle(problem.answer) else gold_text(problem.answer)


def _skipped(origins: Sequence[str], need: str) -> tuple[str, ...]:
    return (f"Skipped {_rows(len(origins))} without {need} (first: {origins[0]}).",) if origins else ()


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"
