"""A sample carries its problem's row, so that a verifier can be given the same problem again.

Short columns stand beside the sample's own. The column `source_row` says where each is, and holds the rest.
It is JSON text, which no file format alters.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from offleash.data.formats.tables import Row
from offleash.data.layouts.known import TOOL_NAMES
from offleash.errors import OffleashError
from offleash.records.columns import is_missing, plain_name, structured
from offleash.records.problem import Problem, Schema
from offleash.records.rollout import DATA_SOURCE
from offleash.records.seeds import digest
from offleash.records.tool_use import tools_in

SOURCE_ROW = "source_row"
_PREFIX = "source_"
_LONGEST_COLUMN, _LONGEST_IN_EVERY_SAMPLE = 2000, 20_000
# Only some samples have these, and a problem's column of that name would be taken for the sample's.
_RESERVED = (
    *(SOURCE_ROW, "measures", "reward", "finish_reason", "completion_ids"),
    *("played_in", "judge", "true_check", "logit_penalty", "verifier_options", "reward_scores"),
)
_OF_AN_EPISODE = ("opening", "history", "feedback")


def with_source_row(sample: Mapping[str, Any], problem: Problem) -> dict[str, Any]:
    taken = set(map(plain_name, (*sample, *_RESERVED, *(_OF_AN_EPISODE if "played_in" in sample else ()))))
    row, places, large = dict(sample), {}, []
    values: dict[str, Any] = {DATA_SOURCE: None} if problem.source else {}
    for name, value in problem.columns.items():
        values.pop(name, None)
        if isinstance(value, str | list) and value in (problem.prompt, problem.answer):
            places[name] = "prompt" if value == problem.prompt else "answer"
            continue
        length = len(json.dumps(value, default=str))
        if length <= _LONGEST_COLUMN and not (isinstance(value, str) and value == problem.demonstration):
            place = name
            while plain_name(place) in taken or place in row or (place != name and place in problem.columns):
                place = _PREFIX + place
            row[place], places[name] = value, place
            continue
        if length > _LONGEST_IN_EVERY_SAMPLE:  # A program's tests may be megabytes.
            large.append(name)
        if length <= _LONGEST_IN_EVERY_SAMPLE or sample["sample"] == 0:
            values[name] = value
    is_rewritten = problem.ground_truth is not None and digest(problem.ground_truth) != digest(problem.answer)
    details = {
        "values": values,
        "in_first_sample": large,
        "not_text": [
            name for name in dict.fromkeys(("answer", *places.values())) if not isinstance(row[name], str)
        ],
        "ground_truth": is_rewritten and {digest(problem.answer): problem.ground_truth},
        "was_text": problem.was_text and not isinstance(problem.prompt, str),
        "tools": "played_in" not in sample and _column_of_tools(problem),
    }
    record = {"columns": places} | {name: value for name, value in details.items() if value}
    return row | {SOURCE_ROW: json.dumps(record, default=str)}


def without_source_row(sample: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the sample's own columns, or None if it does not say which those are."""
    if (record := _record(sample, "A stored sample")) is None:
        return None
    carried = {SOURCE_ROW, *record["columns"].values()} - {"prompt", "answer"}
    return {name: value for name, value in sample.items() if name not in carried}


def demonstration_in(sample: Mapping[str, Any]) -> str | None:
    """Return the demonstration of a sample's problem. It is the only short text that `source_row` holds itself."""
    held: Mapping[str, Any] = {}
    with suppress(OffleashError):  # The sample is of use without it.
        held = (_record(sample, "") or {}).get("values", {})
    short = (each for each in held.values() if len(str(each)) <= _LONGEST_COLUMN // 2)
    named = (columns.get(name) for name in ("demonstration", "solution") for columns in (held, sample))
    return next((each for each in (*named, *short) if each and isinstance(each, str)), None)


class SourceRows:
    """Gives the problems of one file's samples their own columns back."""

    def __init__(self, rows: Callable[[], Iterable[Row]]) -> None:
        self._unread: Callable[[], Iterable[Row]] = rows
        self._large: dict[str, dict[str, Any]] = {}
        self.lacking: dict[str, list[str]] = {}
        """For each row whose problem has lost its first sample, the columns that only that one held."""

    def restored(self, read: Problem, with_gold: bool) -> Problem:
        """Restore a problem that was read from a sample's row. What a user edited or added there stands."""
        sample = dict(read.columns)
        if (record := _record(sample, read.origin)) is None:
            return replace(read, columns=sample | _unprefixed(sample))
        sample |= {name: _decoded(sample[name]) for name in record.get("not_text", ()) if name in sample}
        columns = {name: sample[place] for name, place in record["columns"].items() if place in sample}
        columns |= self._large_columns(sample, record, read.origin) | record.get("values", {})
        problem = replace(read, columns=sample | columns, was_text=read.was_text or "was_text" in record)
        if not with_gold:
            return problem
        gold = None if is_missing(sample.get("answer")) else sample["answer"]
        # The gold as it was first written is kept under the digest of `answer`, so an edit to that outdates it.
        return replace(
            problem, answer=gold, ground_truth=record.get("ground_truth", {}).get(digest(gold), gold)
        )

    def tools(self, row: Row) -> list[Schema]:
        """Return the tools that the sample's prompt showed, which are not in its messages."""
        if ', "tools": "' not in str(row.values.get(SOURCE_ROW)):  # Few samples have any, and this is quick.
            return []
        record = _record(row.values, row.origin) or {}
        problem = self.restored(Problem("", "", columns=row.values, origin=row.origin), with_gold=False)
        return tools_in(problem.columns.get(record.get("tools", ""))) or []

    def _large_columns(
        self, sample: Mapping[str, Any], record: Mapping[str, Any], origin: str
    ) -> dict[str, Any]:
        if not (names := record.get("in_first_sample")):
            return {}
        self._remember(sample, record)
        key = str(sample.get("id"))
        if key not in self._large:
            rows, self._unread = self._unread(), tuple
            for row in rows:
                self._remember(row.values, _record(row.values, row.origin) or {})
        if key not in self._large:
            self.lacking[origin] = names
        return self._large.get(key, {})

    def _remember(self, sample: Mapping[str, Any], record: Mapping[str, Any]) -> None:
        names = record.get("in_first_sample", ())
        if large := {name: value for name, value in record.get("values", {}).items() if name in names}:
            self._large[str(sample.get("id"))] = large


def _column_of_tools(problem: Problem) -> str | None:
    names = (name for name in problem.columns if problem.tools and plain_name(name) in TOOL_NAMES)
    return next((name for name in names if tools_in(problem.columns[name])), None)


def _record(sample: Mapping[str, Any], origin: str) -> dict[str, Any] | None:
    text = sample.get(SOURCE_ROW)
    if not (isinstance(text, str) and text.startswith('{"columns": {')):
        return None
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError):
        raise OffleashError(
            f"{origin}: `{SOURCE_ROW}` is damaged, as by a spreadsheet that shortens cells. "
            "Use the file that eval wrote, or empty that cell."
        ) from None


def _unprefixed(sample: Mapping[str, Any]) -> dict[str, Any]:
    """Return the renamed columns of a sample that has no `source_row`."""
    renamed = {name.removeprefix(_PREFIX): sample[name] for name in sample if name.startswith(_PREFIX)}
    return {
        name: value
        for name, value in renamed.items()
        if not is_missing(value) and plain_name(name) in map(plain_name, sample)
    }


def _decoded(value: Any) -> Any:
    """Undo a format that has saved a number, a flag, a list or an object as text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value or "null")
    except (ValueError, RecursionError):
        return structured(value)
