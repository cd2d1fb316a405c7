"""Finding a model, which is quick and reads no weights, and loading it."""

import copy
import hashlib
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils.hub import cached_file

from offleash.engine import families
from offleash.engine import quantised as bits
from offleash.engine.adapter_base import expected_base_weights, kept_base, was_trained_in_4bit
from offleash.engine.devices import if_out_of_memory
from offleash.errors import OffleashError
from offleash.records.run import RunFolder

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


@dataclass(frozen=True)
class ModelSource:
    """All that is known about a model before its weights are loaded."""

    name: str
    config: Any
    tokenizer: Any
    end_ids: tuple[int, ...]
    """Every end-of-text id that the model's files name."""
    revision: str | None = None
    """The commit, if the model comes from the hub."""
    adapter: Any = None
    """The `peft` configuration, if the model is an adapter."""
    loaded: Any = None
    fetch: Callable[[], Path] | None = None
    """Creates the model's folder, if the model has to be built first."""
    base_weights: str | None = None
    """The fingerprint of the weights that an adapter was trained on, if known."""
    processor_files: tuple[str, ...] = ()
    """How a multimodal model reads images. vLLM cannot serve the model without them."""
    in_4bit: bool = False
    """Its linear layers are quantised, in its files or as they load."""

    @cached_property
    def context(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)


def find_model(model: Any, tokenizer: Any = None, revision: str | None = None) -> ModelSource:
    """Return the source for a hub name, a model's or a run's folder, or a model in memory."""
    if isinstance(model, torch.nn.Module):
        return _in_memory(model, tokenizer)
    name = _without_run_folder(os.fspath(model))
    if name.lower().endswith(".gguf"):
        raise OffleashError(
            f"{name} is a GGUF file. To evaluate it, serve it with llama-server, and give that as --server, with the "
            "run or model that it was made from as --model."
        )
    with _explaining(name):
        adapter: Any = None
        if adapter_file := _file(name, "adapter_config.json", revision):
            from peft import PeftConfig

            adapter = PeftConfig.from_pretrained(name, revision=revision)
            if kept := kept_base(Path(name)):
                adapter.base_model_name_or_path = str(kept)
        base, base_revision = _base_of(adapter, name, revision)
        config = AutoConfig.from_pretrained(base, revision=base_revision, trust_remote_code=False)
        if not (families.has_text_only_class(config) or families.is_multimodal(config)):
            raise OffleashError(
                f"{name} is a {config.model_type} model. Give --model a causal language model."
            )
        generation = None
        with suppress(OSError):
            generation = GenerationConfig.from_pretrained(base, revision=base_revision or "main")
        if tokenizer is None:
            has_its_own = _file(name, "tokenizer_config.json", revision)
            tokenizer = _tokenizer(name, revision) if has_its_own else _tokenizer(base, base_revision)
        # The hub's cache keeps a commit's files in a folder that is named after it.
        folder = Path(adapter_file or _file(name, "config.json", revision) or "").parent
        wanted = _PROCESSOR_FILES if families.is_multimodal(config) else ()
        processor_files = tuple(filter(None, (_file(base, file, base_revision) for file in wanted)))
    end_ids = _end_ids(config.get_text_config(), generation, tokenizer)
    commit = None if Path(name).is_dir() else folder.name
    is_pinned = base_revision and not Path(base).is_dir()
    base_weights = expected_base_weights(folder, base) if adapter and not is_pinned else None
    return ModelSource(
        name,
        config,
        tokenizer,
        end_ids,
        commit,
        adapter,
        base_weights=base_weights,
        processor_files=processor_files,
        in_4bit=families.is_stored_in_4bit(config) or bool(adapter and was_trained_in_4bit(folder)),
    )


def quantised(source: ModelSource, in_4bit: bool) -> ModelSource:
    """Return the source in 4 bits if that is asked for, after checking that it can be loaded so."""
    if not (in_4bit or source.in_4bit):
        return source
    bits.check_installed()
    if source.loaded is not None:
        raise OffleashError(
            "load_in_4bit quantises a model as it reads its files. Give its name or its folder."
        )
    if not source.in_4bit and (method := families.quantisation(source.config)):
        raise OffleashError(f"{source.name} is quantised with {method} already. Leave out --load-in-4bit.")
    if not source.in_4bit and source.base_weights:
        raise OffleashError(
            f"{source.name} is an adapter for weights that are not quantised. Leave out --load-in-4bit, or merge it "
            "first with `offleash export --format hf`."
        )
    return replace(source, in_4bit=True)


