"""LeetCode lets a solution use the common parts of the standard library without importing them."""

from __future__ import annotations

# If two modules export the same name, the later module wins.
STAR_IMPORTED = (
    "typing",
    "string",
    "re",
    "copy",
    "random",
    "operator",
    "math",
    "functools",
    "itertools",
    "heapq",
    "bisect",
    "collections",
)
_IMPORTED = (*STAR_IMPORTED, "sys", "json", "datetime")
RECURSION_LIMIT = 50_000


def usual_names() -> dict[str, object]:
    names: dict[str, object] = {}
    for module in STAR_IMPORTED:
        exec(f"from {module} import *", names)
    exec(f"import {', '.join(_IMPORTED)}", names)
    del names["__builtins__"]
    return names
