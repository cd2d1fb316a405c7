"""Every setting, defined once. Flags, TOML keys, keyword arguments and help all derive from these classes."""

import difflib
import os
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    ValidationError,
    model_validator,
)

from offleash.errors import OffleashError


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else list(value) if isinstance(value, tuple) else [value]


def _about(description: str, default: Any = None, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


Several = BeforeValidator(_listed)
_Name = BeforeValidator(lambda name: name.lower().replace("_", "-") if isinstance(name, str) else name)
_Precision = BeforeValidator(
    lambda name: {"fp32": "float32", "bf16": "bfloat16"}.get(str(name).lower(), name)
)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ProblemSettings(Settings):
    """Problems"""

    data: Any = _about("A JSONL, JSON, CSV, TSV or Parquet file, or a hub id: ORG/NAME[:SUBSET][@SPLIT].")
    task: str | None = _about("A built-in task: arithmetic, countdown, gym:NAME or lab:NAME.")
    task_option: dict[str, Any] = _about("An option of the task, such as digits=3.", {})
    task_size: int = _about("How many problems the task generates.", 2000, ge=1, le=10_000_000)
    prompt_column: str | None = _about("The column with the prompt.")
    answer_column: str | None = _about("The column with the gold answer.")
    demonstration_column: str | None = _about("The column with the reply that sft imitates.")
    prompt_template: str | None = _about("Builds the prompt from columns: '{Body} {Question}'.")
    verifier: Any = _about(
        "math, countdown, exact, gym:NAME, FILE.py:FUNCTION or none. Default: by the golds."
    )
    verifier_threshold: float = _about("The score from which a function's verdict is correct.", 1.0)

    @model_validator(mode="after")
    def _usable_objects(self) -> Self:
        if not (
            self.data is None
            or isinstance(self.data, os.PathLike | Iterable)
            or hasattr(self.data, "__getitem__")
        ):
            raise ValueError(f"--data cannot be {self.data!r}. Give a file, a hub id or rows.")
        if not (self.verifier is None or isinstance(self.verifier, str) or callable(self.verifier)):
            raise ValueError(f"--verifier cannot be {self.verifier!r}. Give a name or a function.")
        return self


class PromptSettings(Settings):
    """Prompts"""

    system_prompt: str | None = _about("A system message, in place of any other.")
    instruction: str | None = _about("Text after each question that says how to answer.")
    template_option: dict[str, Any] = _about("A switch of the chat template: enable_thinking=false.", {})
    raw_prompts: bool = _about("Send prompts as they are, without the chat template.", False)
    max_prompt_tokens: int | None = _about("Skip problems whose prompt is longer.", ge=1)
    max_new_tokens: int = _about("The length limit of a completion.", 256, ge=1, le=1_000_000)


class ModelSettings(Settings):
    """Model and machine"""

    model: Any = _about("A Hugging Face name, a folder with a model, an adapter or a run, or lab:NAME.")
    revision: str | None = _about("A branch, tag or commit of the model.")
    device: str = _about("cpu, cuda, cuda:N or mps.", "auto")
    precision: Annotated[Literal["float32", "bfloat16"] | None, _Precision] = _about(
        "float32 or bfloat16, to compute in. Default: bfloat16 on a GPU that has it."
    )
    cache_gb: float | None = _about("Memory for the sampler's cache. Default: 1 on a CPU, else 8.", gt=0)
    seed: int = _about("Decides every random choice.", 0)
    dry_run: bool = _about("Check everything and show one prompt, without loading weights.", False)


def _address(given: str) -> str:
    url = given.strip() if "://" in given else f"http://{given.strip()}"
    try:
        parts = urlsplit(url)
        usable = (
            parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
        )
    except ValueError:
        usable = False
    if usable and "@" in parts.netloc:
        raise ValueError("--server would be written down with its password. Put the key in VLLM_API_KEY.")
    if not usable or parts.query or "," in url or " " in url:
        raise ValueError(
            f"--server cannot be {given!r}. Give addresses such as http://HOST:8000, with spaces between."
        )
    return url.rstrip("/").removesuffix("/v1")


def _vllm_flags(given: dict[str, Any]) -> dict[str, Any]:
    options = with_underscores({name.lstrip("-"): value for name, value in given.items()})
    for name in options.keys() & {"model", "host", "port", "uds", "logprobs_mode", "generation_config"}:
        raise ValueError(f"Offleash sets vLLM's {name} itself. Leave that --vllm-option out.")
    for name in options.keys() & {"api_key", "hf_token"}:
        raise ValueError(f"--vllm-option {name} would be written down. Put it in the environment instead.")
    return options


class ServerSettings(Settings):
    """Sampling with vLLM"""

    vllm: bool = _about("Start vLLM on this machine, and sample with it.", False)
    vllm_python: str | None = _about("The Python that has vLLM, if it is not this one.")
    vllm_option: Annotated[dict[str, Any], AfterValidator(_vllm_flags)] = _about(
        "One of vLLM's own flags, such as tensor_parallel_size=2.", {}
    )
    server: Annotated[list[Annotated[str, AfterValidator(_address)]], Several] = _about(
        "The URLs of vLLM servers that are already running.", []
    )
    server_timeout: float = _about("Seconds to wait for one reply, or for vLLM to start.", 3600, gt=0)
    server_retries: int = _about(
        "Times to try again, after pauses that double up to a minute.", 8, ge=0, le=1000
    )

    @property
    def uses_servers(self) -> bool:
        return self.vllm or bool(self.server)

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.vllm and self.server:
            raise ValueError("--vllm starts a server, and --server names running ones. Leave one out.")
        if not self.vllm and (self.vllm_python or self.vllm_option):
            raise ValueError("--vllm-python and --vllm-option are for --vllm. Add it, or leave them out.")
        return self


class ScaleSettings(Settings):
    """Training at scale"""

    sharded: bool = _about("Under torchrun, spread weights and optimiser over the processes (FSDP2).", False)
    overlap: bool = _about("Let the servers sample the next step while this one trains.", False)
    importance_cap: float = _about("Caps a token's correction for a server or for bfloat16.", 2.0, ge=1)
    max_logprob_gap: float = _about("Stop if a server's log-probabilities stray this far.", 0.1, gt=0)
    server_folder: Path | None = _about("Where the servers find each new policy. Default: in --out.")


class _SamplesAModel(ServerSettings, ModelSettings, PromptSettings, ProblemSettings):
    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not (self.model and isinstance(self.model, str | os.PathLike)) and not hasattr(
            self.model, "config"
        ):
            raise ValueError("Give --model: a Hugging Face name or a folder.")
        if (self.task is None) == (self.data is None):
            raise ValueError("Give either --task or --data.")
        if getattr(self, "out", None) is None and not self.dry_run:
            raise ValueError("Give --out: where to write the results.")
        return self


class EvalSettings(_SamplesAModel):
    """Sampling"""

    out: Path | None = _about("The JSONL file of samples. Repeating the command resumes it.")
    html: Path | None = _about("Also write a page with the pass@k curve and the samples.")
    samples: int = _about("Samples for each problem.", 1, ge=1, le=1_000_000)
    limit: int | None = _about("Take only the first problems.", ge=1)
    temperature: float = _about("0 always takes the likeliest token.", 1.0, ge=0)
    top_p: float = _about(
        "Sample from the likeliest tokens that hold this much probability.", 1.0, gt=0, le=1
    )
    top_k: int = _about("Sample from this many of the likeliest tokens. 0 means all.", 0, ge=0)


class EvalSet(ProblemSettings):
    """A named set to evaluate on. What it leaves unset comes from the run's settings."""

    name: str | None = None
    samples: int | None = Field(None, ge=1, le=1_000_000)
    limit: int | None = Field(None, ge=1)
    max_new_tokens: int | None = Field(None, ge=1, le=1_000_000)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _from_source(cls, value: Any) -> Any:
        if isinstance(value, str) and "=" in value and not Path(value).exists():
            return dict(zip(("name", "data"), value.split("=", 1), strict=True))
        return value if isinstance(value, Mapping) else {"data": value}

    @model_validator(mode="after")
    def _has_problems(self) -> Self:
        if (self.task is None) == (self.data is None):
            raise ValueError("Give each set of --eval-data either `task` or `data`.")
        return self


class HeldOutSettings(Settings):
    """Evaluation"""

    eval_data: Annotated[list[EvalSet], Several] = _about("[NAME=]FILE, in place of a held-out split.", [])
    no_eval: bool = _about("Hold nothing out and do not evaluate.", False)
    eval_every: int | None = _about("Evaluate every so many steps, as well as before and after.", ge=1)
    eval_limit: int | None = _about("Problems a set. Default: a named set whole, or up to 64 held out.", ge=1)
    eval_samples: int = _about("Samples for each problem.", 8, ge=1, le=1_000_000)
    eval_max_new_tokens: int | None = _about("Default: as in training.", ge=1, le=1_000_000)
    eval_temperature: float | None = _about("Default: as in training.", ge=0)
    eval_top_p: float = _about("As --top-p of eval.", 1.0, gt=0, le=1)
    eval_top_k: int = _about("As --top-k of eval.", 0, ge=0)


class OptimiserSettings(Settings):
    """Optimiser"""

    lr: float | None = _about(
        "Learning rate. Default: 1e-6, for sft 2e-5, and ten times that with LoRA.", ge=0
    )
    warmup_steps: int = _about("Steps over which the learning rate rises.", 0, ge=0)
    schedule: Literal["constant", "linear", "cosine"] = _about("How it falls after that.", "constant")
    max_grad_norm: float = _about("Gradients are scaled down to this norm. 0 never scales.", 1.0, ge=0)
    weight_decay: float = _about("AdamW's weight decay.", 0.0, ge=0)
    adam_beta2: float = _about("How slowly AdamW forgets the gradients' size.", 0.999, ge=0, lt=1)
    lora_rank: int = _about("Train a LoRA adapter of this rank. 0 trains all weights.", 0, ge=0, le=4096)
    lora_alpha: int | None = _about("LoRA's scale. Default: twice the rank.", ge=1)
    minibatches: int = _about("Optimiser steps that one batch of rollouts is split over.", 1, ge=1)
    passes: int = _about("Times that one batch of rollouts is trained on.", 1, ge=1)
    batch_tokens: int | None = _about("Tokens in a forward pass. Default: 512 on a CPU, else 8192.", ge=1)
    activation_checkpointing: bool = _about("Recompute activations, to save memory.", False)


class ExpDisSettings(Settings):
    """expdis"""

    rounds: int | None = _about("Default: 4, or what a few --steps allow.", ge=1, le=1000)
    explorers: int | None = _about("In each round. Default: 3, or what a few --steps allow.", ge=1, le=100)
    explorer_share: float = _about("Of the RL steps. 1 leaves the student none.", 2 / 3, gt=0, le=1)
    explorer_lr_factor: float = _about("The explorers' learning rate, as a multiple of --lr.", 5.0, ge=0)
    novelty: Annotated[Literal["rnd", "knn", "elliptical"], _Name] = _about("rnd, knn or elliptical.", "rnd")
    novelty_weight: Annotated[list[NonNegativeFloat], Several] = _about(
        "λ: one, or one for each round. Default: from 0.75 down to 0.25.", []
    )
    no_filter: bool = _about("Fine-tune on the explorers' rollouts as they come, wrong ones too.", False)
    filter_rule: Annotated[list[str | Callable[..., Any]], Several] = _about(
        "FILE.py:FUNCTION, called like a reward. Only what it scores above 0 is kept.", []
    )
    finetune_limit: int = _about("Rollouts to fine-tune on in a round, at most.", 500, ge=1)
    finetune_epochs: int = _about("Each counts as one of --steps.", 2, ge=1)
    finetune_batch: int = _about("Rollouts in an optimiser step of fine-tuning.", 8, ge=1)
    finetune_lr_factor: float = _about("Fine-tuning's learning rate, as a multiple of --lr.", 5.0, ge=0)


class TrainSettings(ExpDisSettings, ScaleSettings, HeldOutSettings, OptimiserSettings, _SamplesAModel):
    """Training"""

    recipe: Annotated[str, _Name] = _about("grpo, dr-grpo, dapo, gspo, cispo, sft or expdis.", "grpo")
    out: Path | None = _about("The run folder. Repeating the command resumes it.")
    steps: int = _about("Steps in all. A larger number extends a run.", 100, ge=1)
    prompts_per_step: int = _about("Problems in a step.", 8, ge=1, le=100_000)
    group_size: int = _about("Rollouts for each problem.", 8, ge=1, le=100_000)
    temperature: float = _about("Of the rollouts and of the loss alike.", 1.0, gt=0)
    reward: Annotated[list[Any], Several] = _about(
        "Added to the reward: FILE.py:FUNCTION or novelty[:rnd|knn|elliptical], each with an optional =WEIGHT.",
        [],
    )
    kl: float | None = _about("Weight of the KL to the starting model. Default: the recipe's.", ge=0)
    clip_low: float | None = _about("How far the ratio may fall below 1. Default: the recipe's.", gt=0, le=1)
    clip_high: float | None = _about("How far it may rise above 1. Default: the recipe's.", gt=0)
    save_every: int | None = _about("Steps between checkpoints. Default: every five minutes.", ge=1)
    keep_checkpoints: int = _about("How many of the newest to keep. 0 keeps all.", 2, ge=0)
    log_to: Annotated[list[Literal["tensorboard", "wandb"]], Several] = _about("tensorboard or wandb.", [])

    @model_validator(mode="after")
    def _has_a_server_to_overlap(self) -> Self:
        if self.overlap and not self.uses_servers:
            raise ValueError("--overlap needs another process to sample. Add --server or --vllm.")
        return self


SomeSettings = TypeVar("SomeSettings", bound=Settings)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def resolve(
    kind: type[SomeSettings], config: str | os.PathLike[str] | None, given: Mapping[str, Any]
) -> SomeSettings:
    """The settings that were given, over those of a TOML file, over the defaults."""
    from_file = read_toml(Path(config)) if config else {}
    given = {name: value for name, value in given.items() if value is not None}
    try:
        return kind(**{**from_file, **given})
    except ValidationError as error:
        fault = error.errors()[0]
        if fault["type"] == "value_error":
            raise OffleashError(str(fault["ctx"]["error"])) from None
        name, *inner = (part for part in fault["loc"] if isinstance(part, str))
        place = flag(name) if name in given else f"{name} in {config}"
        if fault["type"] == "extra_forbidden":
            known = EvalSet.model_fields if inner else kind.model_fields
            [nearest] = difflib.get_close_matches([name, *inner][-1], known, n=1, cutoff=0)
            unknown = f"{inner[-1]} under {place}" if inner else name if name in given else place
            raise OffleashError(f"{unknown} is not a setting. The nearest is {nearest}.") from None
        wanted = fault["msg"].replace("Input should", "It must")
        raise OffleashError(
            f"{' of '.join([*inner, place])} cannot be {fault['input']!r}. {wanted}."
        ) from None


def as_json(value: Any) -> Any:
    """A setting as JSON. A function stands for its name, and other objects for their type's."""
    if isinstance(value, Settings):
        return {
            name: "given rows" if name == "data" and isinstance(each, list) else as_json(each)
            for name, each in value
        }
    if isinstance(value, Mapping):
        return {str(name): as_json(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(each) for each in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    return getattr(getattr(value, "func", value), "__name__", type(value).__name__)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise OffleashError(f"Cannot read {path}: {error}. Give a TOML file.") from None
    settings = with_underscores(table)
    if "eval_data" in settings:
        sets = _listed(settings["eval_data"])
        settings["eval_data"] = [
            with_underscores(entry) if isinstance(entry, dict) else entry for entry in sets
        ]
    return settings


def with_underscores(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key.lower().replace("-", "_"): value for key, value in table.items()}
