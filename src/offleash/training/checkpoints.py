"""Checkpoints. A folder gets its name only once it is whole, and it says how long the logs were by then."""

import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from offleash.engine.learner import Learner
from offleash.engine.weights import load_learner, load_weights, read_tensors, save_learner, write_tensors
from offleash.errors import OffleashError
from offleash.records.files import discard_folder, replacing_folder, sync
from offleash.records.run import RunFolder, by_step, step_name
from offleash.rewards.base import LearningReward
from offleash.training.timeline import Timeline


@dataclass(frozen=True)
class Position:
    """With the tensors beside it, all the state that a run has: every seed derives from these."""

    step: int = 0
    cursor: int = 0
    """How many problems the run has drawn."""
    tokens: int = 0
    generated_tokens: int = 0
    metrics_bytes: int = 0
    rollouts_bytes: int = 0
    sketches_bytes: int = 0
    stage_offsets: dict[str, int] = field(default_factory=dict)
    """Where each stage's rollouts begin in the log."""


class Checkpoints:
    def __init__(self, run: RunFolder, learner: Learner, timeline: Timeline, keep: int) -> None:
        self._run, self._learner, self._timeline, self._keep = run, learner, timeline, keep

    def save(self, position: Position, rewards: Sequence[LearningReward], chosen: int | None = None) -> None:
        """Then only the newest stay, those that a stage after them starts from, and the chosen one."""
        for log in _logs(self._run, position):
            sync(log)
        with replacing_folder(self._folder(position.step)) as folder:
            save_learner(self._learner, folder)
            for reward in rewards:
                write_tensors(_file_of(reward, folder), reward.state())
            (folder / "position.json").write_text(json.dumps(asdict(position)))
        saved = self._run.checkpoints()
        newest = list(saved)[-self._keep :]
        for step in saved.keys() - {*newest, chosen, *self._timeline.origins_after(newest[0])}:
            discard_folder(saved[step])

    def restore(self, keep_start: bool) -> Position:
        """Go back to the newest checkpoint, and take out of the folder what was written after it."""
        run, position = self._run, Position()
        if step := max(run.checkpoints(), default=0):
            folder = self._folder(step)
            try:
                position = Position(**json.loads((folder / "position.json").read_bytes()))
            except (OSError, ValueError, TypeError):
                raise OffleashError(
                    f"The checkpoint {folder} is damaged. Delete it to resume from before it."
                ) from None
            load_learner(self._learner, folder)
        for origin in self._timeline.origins_after(step) - run.checkpoints().keys():
            if origin < step:
                raise OffleashError(
                    f"A later stage starts from {self._folder(origin)}, which is gone. "
                    "Put it back, or delete the checkpoints after it to resume from before it."
                )
        _cut_back(run, position)
        if not step:
            shutil.rmtree(run.checkpoints_folder, ignore_errors=True)
            if keep_start or 0 in self._timeline.origins_after(0):
                self.save(position, ())
        return position

    def restore_rewards(self, step: int, rewards: Sequence[LearningReward]) -> None:
        for reward in rewards if step else ():
            reward.load(dict(read_tensors(_file_of(reward, self._folder(step)))))

    def start_from(self, step: int) -> None:
        """That step's weights take the place of the present ones, and the optimiser starts afresh."""
        load_weights(self._learner, self._folder(step))

    def _folder(self, step: int) -> Path:
        return self._run.checkpoints_folder / step_name(step)


def _file_of(reward: LearningReward, folder: Path) -> Path:
    return folder / f"reward-{reward.name}.safetensors"


def _logs(run: RunFolder, position: Position) -> dict[Path, int]:
    logs = {run.metrics_file: position.metrics_bytes, run.rollouts_file: position.rollouts_bytes}
    sketched = position.sketches_bytes or run.sketches_file.exists()
    return logs | ({run.sketches_file: position.sketches_bytes} if sketched else {})


def _cut_back(run: RunFolder, position: Position) -> None:
    logs = _logs(run, position)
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
