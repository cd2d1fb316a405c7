"""Runs that start alike draw the same samples before their first step, so one may take them from another."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from offleash.errors import OffleashError
from offleash.records.config import RunConfig
from offleash.records.files import replacing
from offleash.records.run import RunFolder
from offleash.settings import (
    HeldOutSettings,
    MarkerSettings,
    ModelSettings,
    ProblemSettings,
    PromptSettings,
    ServerSettings,
)

_GROUPS = (HeldOutSettings, MarkerSettings, ModelSettings, ProblemSettings, PromptSettings, ServerSettings)
_SETTINGS = (*(name for group in _GROUPS for name in group.model_fields), "reward", "lora_rank")


def copy_first_evaluations(run: RunFolder, others: Iterable[RunFolder]) -> None:
    """Give the run each evaluation at step 0 that it lacks, if one of the others drew what it would draw."""
    config = run.config()
    for other in others:
        # Another process may be starting that run, or its user deleting it.
        with suppress(OffleashError, FileNotFoundError):
            for name, files in other.evaluations().items():
                own = run.eval_file(name, 0)
                is_begun = any(own.parent.glob("*"))
                if 0 in files and not is_begun and _inputs(other.config(), name) == _inputs(config, name):
                    own.parent.mkdir(parents=True, exist_ok=True)
                    with replacing(own) as draft:
                        # A run that chose its model has set its first samples aside, and drawn others.
                        aside = other.selection_file(name, 0)
                        shutil.copyfile(aside if aside.exists() else files[0], draft)
                    samples = config.data[name].problems * config.data[name].samples
                    run.note_time(name, 0, samples, other.seconds_per_answer(0, [name]))


def _inputs(config: RunConfig, name: str) -> list[Any]:
    """Return all that a set's first evaluation depends on."""
    recorded = [config.model, config.device, config.prompt_style, config.verifier, config.versions]
    return [*recorded, config.data.get(name), *(config.settings.get(each) for each in _SETTINGS)]
