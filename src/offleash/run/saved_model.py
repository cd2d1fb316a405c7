"""Writing a run's `model/` folder."""

import re
import shutil
from pathlib import Path

from offleash.engine.adapter_base import point_at_kept_base, record_base_weights
from offleash.engine.models import ModelSource
from offleash.engine.weights import save_model
from offleash.loading.engines import Engine
from offleash.loading.trained_on import RECORD, record_training
from offleash.records.files import replacing_folder, sync
from offleash.records.run import RunFolder
from offleash.training.task import Task

_WEIGHTS = re.compile(r"(?:adapter_)?model(?:-\d+-of-\d+)?\.safetensors(?:\.index\.json)?")
_UPDATED = (RECORD, "adapter_config.json")


def write_model(run: RunFolder, engine: Engine, source: ModelSource, task: Task) -> None:
    """Save the learner's weights into `model/`. Of an earlier model there, only the weights are replaced."""
    is_first = not run.model_folder.exists()
    target = run.model_folder if is_first else run.path / ".model.new"
    with replacing_folder(target) as draft:
        save_model(engine.learner, draft, source)
        record_training(draft, source, run, task)
        if engine.learner.policy.has_adapter:
            _describe_base(draft, run, engine, source)
    if is_first:
        return
    run.update_config(model_step=None, kept_step=None)  # Until it is recorded, `model/` belongs to no step.
    written = {file.name: file for file in target.iterdir()}
    for name, file in written.items():
        if _WEIGHTS.fullmatch(name) or name in _UPDATED or not (run.model_folder / name).exists():
            shutil.move(file, run.model_folder / name)
    for file in run.model_folder.iterdir():
        if _WEIGHTS.fullmatch(file.name) and file.name not in written:
            file.unlink()
    sync(run.model_folder)
    shutil.rmtree(target)


def _describe_base(adapter: Path, run: RunFolder, engine: Engine, source: ModelSource) -> None:
    point_at_kept_base(adapter, run)
    record_base_weights(adapter, source.base_weights if source.adapter else engine.weights, source.in_4bit)
