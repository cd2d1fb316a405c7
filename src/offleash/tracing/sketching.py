"""Sketching each trained rollout's gradient, at the checkpoint that stands in for its step.

The sketches are cached on disk, so a trace can resume and later traces can reuse them.
"""

import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from offleash.engine.averaging import with_top_tokens
from offleash.engine.packing import Continuation
from offleash.engine.terms import LogLikelihood, ReferenceKL, Term
from offleash.errors import OffleashError
from offleash.records.files import append_rows, json_line, sync, whole_rows
from offleash.records.lineage import Row, logged_steps
from offleash.records.seeds import digest
from offleash.records.sketches import Sketches, SketchFile, folded
from offleash.tracing.history import History, logged_terms
from offleash.tracing.leaving_out import rollout_of
from offleash.tracing.rollout_table import Values, token_weights, total_weight, trained


def rollout_sketches(history: History, folder: Path, buckets: int, total: int) -> tuple[SketchFile, Values]:
    """Return the file of the rollouts' sketches, and each rollout's fluency.

    Fluency is the mean log-probability of a rollout's tokens, and a sketch is of the gradient of its
    negative. Where each token has a weight of its own, the sketch is of the gradient that trained, over the
    rollout's total weight.
    """
    file = SketchFile(folder / f"rollouts-{buckets}.f32", buckets)
    index = file.path.with_suffix(".jsonl")
    fluency = _still_valid(history, file, index)
    if (need := 4 * buckets * (total - len(fluency))) > shutil.disk_usage(folder).free:
        raise OffleashError(
            f"The sketches of {total:,} rollouts need {need / 1e9:,.1f} GB more in {folder}. Make room, or give fewer "
            "--buckets."
        )
    if fluency:
        history.progress.note(f"Reusing the sketches of {len(fluency):,} of {total:,} rollouts.")
    done = 0
    for rows in _by_step(history):
        entries, known = [], dict[str, tuple[Sketches, float]]()
        for row, made_from in rows[max(0, len(fluency) - done) :]:
            history.progress.working("sketching", len(fluency), total)
            if made_from not in known:
                known[made_from] = _sketch(history, row, buckets)
            file.append(known[made_from][0])
            fluency.append(known[made_from][1])
            checkpoint = history.stand_ins[row["step"]]
            entries.append(
                {"key": row["key"], "checkpoint": checkpoint, "of": made_from, "fluency": fluency[-1]}
            )
        if entries:
            sync(file.path)
            append_rows(index, entries)
        done += len(rows)
    return file, np.array(fluency)


def _sketch(history: History, row: Row, buckets: int) -> tuple[Sketches, float]:
    history.go_to(history.stand_ins[row["step"]])
    rollout = rollout_of(row)
    # Giving the term an explicit context turns off the importance correction for the sampler.
    if token_weights(row) and (total := total_weight(row)):
        terms = [term for _, term in logged_terms(row) if not isinstance(term.loss, ReferenceKL)]
        terms = [replace(term, context=term.context or rollout.prompt_ids) for term in terms]
        found = history.learner.sketch(with_top_tokens(terms, history.average))
        [logprobs] = history.learner.score([Continuation.of(rollout)]).values()
        return folded(found.sketch, buckets) / np.float32(total), logprobs.mean().item()
    found = history.learner.sketch(
        [Term(rollout, LogLikelihood(), 1 / rollout.length, 1, rollout.prompt_ids)]
    )
    return folded(found.sketch, buckets), -found.loss


def _by_step(history: History) -> Iterator[list[tuple[Row, str]]]:
    """Yield each step's trained rollouts, each with a digest of everything that its sketch depends on."""
    for step, rows in logged_steps(history.run, history.last):
        weights = history.identity(history.stand_ins[step])
        yield [
            (
                row,
                digest(
                    weights,
                    row["prompt_ids"],
                    [(turn["ids"], turn["by_policy"]) for turn in row["turns"]],
                    *token_weights(row),
                ),
            )
            for row in trained(rows)
        ]


def _still_valid(history: History, file: SketchFile, index: Path) -> list[float]:
    """Truncate the cache at its first stale entry, and return the fluencies of the entries that remain.

    An entry goes stale if the run has since been resumed, or has lost a checkpoint.
    """
    wanted = (made_from for rows in _by_step(history) for _, made_from in rows)
    fluency: list[Any] = []
    size = 0
    for entry, made_from, _ in zip(whole_rows(index), wanted, range(file.rows), strict=False):
        if entry["of"] != made_from:
            break
        fluency.append(entry["fluency"])
        size += len(json_line(entry))
    index.touch()
    os.truncate(index, size)
    file.cut(len(fluency))
    return fluency
