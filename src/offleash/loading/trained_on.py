"""A model's `trained_on.json` holds hashes of the problems that it, and the models it began from, were trained on."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from transformers.utils.hub import cached_file

from offleash.data.overlap import ProblemHashes, ProblemIndex, hashes_of, id_hashes
from offleash.engine.models import ModelSource
from offleash.environments.base import Environment
from offleash.errors import OffleashError
from offleash.records.files import whole_rows
from offleash.records.problem import Problem
from offleash.records.run import RunFolder, run_of
from offleash.training.task import Task

RECORD = "trained_on.json"
_STATELESS_ENVIRONMENTS = ("none", "code", "tools", "bugfix", "stories", "countdown-code")


def trained_on(source: ModelSource) -> ProblemIndex:
    if source.revision and not Path(source.name).is_dir():
        with suppress(OSError):  # Few models on the Hub have this file.
            if file := cached_file(source.name, RECORD, revision=source.revision):
                return _read(Path(file))
    return _of_folder(Path(source.name), set())


def record_training(folder: Path, source: ModelSource, run: RunFolder, task: Task) -> None:
    """Write the record of a run's model into `folder`. The run began from `source`, and trained on `task`."""
    drawn = {row["id"] for row in whole_rows(run.rollouts_file)}
    index = trained_on(source)
    for part in task.sources:
        hashes = hashes_of(part.problems, part.environment)
        index.add(each for problem, each in zip(part.problems, hashes, strict=True) if problem.id in drawn)
    _write(folder, index)


def copy_record(folder: Path, source: ModelSource) -> None:
    _write(folder, trained_on(source))


def record_checkpoint(folder: Path, source: ModelSource, run: RunFolder) -> None:
    """Write the record of a checkpoint's model: all that `source` was trained on, and all that the run has drawn."""
    _write(folder, trained_on(source).add(_logged_problems(run)))


def _of_folder(folder: Path, visited: set[Path]) -> ProblemIndex:
    if not folder.is_dir() or folder.resolve() in visited:
        return ProblemIndex()
    visited.add(folder.resolve())
    if (folder / RECORD).is_file():
        return _read(folder / RECORD)
    index, bases = ProblemIndex(), []
    if run := run_of(folder):
        index.add(_logged_problems(run))
        bases.append(run.starting_model())
    with suppress(OSError, ValueError):
        bases.append(json.loads((folder / "adapter_config.json").read_bytes()).get("base_model_name_or_path"))
    return index.add(_of_folder(Path(base), visited) for base in bases if base)


def _logged_problems(run: RunFolder) -> Iterable[ProblemHashes]:
    problems = {
        row["id"]: Problem(row["id"], row["prompt"], row["answer"]) for row in whole_rows(run.rollouts_file)
    }
    if str(run.config().settings["env"]).lower() in _STATELESS_ENVIRONMENTS:
        return hashes_of(list(problems.values()), Environment())
    # The log lacks the columns that the environment was given, so only the ids can be matched.
    return map(id_hashes, problems)


def _write(folder: Path, index: ProblemIndex) -> None:
    if index:
        hashes = {name: [f"{each:016x}" for each in sorted(values)] for name, values in vars(index).items()}
        (folder / RECORD).write_text(json.dumps(hashes, separators=(",", ":")))


def _read(file: Path) -> ProblemIndex:
    try:
        record = json.loads(file.read_bytes())
        return ProblemIndex(*({int(each, 16) for each in record[name]} for name in ("whole", "parts")))
    except (OSError, ValueError, KeyError, TypeError):
        raise OffleashError(
            f"Cannot read {file}, which says what the model was trained on. Copy it again, or delete it."
        ) from None
