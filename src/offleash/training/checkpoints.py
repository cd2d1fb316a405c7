"""Saving and restoring checkpoints.

A checkpoint's folder gets its name only once it is complete. It records the logs' sizes at that step, so that
resuming can truncate them.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path

from offleash.engine.learner import Learner
from offleash.engine.weights import (
    is_readable,
    load_learner,
    load_model_weights,
    load_weights,
    read_tensors,
    save_learner,
    save_weights,
    write_tensors,
)
from offleash.errors import OffleashError
from offleash.records.files import discard_folder, replacing_folder, sync
from offleash.records.run import RunFolder, by_step, step_name
from offleash.training.auto_lr import Steering
from offleash.training.rewards.base import LearningReward
from offleash.training.timeline import Timeline

SECONDS_BETWEEN_CHECKPOINTS = 300
AVERAGE = "average.safetensors"
_CHECKSUMS = "checksums.json"


@dataclass(frozen=True)
class TrainState:
    """With the tensors saved beside it, a run's whole state, since every seed derives from them."""

    step: int = 0
    cursor: int = 0
    """How many problems the run has drawn."""
    tokens: int = 0
    generated_tokens: int = 0
    metrics_bytes: int = 0
    rollouts_bytes: int = 0
    sketches_bytes: int = 0
    stage_offsets: dict[str, int] = field(default_factory=dict)
    """Where in the log each stage's rollouts begin."""
    carried: dict[str, float] = field(default_factory=dict)
    """The numbers that the present stage keeps from step to step."""
    steering: Steering | None = None
    """None until the present stage has changed the weights."""


class Checkpoints:
    def __init__(self, run: RunFolder, learner: Learner, timeline: Timeline, keep: int) -> None:
        self._run, self._learner, self._timeline, self._keep = run, learner, timeline, keep

    def save(
        self,
        state: TrainState,
        rewards: Sequence[LearningReward],
        kept: Sequence[int] = (),
        average: Learner | None = None,
    ) -> None:
        """Write a checkpoint, and delete old ones.

        The newest few stay, as do the steps in `kept` and any that a later stage starts from.
        """
        for log in _log_sizes(self._run, state):
            sync(log)
        self._write(state, rewards, average)
        saved = self._run.checkpoints()
        newest = list(saved)[-self._keep :]
        for step in saved.keys() - {*newest, *kept, *self._timeline.origins_after(newest[0])}:
            discard_folder(saved[step])

    def save_start(self) -> None:
        """Write step 0 afresh. The learner must still have the starting weights."""
        self._write(TrainState(), ())

    def restore(self) -> TrainState:
        """Load the newest checkpoint, and remove from the run's folder what was written after it."""
        state = TrainState()
        if step := max(self._run.checkpoints(), default=0):
            state = _read_state(self._folder(step))
            load_learner(self._learner, self._folder(step))
        _roll_back(self._run, state)
        return state

    def restore_rewards(self, step: int, rewards: Sequence[LearningReward]) -> None:
        if not step:
            return
        for reward in rewards:
            reward.load(dict(read_tensors(_file_of(reward, self._folder(step)))))

    def restore_average(self, step: int, average: Learner | None) -> None:
        if step and average:
            load_weights(average, self._folder(step), AVERAGE)

    def start_from(self, step: int) -> None:
        """Load the weights of that step, and reset the optimiser."""
        load_weights(self._learner, self._undamaged(step))

    def load_model(self, step: int) -> None:
        """As `start_from`, but with the weights' average if the run keeps one."""
        load_model_weights(self._learner, self._undamaged(step))

    def discard_if_damaged(self, step: int) -> bool:
        folder = self._folder(step)
        if is_damaged := folder.is_dir() and find_damage(folder) is not None:
            discard_folder(folder)
        return is_damaged

    def _write(
        self, state: TrainState, rewards: Sequence[LearningReward], average: Learner | None = None
    ) -> None:
        with replacing_folder(self._folder(state.step)) as folder:
            save_learner(self._learner, folder)
            if average:
                save_weights(average, folder, AVERAGE)
            for reward in rewards:
                write_tensors(_file_of(reward, folder), reward.state())
            (folder / "position.json").write_text(json.dumps(asdict(state)))
            write_checksums(folder)

    def _undamaged(self, step: int) -> Path:
        if damage := find_damage(self._folder(step)):
            raise OffleashError(
                f"The run needs the weights of step {step}, but {damage}. Put it back from a copy."
            )
        return self._folder(step)

    def _folder(self, step: int) -> Path:
        return self._run.checkpoints_folder / step_name(step)


