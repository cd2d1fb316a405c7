"""Countdown: reach a target with + − × ÷, using each of the given numbers exactly once."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Puzzle:
    numbers: tuple[int, ...]
    target: int


def read_puzzle(gold: Any) -> Puzzle | None:
    """The puzzle in a mapping with `numbers` (or `nums`) and `target`, or in the same as JSON text."""
    try:
        fields = json.loads(gold) if isinstance(gold, str) else gold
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
    """Data files hold whole numbers as 7, 7.0 or "7". Anything else raises ValueError."""
    return int(re.sub(r"\.0$", "", str(value)))
