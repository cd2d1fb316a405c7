"""Measuring a code edit in lexical tokens, ignoring whitespace and docstrings."""

import re
from difflib import SequenceMatcher
from itertools import takewhile
from operator import eq

_DOCSTRING = re.compile(r"""(\A|:[ \t]*\r?\n)\s*[rR]?("{3}|'{3})(?:.*?\2|.*)""", re.DOTALL)
"""Matches only at the start of a file or a block, since any other string could hold a whole program."""
_TOKEN = re.compile(r"\w+|\S")
_MOST_PAIRS = 500_000
"""Aligning more pairs of tokens could take minutes, and so much change is a rewrite anyway."""

KINDS = {"equal": "keep", "replace": "change", "insert": "add", "delete": "drop"}


def edit_runs(before: str, after: str) -> list[tuple[str, int]]:
    """Return the diff as runs of tokens, each with its kind (keep, change, add or drop) and its length."""
    old, new = (_TOKEN.findall(_DOCSTRING.sub(r"\1", text)) for text in (before, after))
    head = _common_prefix_length(old, new)
    tail = _common_prefix_length(old[head:][::-1], new[head:][::-1])
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    middle = [("replace", max(len(old), len(new)))]
    if len(old) * len(new) <= _MOST_PAIRS:
        steps = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
        middle = [
            (kind, max(end - start, new_end - new_start)) for kind, start, end, new_start, new_end in steps
        ]
    return [(KINDS[kind], count) for kind, count in (("equal", head), *middle, ("equal", tail)) if count]


def _common_prefix_length(old: list[str], new: list[str]) -> int:
    return sum(takewhile(bool, map(eq, old, new)))


def edit_size(before: str, after: str) -> int:
    return sum(count for kind, count in edit_runs(before, after) if kind != "keep")


def edit_shape(before: str, after: str) -> str:
    """Return a summary such as "keep 12 change 1 keep 7", which reveals none of the code itself."""
    return " ".join(f"{kind} {count}" for kind, count in edit_runs(before, after))
