"""Checking that a samples file is only ever extended with more of the same."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from offleash.errors import OffleashError
from offleash.plan.eval_defaults import style_of
from offleash.plan.sources import PROMPTS
from offleash.records import migrations
from offleash.records.files import whole_rows
from offleash.records.graded_by import VERIFIER_OPTIONS
from offleash.records.rollout import DATA_SOURCE
from offleash.records.seeds import digest
from offleash.settings import flag
from offleash.settings.comparing import Mismatch, comparable, compare, refuse_mismatches
from offleash.training.task import Task

_OF_A_SOURCE = ("verifier", "played_in", "judge", "judge_model", "true_check")
_HASHES = {
    "weights": "it was sampled with another --model or sampler",
    "played_in": "it was sampled in another environment",
    "served_file": "it was sampled with another file on the server",
    "penalised": "it was sampled with other markers",
    DATA_SOURCE: "it has other sources of --data",
}


def first_row(out: Path) -> dict[str, Any] | None:
    try:
        with out.open("rb") as file:
            row = json.loads(file.readline())
    except (OSError, ValueError):
        return None
    return row if isinstance(row, dict) else None


def first_rows(out: Path, on_a_cpu: bool) -> dict[str | None, dict[str, Any]]:
    """Return the first sample of each source in a file that `eval` began. A lone source's is under None."""
    first = first_row(out)
    if first is None or "weights" not in first:
        return {}
    rows: dict[str | None, dict[str, Any]] = {None: migrations.sample(first, on_a_cpu)}
    for row in whole_rows(out) if DATA_SOURCE in first else ():
        rows.setdefault(str(row.get(DATA_SOURCE)), row)
    return rows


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
    # What the file lacks is compared as off, but a file without a date takes today's.
    now = {"played_in": None, "logit_penalty": None, "true_check": None, "judge": None, **stamp}
    now.pop(VERIFIER_OPTIONS, None)  # Samples are graded again under other labels or another schema.
    before = {name: value for name, value in migrations.sample(row, on_a_cpu=True).items() if name in now}
    if pinned := style_of(stamp).get("template_date"):
        before["prompt_style"] = {"template_date": pinned, **style_of(row)}
    refuse_mismatches(out, compare(_by_flag(before), _by_flag(now), hashes=_HASHES))
    if ids is not None:
        refuse_mismatches(out, _in_problems(out, task, ids))


def _by_flag(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Name each column, and each part of the prompt style, by the flag that sets it."""
    named = {name: comparable(value) for name, value in columns.items() if name != "prompt_style"}
    return {
        name if name in _HASHES else flag(name): value
        for name, value in {**style_of(columns), **named}.items()
    }


def _in_problems(out: Path, task: Task, ids: set[str]) -> Iterator[Mismatch]:
    golds = {problem.id: digest(problem.answer) for problem in task.problems}
    for row in whole_rows(out):
        if row.get("id") not in ids or golds.get(row["id"]) not in (None, digest(row["answer"])):
            yield Mismatch("problems", "it has other problems or golds")
            return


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
    is_raw = any("raw_prompts" in style_of(each) for each in (first, stamp))
    per_source = (*PROMPTS, *("template_option", "template_date") * is_raw)
    style = {name: value for name, value in style_of(stamp).items() if name not in per_source}
    style |= {name: value for name, value in style_of(first).items() if name in per_source}
    return first, {**stamp, **{name: first.get(name) for name in _OF_A_SOURCE}, "prompt_style": style}
