"""Checkpoints. A folder gets its name only once it is whole, and it says how long the logs were by then."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from offleash.engine.learner import Learner
from offleash.engine.weights import load_learner, save_learner
from offleash.errors import OffleashError
from offleash.records.files import sync
from offleash.records.run import RunFolder, by_step, step_name


@dataclass(frozen=True)
class Position:
    """With the weights and the optimiser, all the state that a run has: every seed derives from these."""

    step: int = 0
    cursor: int = 0
    tokens: int = 0
    metrics_bytes: int = 0
    rollouts_bytes: int = 0


def save_checkpoint(run: RunFolder, learner: Learner, position: Position, keep: int) -> None:
    sync(run.metrics_file)
    sync(run.rollouts_file)
    with replacing_folder(run.checkpoints_folder / step_name(position.step)) as folder:
        save_learner(learner, folder)
        (folder / "position.json").write_text(json.dumps(asdict(position)))
    for old in list(run.checkpoints().values())[:-keep]:
        _discard(old)


def restore(run: RunFolder, learner: Learner) -> Position:
    """Go back to the newest checkpoint, and take out of the folder what was written after it."""
    position = Position()
    if checkpoints := run.checkpoints():
        folder = checkpoints[max(checkpoints)]
        try:
            position = Position(**json.loads((folder / "position.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            raise OffleashError(
                f"The checkpoint {folder} is damaged. Delete it to resume from before it."
            ) from None
        load_learner(learner, folder)
    logs = {run.metrics_file: position.metrics_bytes, run.rollouts_file: position.rollouts_bytes}
    for log, size in logs.items():
        log.touch()
        if log.stat().st_size < size:
            raise OffleashError(
                f"{log} has lost rows since step {position.step}. Put it back, or give another --out."
            )
    for log, size in logs.items():
        os.truncate(log, size)
    for evaluations in run.evals_folder.glob("*/"):
        for suffix in (".jsonl", ".partial"):
            for step, file in by_step(evaluations, suffix).items():
                if step > position.step:
                    file.unlink()
    for leftover in run.checkpoints_folder.glob(".*/"):
        shutil.rmtree(leftover)
    return position


@contextmanager
def replacing_folder(target: Path) -> Iterator[Path]:
    draft = target.with_name(f".{target.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for written in (*draft.iterdir(), draft):
            sync(written)
        if target.exists():
            _discard(target)
        draft.rename(target)
        sync(target.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _discard(folder: Path) -> None:
    """Renamed first, so that a half-deleted folder never passes for a whole one."""
    doomed = folder.with_name(f".{folder.name}.old")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))
