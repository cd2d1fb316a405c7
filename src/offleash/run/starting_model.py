"""Keeping a run's starting model where the original may not last: in memory, or in another run.

The whole model goes into `base/`. If the run starts from an adapter, that goes into `start/`.
"""

import copy
import json
import os
import shutil
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

from offleash.engine.adapter_base import point_at_kept_base
from offleash.engine.models import ModelSource, base_files, equals_its_files
from offleash.engine.weights import save_pretrained
from offleash.errors import OffleashError
from offleash.loading.trained_on import RECORD, copy_record
from offleash.records.files import discard_folder, replacing_folder
from offleash.records.run import RunFolder, run_holding
from offleash.settings import TrainSettings

_COPIED_FROM = ".copied_from.json"


def keep_start(run: RunFolder, source: ModelSource, settings: TrainSettings) -> None:
    if not run.logged_steps() and run_holding(Path(source.name)) != RunFolder(run.path.resolve()):
        for earlier in filter(Path.exists, (run.start_folder, run.base_folder)):
            discard_folder(earlier)  # Until its first step, a run may be given another model.
            run.update_config(changed_in_memory=False)
    whole = source.loaded and _copy_sharing_tensors(source.loaded)
    if whole and source.adapter:
        whole = whole.unload()
    if not run.base_folder.exists():
        if whole and not equals_its_files(whole):
            run.update_config(changed_in_memory=True)
            _keep(whole, run.base_folder, source)
        elif (settings.lora_rank or source.adapter) and run_holding(base := Path(base_files(source)[0])):
            _keep(base, run.base_folder, source)
    may_not_last = source.loaded or run.base_folder.exists() or run_holding(Path(source.name))
    if source.adapter and may_not_last and not run.start_folder.exists():
        _keep(source.loaded or Path(source.name), run.start_folder, source)
        point_at_kept_base(run.start_folder, run)


def kept_start_or(model: Any, run: RunFolder, note: Callable[[str], None]) -> Any:
    """Return the run's own copy of the model, if that was made from this one, and otherwise the model."""
    kept = run.kept_start
    if not (kept and (kept / _COPIED_FROM).is_file() and isinstance(model, str | os.PathLike)):
        return model
    original = Path(json.loads((kept / _COPIED_FROM).read_bytes()))
    given = Path(model).expanduser().resolve()
    # A run stands for its model/, and a checkpoint for its folder in models/. Either may be gone by now.
    meant = (given, RunFolder(given).model_folder, RunFolder(given.parent.parent).models_folder / given.name)
    if original not in meant or not run.logged_steps():
        return model
    note(f"The run goes by its own copy of {model}, as that was when it began.")
    return str(kept)


def check_can_be_saved(source: ModelSource) -> None:
    if not hasattr(source.loaded, "peft_config"):
        return
    if not source.adapter:
        if not any(hasattr(module, "base_layer") for module in source.loaded.modules()):
            return  # `merge_and_unload` leaves the config behind.
        raise OffleashError(
            "This model has an adapter that transformers loaded, and training needs peft's. Load it with "
            "peft.AutoPeftModelForCausalLM, or give its folder as the model."
        )
    if list(source.loaded.peft_config) != ["default"]:
        raise OffleashError(
            "Training takes a model with one adapter, which is named 'default'. Save the adapter, and give its "
            "folder as the model."
        )
    if any(getattr(module, "merged_adapters", None) for module in source.loaded.modules()):
        raise OffleashError(
            "This model's adapter is merged. Call unmerge_adapter() or merge_and_unload() first."
        )


def _keep(model: Any, target: Path, source: ModelSource) -> None:
    """Write a model in memory to `target`, or link the files of a model's folder into it."""
    with replacing_folder(target) as draft:
        if isinstance(model, Path):
            for file in model.glob("[!.]*"):
                if file.is_file():
                    _link_or_copy(file, draft / file.name)
            (draft / _COPIED_FROM).write_text(json.dumps(str(model.resolve())))
        else:
            save_pretrained(_copy_sharing_tensors(model), source, draft)
        if not (draft / RECORD).exists():
            copy_record(draft, source)


def _copy_sharing_tensors(model: Any) -> Any:
    """Saving a model or unloading its adapter changes its config and its modules, which are the user's."""
    return copy.deepcopy(model, {id(each): each for each in chain(model.parameters(), model.buffers())})


def _link_or_copy(file: Path, target: Path) -> None:
    """A hard link takes no space until the original is replaced."""
    try:
        target.hardlink_to(file.resolve())
    except OSError:
        shutil.copy2(file, target)
