"""Finding a column by its usual names, and interpreting the values in cells."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from offleash.errors import OffleashError

_SPREADSHEET_ERROR = re.compile(r"#(?:N/[AD]|NV|[¡¿]?[A-ZÀ-ÞА-Я]+(?:/0)?[!?])|Err:\d{3}")
# This matches an item's end and any gap after it. NumPy prints no commas, so Python would join its strings.
_ITEM = re.compile(r"""('(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?|[\w.}\]])(\s++(?![,:\]}]))?""")


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """Normalise a column name, so that `Final Answer`, `final-answer` and `final_answer` are equal."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def is_missing(value: Any) -> bool:
    """Return whether a cell is blank, is pandas' NaN, or holds a failed formula such as `#DIV/0!`."""
    if isinstance(value, str):
        return is_blank(value) or bool(_SPREADSHEET_ERROR.fullmatch(value.strip()))
    return value is None or (isinstance(value, float) and value != value)


def is_empty(value: Any) -> bool:
    """Return whether a cell is missing, or is a list or object with nothing in it."""
    if isinstance(value, str):
        return value.strip() in ("[]", "{}") or is_missing(value)
    if isinstance(value, list | dict):
        return all(map(is_missing, value.values() if isinstance(value, dict) else value))
    return is_missing(value)


def is_true(value: Any) -> bool:
    """Return whether a cell holds a true flag, as JSON or a spreadsheet writes one."""
    return value is True or (
        isinstance(value, str | int) and str(value).strip().lower() in ("true", "1", "yes")
    )


def structured(value: Any) -> Any:
    """Parse a list or object that a cell holds as JSON or as pandas prints it.

    Return other values unchanged.
    """
    if (
        isinstance(value, str)
        and (text := value.strip()).endswith(("]", "}"))
        and text[0] + text[-1] in ("[]", "{}")
    ):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        with (
            suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            held = ast.literal_eval(_ITEM.sub(lambda item: item[1] + "," * bool(item[2]), text))
            return held if isinstance(held, list | dict) else value
    return value


def cell(row: Mapping[str, Any], column: str | None) -> Any:
    """Return the value in a column, or in a field of one, such as `reward_model.ground_truth`."""
    if column is None:
        return None
    if column in row:
        return row[column]
    outer, _, inner = column.partition(".")
    fields = structured(row.get(outer)) if inner else None
    return fields.get(inner) if isinstance(fields, Mapping) else None


class Columns:
    """The column names of some rows, for finding a column or a nested field by name."""

    def __init__(self, source: str, rows: Iterable[Mapping[str, Any]]) -> None:
        self.source, self._rows = source, list(rows)
        names: dict[str, None] = {}
        fields: dict[str, None] = {}
        for row in self._rows:
            for name, value in row.items():
                names[name] = None
                if name == "reward_model":  # In a CSV file, verl's object with the gold is text.
                    value = structured(value)
                if isinstance(value, dict):
                    fields.update(dict.fromkeys(f"{name}.{field}" for field in value))
        self.names = list(names)
        self._findable = [*names, *fields]

    def __str__(self) -> str:
        return ", ".join(self.names[:30])

    def named(self, names: Iterable[str]) -> list[str]:
        """Return the columns that have these names, in the order of the names."""
        return [found for name in names if (found := self.find([[name]]))]

    def find(
        self, tiers: Sequence[Sequence[str]], chosen: str | None = None, flag: str | None = None
    ) -> str | None:
        """Return the `chosen` column, or else a column from the earliest tier of names that has one.

        If `flag` is given, two columns in that tier with different values raise an error that names the flag.
        """
        if chosen in self._findable:
            return chosen
        for tier in tiers if chosen is None else [[chosen]]:
            wanted = set(map(plain_name, tier))
            found = [name for name in self._findable if plain_name(name) in wanted]
            if len(found) > 1:
                found = [name for name in found if self._has_values(name)] or found
            if len(found) > 1 and flag and not self._are_equal(found):
                raise OffleashError(f"{self.source} has both {' and '.join(found)}. Choose one with {flag}.")
            if found:
                return found[0]
        if chosen is not None:
            raise OffleashError(
                f"{self.source} has no column {chosen!r}. Give {flag or 'it'} one of: {self}."
            )
        return None

    def missing(self, what: str, flag: str) -> OffleashError:
        return OffleashError(f"{self.source} has no {what} column. Name one of these with {flag}: {self}.")

    def _has_values(self, name: str) -> bool:
        return any(not is_missing(cell(row, name)) for row in self._rows)

    def _are_equal(self, names: Sequence[str]) -> bool:
        for row in self._rows:
            values = (cell(row, name) for name in names)
            if len({"" if is_missing(value) else " ".join(str(value).split()) for value in values}) > 1:
                return False
        return True
