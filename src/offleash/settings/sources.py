"""`--data` may name several sources of problems, each with a weight and with settings of its own."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, model_validator

from offleash.settings.base import Several, with_underscores
from offleash.settings.problems import ProblemSettings

_LOOKED_AT = 20
_ONLY_IN_ROWS = {"prompt", "question", "problem", "messages", "query", "input", "answer"}


class ProblemSetSettings(ProblemSettings):
    """One of several sets of problems, in training or evaluation. What it leaves unset comes from the command."""

    name: str | None = None
    instruction: str | None = None
    raw_prompts: bool = False
    stop_token: Annotated[list[str], Several] = Field([])


class DataSource(ProblemSetSettings):
    weight: float | None = Field(None, gt=0)

    @model_validator(mode="after")
    def _has_problems(self) -> Self:
        if (self.task is None) == (self.data is None):
            raise ValueError("Give each source of --data either `task` or `data`.")
        return self


class Mixture(tuple[DataSource, ...]):
    """A value of `data` that holds sources, and not rows."""


def as_mixture(data: Any) -> Any:
    """Return `data` as a mixture if it lists sources or gives one a weight. Rows and a lone file stay as they are."""
    entries = [data] if isinstance(data, str) else data
    if isinstance(data, Mixture) or not isinstance(entries, list | tuple):
        return data
    if not any(map(_is_source, entries[:_LOOKED_AT])):
        return data
    tables = [_table(entry) for entry in entries]
    if len(tables) == 1 and tables[0].keys() == {"data"}:
        return tables[0]["data"]
    try:
        return Mixture(DataSource(**table) for table in tables)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = fault["msg"].removeprefix("Value error, ").rstrip(".")
        raise ValueError(f"In a source of --data: {': '.join([*map(str, fault['loc']), cause])}.") from None


def _is_source(entry: Any) -> bool:
    """Return whether an entry can only be a source. A row is a mapping too, and may have a `task` or `data` column."""
    if not isinstance(entry, Mapping):
        return True
    table = with_underscores({str(key): value for key, value in entry.items()})
    data, task = table.get("data"), table.get("task")
    if isinstance(data, str | os.PathLike) and os.path.exists(data):  # noqa: PTH110
        return not table.keys() & _ONLY_IN_ROWS  # A mistyped key is then reported as one.
    is_one_word = not any(isinstance(each, str) and len(each.split()) > 1 for each in (data, task))
    has_only_settings = table.keys() <= DataSource.model_fields.keys() - {"instruction"}
    return bool(table.keys() & {"data", "task"}) and has_only_settings and is_one_word


def _table(entry: Any) -> dict[str, Any]:
    if isinstance(entry, Mapping):
        return with_underscores(entry)
    if isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], int | float):
        return {"data": entry[0], "weight": entry[1]}
    if isinstance(entry, str) and "=" in entry and not os.path.exists(os.path.expanduser(entry)):  # noqa: PTH110, PTH111
        data, _, weight = entry.rpartition("=")
        with suppress(ValueError):
            return {"data": data, "weight": float(weight)}
    return {"data": entry}
