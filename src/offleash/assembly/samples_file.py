"""A samples file is only ever extended with more of the same, and this module checks that."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offleash.errors import OffleashError
from offleash.records.files import whole_rows
from offleash.records.rollout import DATA_SOURCE
from offleash.records.seeds import digest
from offleash.settings import as_json, flag
from offleash.settings.resolving import comparable
from offleash.training.task import Task

_OF_A_SOURCE = ("verifier", "played_in", "judge", "judge_model", "true_check")


def first_row(out: Path) -> dict[str, Any] | None:
    try:
        with out.open("rb") as file:
            row = json.loads(file.readline())
    except (OSError, ValueError):
        return None
    return row if isinstance(row, dict) else None


def style_of(row: Mapping[str, Any]) -> Mapping[str, Any]:
    style = row.get("prompt_style")
    return style if isinstance(style, Mapping) else {}


def check_continues(out: Path, stamp: Mapping[str, Any], task: Task, ids: set[str] | None) -> None:
    """Refuse a file whose samples were made otherwise, or that has other problems than those `ids`."""
    if not out.exists() or not out.stat().st_size:
        return
    row = first_row(out)
    if row is None:
        with out.open("rb") as file:
            line = file.readline()
        if line.startswith(b'{"id": "') and not line.endswith(b"\n"):
            return  # Our first row, cut short.
    if row is None or "weights" not in row:
        raise OffleashError(f"{out} exists, and eval did not write it. Give another --out.")
    if source := task.problems[0].source:
        row, stamp = _of_source(out, row, stamp, source, task)
    row.setdefault("precision", "float32")
    row |= as_json({"judge": row.get("judge")})  # An older file may hold a key.
    if pinned := style_of(stamp).get("template_date"):  # A file that has no date takes this one.
        row["prompt_style"] = {"template_date": pinned, **style_of(row)}
    unnamed = {
        "weights": "another --model or sampler",
        "prompt_style": "other prompt settings",
        "played_in": "another environment",
        "served_file": "another file on the server",
        "include_trained": "--include-trained" if row.get("include_trained") else "no --include-trained",
        "penalised": "other markers",
        DATA_SOURCE: "other sources of --data",
    }
    stamp = {"played_in": None, "logit_penalty": None, "true_check": None, "judge": None, **stamp}
    faults = [
        unnamed.get(name) or f"{flag(name)} {row.get(name)}"
        for name in stamp
        if comparable(row.get(name)) != comparable(stamp[name])
    ]
    if ids is not None and not faults:
        golds = {problem.id: digest(problem.answer) for problem in task.problems}
        rows = whole_rows(out)
        if any(
            row.get("id") not in ids or golds.get(row["id"]) not in (None, digest(row["answer"]))
            for row in rows
        ):
            faults = ["other problems or golds"]
    if faults:
        raise OffleashError(
            f"{out} was sampled with {', '.join(faults)}. Go back to that, or give another --out."
        )


def _of_source(
    out: Path, first: dict[str, Any], stamp: Mapping[str, Any], source: str, task: Task
) -> tuple[dict[str, Any], Mapping[str, Any]]:
    """Return a row of the file and the stamp that it must have, for one source of a mixture."""
    ids = {problem.id for problem in task.problems}
    own = next(
        (row for row in whole_rows(out) if row.get(DATA_SOURCE) == source or row.get("id") in ids), None
    )
    if own is not None:
        return own, {**stamp, DATA_SOURCE: source}
    # The source has no samples yet, so only what all sources share is compared.
    style = {name: value for name, value in style_of(stamp).items() if name != "instruction"}
    style |= {name: value for name, value in style_of(first).items() if name == "instruction"}
    return first, {**stamp, **{name: first.get(name) for name in _OF_A_SOURCE}, "prompt_style": style}
