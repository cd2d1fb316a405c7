"""Finding the model that a user names: on the Hub, in a folder, in the lab, or at a run's checkpoint.

A checkpoint holds only the trained tensors. It is written out once as a whole model, in the run's `models/`, so
that servers, adapters and `transformers` can use it too, even after the run has deleted the checkpoint.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

import torch

from offleash.engine.adapter_base import point_adapter_at, record_base_weights
from offleash.engine.models import ModelSource, base_files, find_model, fingerprint, load_model, quantised
from offleash.engine.trainable import make_trainable
from offleash.engine.weights import WEIGHTS, model_weights, save_pretrained
from offleash.errors import OffleashError
from offleash.lab.models import lab_source
from offleash.lab.worlds import world_named
from offleash.loading.trained_on import record_checkpoint
from offleash.records.files import explaining_disk_errors, replacing_folder
from offleash.records.run import RunFolder, step_name
from offleash.settings import OptimiserSettings
from offleash.training.checkpoints import find_damage
from offleash.training.progress import Progress

_MADE_FROM = ".made_from.json"


def locate_model(
    model: Any, tokenizer: Any, revision: str | None, progress: Progress, *, in_4bit: bool = False
) -> ModelSource:
    if world := world_named(model):
        return quantised(lab_source(world, progress.note, progress.working), in_4bit)
    if isinstance(model, str | os.PathLike):
        path = Path(os.path.realpath(Path(model).expanduser()))
        run, step = RunFolder(path.parent.parent), re.fullmatch(r"step-(\d+)", path.name)
        if step and path.parent == run.checkpoints_folder and run.is_run():
            model = _model_at(run, int(step[1]), progress)
        elif (path / WEIGHTS).is_file() and not (path / "config.json").exists():
            raise OffleashError(
                f"{model} is a checkpoint without its run. Put it back in the run's checkpoints/."
            )
    return quantised(find_model(model, tokenizer, revision), in_4bit)


def _model_at(run: RunFolder, step: int, progress: Progress) -> Path:
    """Return the folder with a checkpoint's whole model, after writing it if need be."""
    target, checkpoint = run.models_folder / step_name(step), run.checkpoints().get(step)
    if checkpoint is None:
        if target.is_dir():
            return target
        raise OffleashError(
            f"{run.path} has no checkpoint of step {step}. It has {', '.join(map(str, run.checkpoints())) or 'none'}. "
            "Train with --save-every and --keep-checkpoints 0 to keep more."
        )
    # A run that falls back to an earlier checkpoint writes this step's again, perhaps with other weights.
    written = [file.stat().st_mtime_ns for file in checkpoint.glob(WEIGHTS)]
    if (target / _MADE_FROM).is_file() and json.loads((target / _MADE_FROM).read_bytes()) == written:
        return target
    if damage := find_damage(checkpoint):
        raise OffleashError(f"Cannot load the model: {damage}. Give another checkpoint.")
    progress.working("writing the checkpoint's model", 0, 0)
    source, model, base_weights = _like_the_runs_model(run, progress)
    weights = dict(model.named_parameters())
    with torch.no_grad():
        for name, tensor in model_weights(checkpoint):
            if name not in weights:
                raise OffleashError(
                    f"{checkpoint} holds {name}, which this Offleash does not train. Finish the run with the "
                    "Offleash that began it, and its checkpoints will load."
                )
            weights[name].copy_(tensor)
    with explaining_disk_errors(target):
        run.models_folder.mkdir(exist_ok=True)
        with replacing_folder(target) as draft:
            save_pretrained(model, source, draft)
            record_checkpoint(draft, source, run)
            (draft / _MADE_FROM).write_text(json.dumps(written))
            if hasattr(model, "peft_config"):
                if (base := Path(base_files(source)[0])).is_dir():
                    point_adapter_at(draft, base)
                record_base_weights(draft, base_weights, source.in_4bit)
    return target


def _like_the_runs_model(run: RunFolder, progress: Progress) -> tuple[ModelSource, Any, str | None]:
    """Load a model with all that the run did not train. Also return the fingerprint of an adapter's base."""
    if run.model_folder.is_dir():
        source = find_model(run.model_folder)
        return source, load_model(source, torch.device("cpu")), source.base_weights
    config = run.config()
    start = config.model
    name = run.starting_model()
    source = locate_model(name, None, start.revision, progress, in_4bit=config.settings["load_in_4bit"])
    model = load_model(source, torch.device("cpu"))
    if fingerprint(model) != start.weights:
        raise OffleashError(
            f"{run.path} began from other weights than those now in {name}. Put them back to load its checkpoints."
        )
    settings = OptimiserSettings.model_construct(**config.settings)
    base_weights = source.base_weights if source.adapter else start.weights
    return source, make_trainable(model, source, settings, 0), base_weights
