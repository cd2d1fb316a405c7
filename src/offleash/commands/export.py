"""`offleash export` writes a model in a format that other programs load."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from offleash.audits.reading import evaluated_steps
from offleash.commands import caveats
from offleash.commands.audit import audit
from offleash.engine.adapter_base import record_base_weights
from offleash.engine.models import ModelSource, base_files, load_model
from offleash.engine.prompts import Prompter
from offleash.engine.weights import save_pretrained
from offleash.errors import OffleashError
from offleash.exporting import gguf_file, hub
from offleash.loading.locating import locate_model
from offleash.loading.trained_on import copy_record
from offleash.records.files import explaining_disk_errors, replacing, replacing_folder
from offleash.records.run import by_step, run_of
from offleash.reports.model_card import model_card
from offleash.reports.progress import TerminalProgress
from offleash.settings import PromptSettings, SelectionSettings

_CARD = "README.md"
_DTYPES = {"hf": ("float32", "bfloat16", "float16"), "peft": ("float32",), "gguf": tuple(gguf_file.TYPES)}
_SAME_TYPES = (("float32", "fp32", "f32"), ("bfloat16", "bf16"), ("float16", "fp16", "f16"), ("q8_0", "q8"))


@dataclass(frozen=True)
class ExportResult:
    out: Path
    format: str
    dtype: str
    bytes: int
    card: Path
    url: str | None = None
    """The repository on the Hub, if the export was pushed."""


def export(
    model: Any,
    *,
    format: str,
    out: str | os.PathLike[str],
    dtype: str | None = None,
    revision: str | None = None,
    push_to_hub: str | None = None,
    public: bool = False,
    tokenizer: Any = None,
    quiet: bool = False,
) -> ExportResult:
    """Write a run's model, or any other, in a `format` that other programs load, with a model card.

    "hf" is a Hugging Face folder with any adapter merged, "peft" the adapter alone, and "gguf" one file for
    llama.cpp. Nothing at `out` is overwritten. `push_to_hub` names a repository to upload to as well.

    Example:
        result = offleash.export("runs/sums", format="hf", out="merged")
        print(result.out, result.bytes)
    """
    format, path = format.lower(), Path(out).expanduser()
    dtype = _checked_dtype(format, dtype)
    if format == "gguf" and path.suffix.lower() != ".gguf":
        raise OffleashError(f"Give --out a name that ends in .gguf, not {path}.")
    if path.exists() and (format == "gguf" or path.is_file() or any(path.iterdir())):
        raise OffleashError(f"{path} exists. Delete it, or give another --out.")
    card = path.with_name(f"{path.name}.md") if format == "gguf" else path / _CARD
    if card.exists():
        raise OffleashError(f"{card} exists, where the model card would go. Move it, or give another --out.")
    if public and not push_to_hub:
        raise OffleashError("--public is for --push-to-hub. Add that, or leave it out.")
    with TerminalProgress(quiet) as progress:
        source = locate_model(model, tokenizer, revision, progress)
        _check_format(format, source)
        if push_to_hub and format == "peft" and Path(base_files(source)[0]).is_dir():
            raise OffleashError(
                f"{source.name} adapts a model in a folder of this machine, which nobody else has. "
                "Push it with --format hf."
            )
        repository = hub.prepare_repository(push_to_hub, public) if push_to_hub else None
        described = _card(repository or path.stem, format, source)
        progress.working("loading the model", 0, 0)
        # An adapter is merged in float32, and only then rounded.
        precision = torch.float32 if source.adapter or source.in_4bit else torch.bfloat16
        loaded = load_model(source, torch.device("cpu"), precision, unpacks=True)
        if source.adapter and format != "peft":
            loaded = loaded.merge_and_unload()
        with explaining_disk_errors(path):
            if format == "gguf":
                stop_ids = Prompter(source, PromptSettings.model_construct()).stop_ids
                with replacing(path) as draft:
                    gguf_file.write_gguf(
                        draft, loaded, source.tokenizer, stop_ids, path.stem, dtype, progress.working
                    )
                with replacing(card) as draft:
                    draft.write_text(described, encoding="utf-8")
            else:
                with replacing_folder(path.resolve()) as draft:
                    save_pretrained(loaded.to(getattr(torch, dtype)), source, draft)
                    copy_record(draft, source)
                    record_base_weights(
                        draft, source.base_weights if format == "peft" else None, source.in_4bit
                    )
                    (draft / _CARD).write_text(described, encoding="utf-8")
        files = (
            {path.name: path}
            if format == "gguf"
            else {file.relative_to(path).as_posix(): file for file in path.rglob("*") if file.is_file()}
        )
        progress.working("uploading", 0, 0)
        url = hub.push(repository, files | {_CARD: card}, path) if repository else None
    return ExportResult(path, format, dtype, sum(file.stat().st_size for file in files.values()), card, url)


def _card(name: str, format: str, source: ModelSource) -> str:
    folder = Path(source.name).resolve()
    if source.loaded is not None or (run := run_of(folder)) is None:
        return model_card(name, format)
    config, step = run.config(), None
    if source.adapter:
        config.settings["lora_rank"] = getattr(source.adapter, "r", None)
    if folder == run.model_folder:
        picks = any(config.settings[name] is not None for name in SelectionSettings.model_fields)
        step = config.kept_step if picks or config.kept_step is not None else run.model_step()
    else:
        step = next((step for step, each in by_step(run.models_folder).items() if each == folder), None)
    if step and step == max(evaluated_steps(run), default=None):
        with suppress(OffleashError):  # Its evaluations may have no grades.
            return model_card(name, format, config, step, audit(run.path))
    # Where the step is not known, the weights may have any fault that the run has shown.
    found = caveats.of_run(run, run.logged_steps() if step is None else step)
    return model_card(name, format, config, step, caveats=found)


def _checked_dtype(format: str, given: str | None) -> str:
    if format not in _DTYPES:
        raise OffleashError(f"--format cannot be {format!r}. Give {', '.join(_DTYPES)}.")
    names = next((each for each in _SAME_TYPES if str(given).lower() in each), ())
    if dtype := next((each for each in _DTYPES[format] if given is None or each in names), None):
        return dtype
    smaller = (
        " For a smaller one, export f16 and run llama.cpp's `llama-quantize model.gguf smaller.gguf Q4_K_M`."
    )
    raise OffleashError(
        f"--dtype cannot be {given!r} for {format}. Give {' or '.join(_DTYPES[format])}.{smaller * (format == 'gguf')}"
    )


def _check_format(format: str, source: ModelSource) -> None:
    if format == "peft" and not source.adapter:
        raise OffleashError(
            f"{source.name} is a whole model, with no adapter. Give --format hf, or train with --lora-rank."
        )
    if format == "gguf" and (reason := gguf_file.obstacle(source.config, source.tokenizer)):
        raise OffleashError(
            f"{source.name} {reason}. Export it with --format hf, and give that folder to llama.cpp's "
            "convert_hf_to_gguf.py."
        )
