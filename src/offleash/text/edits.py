"""An edit to code, in tokens: its size and its shape. Layout and docstrings do not count."""

import re
from difflib import SequenceMatcher

_DOCSTRING = re.compile(r"""(\A|:[ \t]*\r?\n)\s*[rR]?("{3}|'{3})(?:.*?\2|.*)""", re.DOTALL)
"""Only at the start of a file or a block. Any other string could hold a whole program."""
_TOKEN = re.compile(r"\w+|\S")
_MOST_PAIRS = 500_000
"""Aligning more pairs of tokens could take minutes, and so much change is a rewrite anyway."""

KINDS = {"equal": "keep", "replace": "change", "insert": "add", "delete": "drop"}


def edit_runs(before: str, after: str) -> list[tuple[str, int]]:
    """What happens to each run of tokens, and to how many."""
    old, new = (_TOKEN.findall(_DOCSTRING.sub(r"\1", text)) for text in (before, after))
    head = _alike(old, new)
    tail = _alike(old[head:][::-1], new[head:][::-1])
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    middle = [("replace", max(len(old), len(new)))]
    if len(old) * len(new) <= _MOST_PAIRS:
        steps = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
        middle = [
            (kind, max(end - start, new_end - new_start)) for kind, start, end, new_start, new_end in steps
        ]
    return [(KINDS[kind], count) for kind, count in (("equal", head), *middle, ("equal", tail)) if count]


def _alike(old: list[str], new: list[str]) -> int:
    """How many tokens the two start with."""
    return next(
        (at for at, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]),
        min(len(old), len(new)),
    )


def edit_size(before: str, after: str) -> int:
    return sum(count for kind, count in edit_runs(before, after) if kind != "keep")


def edit_shape(before: str, after: str) -> str:
    """Such as "keep 12 change 1 keep 7". It holds nothing of the code itself."""
    return " ".join(f"{kind} {count}" for kind, count in edit_runs(before, after))
