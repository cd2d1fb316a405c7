"""The gold of a Countdown problem: numbers to combine, and a target."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from offleash.records.columns import structured


@dataclass(frozen=True)
class Puzzle:
    numbers: tuple[int, ...]
    target: int


def read_puzzle(gold: Any) -> Puzzle | None:
    """From a mapping with `numbers` (or `nums`) and `target`, or from its text. None for any other gold."""
    try:
        fields = structured(gold)
        if not isinstance(fields, Mapping):
            return None
        numbers = fields["nums"] if fields.get("numbers") is None else fields["numbers"]
        if isinstance(numbers, str | bytes | Mapping) or not isinstance(numbers, Iterable):
            return None
        puzzle = Puzzle(tuple(map(_whole_number, numbers)), _whole_number(fields["target"]))
    except (KeyError, ValueError, RecursionError):
        return None
    return puzzle if puzzle.numbers else None


def _whole_number(value: Any) -> int:
    """Read a whole number that a data file holds as 7, 7.0 or "7". Anything else raises ValueError."""
    return int(re.sub(r"\.0$", "", str(value)))