def base_files(source: ModelSource) -> tuple[str, str | None]:
    """Return the hub name or absolute folder of the model without its adapter, and its revision."""
    name, revision = _base_of(source.adapter, source.name, source.revision)
    name = str(source.fetch()) if source.fetch else name
    return str(Path(name).resolve()) if Path(name).is_dir() else name, revision


def loaded_dtype(source: ModelSource, precision: torch.dtype) -> torch.dtype:
    """Return a dtype that does not round the model: that of its files if both have 16 bits, and otherwise float32."""
    stored = families.stored_dtype(source.config)
    is_narrow = (
        stored in (torch.bfloat16, torch.float16) and precision != torch.float32 and source.loaded is None
    )
    return stored if stored and is_narrow else torch.float32


def load_model(
    source: ModelSource,
    device: torch.device,
    precision: torch.dtype = torch.float32,
    *,
    unpacks: bool = False,
) -> Any:
    """A model that is in memory is copied. With `unpacks`, one in 4 bits gets ordinary weights of the same values."""
    with if_out_of_memory(
        "while loading a model",
        "Give --load-in-4bit, train with --sharded on several GPUs, or take a smaller model.",
    ):
        if source.loaded is not None:
            return copy.deepcopy(source.loaded).float().to(device)
        return _from_files(source, device, loaded_dtype(source, precision), unpacks).to(device)