def find_damage(folder: Path) -> str | None:
    """Say what is wrong with a checkpoint, or return None if it is whole."""
    if not folder.is_dir():
        return f"the checkpoint {folder} is gone"
    if name := damaged_file(folder):
        return f"the checkpoint {folder} is damaged, in {name}"
    try:
        _read_state(folder)
    except (OSError, ValueError, TypeError):
        return f"the checkpoint {folder} is damaged, in position.json"
    return None if is_readable(folder) else f"the checkpoint {folder} is damaged"


def _read_state(folder: Path) -> TrainState:
    stored = dict(json.loads((folder / "position.json").read_bytes()))
    steering = stored.pop("steering", None)
    return TrainState(**stored, steering=steering and Steering(**steering))


def _file_of(reward: LearningReward, folder: Path) -> Path:
    return folder / f"reward-{reward.name}.safetensors"


def _log_sizes(run: RunFolder, state: TrainState) -> dict[Path, int]:
    logs = {run.metrics_file: state.metrics_bytes, run.rollouts_file: state.rollouts_bytes}
    if state.sketches_bytes or run.sketches_file.exists():
        logs[run.sketches_file] = state.sketches_bytes
    return logs


def _roll_back(run: RunFolder, state: TrainState) -> None:
    """Truncate the logs to the checkpoint's sizes, and delete later evaluations and unfinished checkpoints."""
    logs = _log_sizes(run, state)
    for log, size in logs.items():
        log.touch()
        if log.stat().st_size < size:
            raise OffleashError(
                f"{log} has lost rows since step {state.step}. Put it back, or give another --out."
            )
    for log, size in logs.items():
        os.truncate(log, size)
    for evaluations in (*run.evals_folder.glob("*/"), *run.selection_folder.glob("*/")):
        for suffix in (".jsonl", ".partial"):
            for step, file in by_step(evaluations, suffix).items():
                if step > state.step:
                    file.unlink()
    for leftover in run.checkpoints_folder.glob(".*/"):
        shutil.rmtree(leftover)


def write_checksums(folder: Path) -> None:
    """Record the checksums of the folder's files, and flush the files to disk meanwhile.

    Hashing waits for the processor and flushing for the disk, so together they take only as long as the slower.
    """
    files = sorted(folder.iterdir())
    with ThreadPoolExecutor() as pool:
        hashed, flushed = pool.map(_checksum, files), pool.map(sync, files)
        checksums = {file.name: checksum for file, checksum in zip(files, hashed, strict=True)}
        list(flushed)  # Linux reports a failed flush only once, so a later one would not raise it.
    (folder / _CHECKSUMS).write_text(json.dumps(checksums))


def damaged_file(folder: Path) -> str | None:
    """Return the name of a file that is not as it was written. A folder without checksums passes."""
    if not (folder / _CHECKSUMS).exists():
        return None
    try:
        checksums: dict[str, str] = dict(json.loads((folder / _CHECKSUMS).read_bytes()))
    except (ValueError, TypeError):
        return _CHECKSUMS
    for name, checksum in checksums.items():
        if not (folder / name).is_file() or _checksum(folder / name) != checksum:
            return name
    return None


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
