"""A sample's `graded_by` column holds a fingerprint of everything that decided its grade."""

import json
from collections.abc import Mapping
from typing import Any

from offleash.records.columns import structured

GRADED_BY, VERIFIER_OPTIONS = "graded_by", "verifier_options"

_MEANINGS = {
    "verifier": "the verifier",
    "problem": "a problem's gold or columns",
    "true_check": "the true check",
    "rewards": "a reward",
}


def rules_fingerprint(name: str, rules_version: int) -> str:
    return f"{name}, rules {rules_version}"


def graded_by_of(row: Mapping[str, Any]) -> dict[str, str]:
    """Return a sample's fingerprints.

    One that names only its verifier was graded by version 1 of its rules.
    """
    recorded = structured(row.get(GRADED_BY))
    if isinstance(recorded, Mapping):
        return {name: value for name, value in recorded.items() if value is not None}
    name = row.get("verifier")
    return {"verifier": rules_fingerprint(name, 1)} if name and isinstance(name, str) else {}


def options_column(options: Mapping[str, Any]) -> dict[str, str]:
    """Return the column that carries a verifier's labels or schema. It is JSON text, which no file format alters."""
    return {VERIFIER_OPTIONS: json.dumps(options, ensure_ascii=False)} if options else {}


def options_in(cell: Any) -> dict[str, Any]:
    """Read that column. A schema is taken only as an object, so that a row cannot name a file to open."""
    held = structured(cell)
    kinds = {"labels": list, "json_schema": dict}
    return {
        name: held[name]
        for name, kind in kinds.items()
        if isinstance(held, dict) and isinstance(held.get(name), kind)
    }


def differences(first: Mapping[str, str], second: Mapping[str, str], strict: bool = False) -> list[str]:
    """Name the parts in which two fingerprints differ.

    Unless `strict`, a part counts only if both record it and it decides correctness.
    """
    if strict:
        names = [name for name in _MEANINGS if name != "problem" or name in first]
    else:
        names = [name for name in ("verifier", "problem") if name in first and name in second]
    return [_MEANINGS[name] for name in names if first.get(name) != second.get(name)]
