"""The layout of a run folder, which may be read while a run is writing it."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offleash.errors import OffleashError
from offleash.records import migrations
from offleash.records.config import FORMAT_VERSION, Beginning, RunConfig
from offleash.records.files import append_rows, drop_torn_line, whole_rows, write_json


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def by_step(folder: Path, suffix: str = "") -> dict[int, Path]:
    """Return the folder's entries that `step_name` named, by step and earliest first."""
    numbers = (
        (path.name.removeprefix("step-").removesuffix(suffix), path)
        for path in folder.glob(f"step-*{suffix}")
    )
    return dict(sorted((int(number), path) for number, path in numbers if number.isdecimal()))


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config_file(self) -> Path:
        return self.path / "config.json"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def rollouts_file(self) -> Path:
        return self.path / "rollouts.jsonl"

    @property
    def timings_file(self) -> Path:
        return self.path / "timings.jsonl"

    @property
    def sketches_file(self) -> Path:
        return self.path / "sketches.f32"

    @property
    def trace_folder(self) -> Path:
        return self.path / "trace"

    @property
    def trace_file(self) -> Path:
        return self.trace_folder / "latest.json"

    @property
    def checkpoints_folder(self) -> Path:
        return self.path / "checkpoints"

    @property
    def evals_folder(self) -> Path:
        return self.path / "evals"

    @property
    def model_folder(self) -> Path:
        return self.path / "model"

    @property
    def models_folder(self) -> Path:
        return self.path / "models"

    @property
    def base_folder(self) -> Path:
        return self.path / "base"

    @property
    def start_folder(self) -> Path:
        return self.path / "start"

    @property
    def kept_start(self) -> Path | None:
        """The run's own copy of the model or adapter that it began from, if it keeps one."""
        return next(filter(Path.is_dir, (self.start_folder, self.base_folder)), None)

    def starting_model(self) -> str:
        """Return what to load for the weights that the run began from."""
        return str(self.kept_start or self.config().model.name)

    @property
    def selection_folder(self) -> Path:
        return self.path / "selection"

    @property
    def report_file(self) -> Path:
        return self.path / "report.html"

    def eval_file(self, name: str, step: int) -> Path:
        return self.evals_folder / name / f"{step_name(step)}.jsonl"

    def selection_file(self, name: str, step: int) -> Path:
        """Return where an evaluation is moved once it has been used to select the run's model."""
        return self.selection_folder / name / f"{step_name(step)}.jsonl"

    def greedy_file(self, name: str, when: str) -> Path:
        """Return the file of a set's replies at temperature 0, from "before" or "after" training."""
        return self.path / "greedy" / name / f"{when}.jsonl"

    def drift_file(self, when: str) -> Path:
        """Return the file of replies to unrelated prompts, from "before" or "after" training."""
        return self.path / "drift" / f"{when}.jsonl"

    def is_run(self) -> bool:
        """Return whether a run wrote this folder. A model's folder has a config.json too."""
        try:
            return "format_version" in json.loads(self.config_file.read_bytes())
        except (OSError, ValueError, TypeError):
            return False

    def config(self) -> RunConfig:
        if not self.is_run():
            raise OffleashError(f"{self.path} is not a run folder: it has no config.json that a run wrote.")
        stored = json.loads(self.config_file.read_bytes())
        try:
            if stored["format_version"] <= FORMAT_VERSION:
                return RunConfig(**migrations.run_config(stored, self._ended_at))
        except (ValueError, KeyError, TypeError):
            raise OffleashError(f"{self.config_file} is damaged. Put it back from a copy.") from None
        raise OffleashError(
            f"{self.path} has format version {stored['format_version']}, and this Offleash reads "
            f"up to {FORMAT_VERSION}. Upgrade it: pip install --upgrade offleash."
        )

    def write_config(self, config: RunConfig, **updates: Any) -> None:
        write_json(self.config_file, config.model_copy(update=updates).model_dump())

    def update_config(self, **updates: Any) -> None:
        self.write_config(self.config(), **updates)

    def has_begun(self) -> bool:
        """Return whether the run has taken a step. Until then it has nothing to lose, and may change its settings."""
        has_results = any(self.checkpoints()) or next(self.metrics(), None) or self.model_folder.exists()
        return bool(has_results) and self.is_run()

    def beginning(self) -> Beginning | None:
        if not self.has_begun():
            return None
        config = self.config()
        had = {None: config.verifier} | {
            name: own["verifier"] for name, own in config.training.sources.items()
        }
        for name, files in self.evaluations().items() if config.settings["eval_data"] else ():
            had[f"evals/{name}"] = next(whole_rows(files[min(files)]), {}).get("verifier")
        # Where there was no verifier, `math` had found no golds that it could use, and will not now.
        verifiers = [(name, each or "math") for name, each in had.items()]
        return Beginning(config.settings, config.origins, config.changes, verifiers, config.device)

    def metrics(self) -> Iterator[dict[str, Any]]:
        return whole_rows(self.metrics_file)

    def logged_steps(self) -> int:
        return sum(1 for _ in self.metrics())

    def model_step(self) -> int | None:
        """Return how many steps the run had taken when it wrote `model/`, or None if there is no whole one."""
        return self.config().model_step if self.model_folder.is_dir() else None

    def _ended_at(self, step: int) -> bool:
        is_evaluated = all(step in files for files in self.evaluations().values())
        return self.model_folder.is_dir() and is_evaluated and self.logged_steps() == step

    def has_current_model(self) -> bool:
        return self.model_step() == self.logged_steps()

    def note_time(self, name: str, step: int, samples: int, seconds_per_answer: float | None) -> None:
        """Log an evaluation's timing. It is kept out of the samples, so that those are reproducible."""
        drop_torn_line(self.timings_file)
        append_rows(
            self.timings_file,
            [{"set": name, "step": step, "samples": samples, "seconds_per_answer": seconds_per_answer}],
        )

    def seconds_per_answer(self, step: int, names: Collection[str]) -> float | None:
        """Return the mean time per answer over these eval sets at a step, or None if one was not timed."""
        latest = {row["set"]: row for row in whole_rows(self.timings_file) if row["step"] == step}
        timed = [latest[name] for name in names if latest.get(name, {}).get("seconds_per_answer")]
        if len(timed) < len(names):
            return None
        return float(
            sum(row["samples"] * row["seconds_per_answer"] for row in timed)
            / sum(row["samples"] for row in timed)
        )

    def checkpoints(self) -> dict[int, Path]:
        return by_step(self.checkpoints_folder)

    def evaluations(self) -> dict[str, dict[int, Path]]:
        """Return the files of the finished evaluations, by eval set and then by step."""
        sets = {folder.name: by_step(folder, ".jsonl") for folder in sorted(self.evals_folder.glob("*/"))}
        return {name: files for name, files in sets.items() if files}


def run_of(model: Path) -> RunFolder | None:
    """Return the run whose folder, final model or checkpoint is at this path, or None if there is none."""
    if not model.is_dir():
        return None
    model = model.resolve()
    for run in map(RunFolder, (model, *model.parents[:3])):
        if model in (run.path, run.model_folder) or {run.checkpoints_folder, run.models_folder} & {
            *model.parents
        }:
            with suppress(OffleashError):
                run.config()
                return run
    return None


def run_holding(model: Path) -> RunFolder | None:
    """Return the run that trained the model at this path, or that keeps it as the one that it began from."""
    run = RunFolder(model.resolve().parent)
    return run if model.resolve() in (run.base_folder, run.start_folder) and run.is_run() else run_of(model)
