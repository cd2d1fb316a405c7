"""Printing to the terminal, without ever letting a user's or a model's text act as markup or control."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

# Control characters can send commands to a terminal, and direction marks reorder what it shows.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def console(stderr: bool = False, quiet: bool = False) -> Console:
    return Console(stderr=stderr, quiet=quiet, markup=False, highlight=False, emoji=False)


def text(value: object, style: str = "") -> Text:
    """Return the value as plain text, with its unsafe characters escaped."""
    return Text(_UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(value)), style=style)


def percent(share: float | None) -> str:
    return "–" if share is None else f"{share:.1%}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    return f"{seconds:,.2f} s" if seconds >= 0.1 else f"{1000 * seconds:.3g} ms"


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for position, heading in enumerate(header):
        result.add_column(text(heading), justify="right" if position else "left", overflow="fold")
    for row in rows:
        result.add_row(*map(text, row))
    return result


@dataclass(frozen=True)
class TextTable:
    header: list[str]
    rows: list[list[str]]


def figure(value: float | None, form: str = ".3f") -> str:
    return "–" if value is None else format(value, form)


class ProgressColumn(NamedTuple):
    """A metric's label and format in the line for each step."""

    label: str
    metric: str
    format: str