def _from_files(source: ModelSource, device: torch.device, dtype: torch.dtype, unpacks: bool) -> Any:
    name, revision = base_files(source)
    options = families.dequantising(name, source.config)
    if source.in_4bit:
        options["device_map"] = {"": device}  # The whole model is then never in memory unquantised.
        if not families.is_stored_in_4bit(source.config):
            options["quantization_config"] = bits.quantising()
    with _explaining(source.name), quiet_progress_bars():
        model, report = _class_for(source).from_pretrained(
            name,
            revision=revision,
            dtype=dtype,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
        if missing := sorted(report["missing_keys"]):
            raise OffleashError(f"{name} lacks weights, such as {missing[0]}. Give --model a whole model.")
        if source.base_weights and source.base_weights != fingerprint(model):
            raise OffleashError(
                f"{source.name} is an adapter for other weights than those now in {name}, so the two would make "
                "a model that was never trained. Put back the weights that it was trained on."
            )
        if source.in_4bit:
            (bits.unpack if unpacks else bits.follow_the_inputs)(model)
        return _with_adapter(model, source) if source.adapter else model


def _class_for(source: ModelSource) -> Any:
    """Return the model's class. An adapter that was made on a multimodal model's text-only class needs that one."""
    has_both = families.is_multimodal(source.config) and families.has_text_only_class(source.config)
    if (
        source.adapter
        and has_both
        and (file := _file(source.name, "adapter_model.safetensors", source.revision))
    ):
        with safe_open(file, "pt") as tensors:
            if not any("language_model" in name for name in tensors.offset_keys()):
                return AutoModelForCausalLM
    return families.model_class(source.config)


def _with_adapter(model: Any, source: ModelSource) -> Any:
    from peft import PeftModel

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")  # peft would leave those untrained.
        try:
            return PeftModel.from_pretrained(model, source.name, revision=source.revision, is_trainable=True)
        except UserWarning:
            raise OffleashError(
                f"{source.name} lacks weights for layers that it adapts. Give the base model that it was trained on."
            ) from None


def copy_processor_files(source: ModelSource, folder: Path) -> None:
    for file in map(Path, source.processor_files):
        shutil.copyfile(file, folder / file.name)


def fingerprint(model: Any) -> str:
    """Return a digest of a sample of each tensor, which tells one set of weights from another."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        # Devices may round a weight to different codes, but they find the same scales.
        values = (weight.quant_state.absmax if bits.is_quantised(weight) else weight).detach().flatten()
        digest.update(values[:: len(values) // 4096 | 1].float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def equals_its_files(model: Any) -> bool:
    """Return whether loading a model in memory again, by its name, would give the very same model."""

    def settings_of(each: Any) -> tuple[dict[str, Any], Any]:
        config = each.config.to_dict() | dict.fromkeys(("dtype", "use_cache"))
        return config, each.generation_config.eos_token_id

    try:
        with quiet_progress_bars():
            stored = type(model).from_pretrained(model.config.name_or_path, local_files_only=True)
    except (OSError, ValueError, RuntimeError, SafetensorError):
        return False
    ours, theirs = model.state_dict(), stored.state_dict()
    return (
        settings_of(model) == settings_of(stored)
        and ours.keys() == theirs.keys()
        and all(torch.equal(ours[name].cpu().float(), theirs[name].float()) for name in ours)
    )


def find_body(name: str, flag: str) -> tuple[Any, int]:
    """Check that a model of any kind can be loaded without its head, and return its tokenizer and its size."""
    with _explaining(name, flag):
        config = AutoConfig.from_pretrained(_without_run_folder(name), trust_remote_code=False)
        if config.is_encoder_decoder:
            raise OffleashError(f"{name} has both an encoder and a decoder. Give {flag} a model with one.")
        with torch.device("meta"):
            parameters = AutoModel.from_config(config).num_parameters()
        return _tokenizer(_without_run_folder(name), None), parameters


def load_body(name: str, device: torch.device, flag: str) -> Any:
    with _explaining(name, flag), quiet_progress_bars(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # This fixes any layer that its files lack, such as a pooler.
        model = AutoModel.from_pretrained(
            _without_run_folder(name), dtype=torch.float32, trust_remote_code=False
        )
    return model.to(device)


@contextmanager
def quiet_progress_bars() -> Iterator[None]:
    """Hide the progress bars that `transformers` shows while loading and saving, but not those of downloads."""
    previous = transformers.logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True})
    )
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(previous)


def _file(name: str, file: str, revision: str | None) -> str | None:
    return cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)


def _base_of(adapter: Any, name: str, revision: str | None) -> tuple[str, str | None]:
    return (adapter.base_model_name_or_path, adapter.revision) if adapter else (name, revision)


def _tokenizer(name: str, revision: str | None) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    if not tokenizer.encode("1", add_special_tokens=False):  # Without files, some classes build an empty one.
        raise OffleashError(f"{name} has no tokenizer. Save the model's tokenizer into the same folder.")
    return tokenizer


def _in_memory(model: Any, tokenizer: Any) -> ModelSource:
    name = model.config.name_or_path
    if method := families.quantisation(model.config):
        raise OffleashError(
            f"This model is quantised with {method}. Pass its name or folder, or ordinary weights."
        )
    if tokenizer is None:
        if not name:
            raise OffleashError("This model was not loaded from files, so pass its `tokenizer` too.")
        with _explaining(name):
            tokenizer = _tokenizer(name, None)
    end_ids = _end_ids(model.config.get_text_config(), model.generation_config, tokenizer)
    adapter = getattr(model, "active_peft_config", None)
    return ModelSource(
        name or type(model).__name__, model.config, tokenizer, end_ids, adapter=adapter, loaded=model
    )


def _without_run_folder(name: str) -> str:
    run = RunFolder(Path(name).expanduser())
    if not run.is_run():
        return str(run.path) if run.path.is_dir() else name
    if not run.model_folder.is_dir():
        raise OffleashError(f"The run {name} has no model yet. Repeat its train command to finish it.")
    if not run.has_current_model():
        raise OffleashError(
            f"The run {name} has trained on since it wrote its model, and has not finished. Repeat its train "
            f"command to finish it, or give {run.model_folder} for that earlier model."
        )
    return str(run.model_folder)


def _end_ids(*holders: Any) -> tuple[int, ...]:
    found = []
    for holder in holders:
        ids = getattr(holder, "eos_token_id", None)
        if ids is not None:
            found += ids if isinstance(ids, list) else [ids]
    return tuple(dict.fromkeys(found))


@contextmanager
def _explaining(name: str, flag: str = "--model") -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, HFValidationError, SafetensorError) as error:
        reason = str(error).strip().splitlines()[0]
        raise OffleashError(
            f"Cannot load the model {name}: {reason} Check {flag}: a hub name, or a folder."
        ) from error
