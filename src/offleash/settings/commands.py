"""The settings of `train` and `eval`, put together from their groups."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    ValidationError,
    WrapValidator,
    field_validator,
    model_validator,
)

from offleash.settings.base import (
    Name,
    Settings,
    Several,
    about,
)
from offleash.settings.machines import ModelSettings, ScaleSettings, ServerSettings
from offleash.settings.problems import FUNCTION_TIMEOUT, ProblemSettings, PromptSettings
from offleash.settings.recipes import HardProblemSettings, MarkerSettings, RecipeSettings
from offleash.settings.sources import ProblemSetSettings, as_mixture

_INCLUDE_TRAINED = "Also evaluate on problems that --model was trained on, which gives training accuracy."
_NO_TASK_DEFAULTS = "Do not default to the settings that --task brings, such as its length limit."
_FUNCTION_TIMEOUT = (
    "Seconds that one call of your own function, tool or environment may take. 0 sets no limit."
)


class _SamplesAModel(MarkerSettings, ServerSettings, ModelSettings, PromptSettings, ProblemSettings):
    @field_validator("data")
    @classmethod
    def _several_sources(cls, data: Any) -> Any:
        return as_mixture(data)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not (self.model and isinstance(self.model, str | os.PathLike)) and not hasattr(
            self.model, "config"
        ):
            raise ValueError("Give --model: a Hugging Face name or a folder.")
        if (self.task is None) == (self.data is None):
            raise ValueError("Give either --task or --data.")
        return self


class EvalSettings(_SamplesAModel):
    heading = "Sampling"
    out: Path | None = about("The JSONL file of samples. Repeating the command resumes it.", metavar="FILE")
    html: Path | None = about("Also write a page with the pass@k curve and the samples.", metavar="FILE")
    samples: int = about("Samples for each problem.", 1, ge=1, le=1_000_000, common=True)
    limit: int | None = about("Take only the first N problems.", ge=1)
    function_timeout: float = about(_FUNCTION_TIMEOUT, FUNCTION_TIMEOUT, ge=0)
    include_trained: bool = about(_INCLUDE_TRAINED, False)
    no_run_settings: bool = about(
        "Where --model is a run, do not default to its prompts, length limit, verifier and environment.",
        False,
    )
    no_task_defaults: bool = about(_NO_TASK_DEFAULTS, False)
    temperature: float = about(
        "The sampling temperature. 0 always takes the likeliest token.", 1.0, ge=0, common=True
    )
    top_p: float = about("Sample from the likeliest tokens that hold this much probability.", 1.0, gt=0, le=1)
    top_k: int = about("Sample from this many of the likeliest tokens. 0 means all.", 0, ge=0)
    logit_penalty: float = about(
        "Subtract this from the logits of the --markers, such as 'wait'.", 0.0, ge=0, le=100
    )

    @model_validator(mode="after")
    def _has_a_file(self) -> Self:
        if self.out is None and not self.dry_run:
            raise ValueError("Give --out: where to write the results.")
        return self


class EvalSet(ProblemSetSettings):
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
    heading = "Evaluation"
    eval_data: Annotated[list[EvalSet], Several] = about(
        "Problems to evaluate on, as --data takes them, in place of a held-out split.",
        [],
        on_change="content",
        metavar="[NAME=]DATA",
    )
    no_eval: bool = about("Hold nothing out and do not evaluate.", False)
    include_trained: bool = about(_INCLUDE_TRAINED, False, on_change="content")
    eval_every: int | None = about(
        "Evaluate every N steps, as well as before and after.", ge=1, on_change="allow"
    )
    eval_limit: int | None = about(
        "Problems in each set. Default: all of --eval-data, or else a tenth of "
        "--data up to 64, or 64 of --task.",
        ge=1,
    )
    eval_samples: int = about("Samples for each problem.", 8, ge=1, le=1_000_000)
    eval_greedy: bool = about(
        "Also give the accuracy at temperature 0, before and after.", False, on_change="allow"
    )
    drift_prompts: str | Path | None = about(
        "Unrelated prompts, on which to measure how far the model moves, or `none`. Default: 16 everyday ones.",
        on_change="allow",
        metavar="FILE",
    )
    eval_max_new_tokens: int | None = about(
        "The length limit in evaluations. Default: --max-new-tokens.", ge=1, le=1_000_000
    )
    eval_temperature: float | None = about(
        "The temperature in evaluations, which may be 0. Default: --temperature.", ge=0
    )
    eval_top_p: float = about(
        "Sample from the likeliest tokens that hold this much probability.", 1.0, gt=0, le=1
    )
    eval_top_k: int = about("Sample from this many of the likeliest tokens. 0 means all.", 0, ge=0)
    eval_logit_penalty: float = about(
        "Subtract this from the logits of the --markers, such as 'wait'.", 0.0, ge=0, le=100
    )


class SelectionSettings(Settings):
    heading = "Choosing the model"
    metric_for_best_model: str | None = about(
        "Keep the evaluated step that is highest on this: pass@K, reward or true_accuracy, or SET/pass@K for one set.",
        metavar="MEASURE",
        keep_stored=True,
    )
    early_stopping_patience: int | None = about(
        "Stop after this many evaluations without a new best. Without --metric-for-best-model, pass@1 decides.",
        ge=1,
        on_change="allow",
    )
    max_accuracy_loss: float | None = about(
        "Keep the evaluated step with the fewest tokens whose pass@1 fell by at most this many points.",
        ge=0,
        le=100,
    )


def _layer_names(given: list[str]) -> list[str]:
    names = [name for each in given for name in each.replace(",", " ").split()]
    return [] if names == ["all-linear"] else names  # That is peft's word for the default.


def _rate(given: Any, read: Callable[[Any], Any]) -> Any:
    with suppress(ValidationError):
        if (rate := read(given.lower() if isinstance(given, str) else given)) == "auto" or rate >= 0:
            return rate
    raise ValueError(f"--lr cannot be {given!r}. Give a number that is not negative, or auto.")


class OptimiserSettings(Settings):
    heading = "Optimiser"
    lr: Annotated[float | Literal["auto"], WrapValidator(_rate)] = about(
        "Learning rate, or auto to steer it. A task or recipe may have its own, and a LoRA takes ten times that.",
        1e-6,
        common=True,
    )
    optim: Annotated[Literal["adamw", "adafactor"], Name] = about(
        "adamw, or adafactor, which needs 8 bytes less for each trained weight.", "adamw"
    )
    warmup_steps: int = about("Steps over which the learning rate rises.", 0, ge=0)
    warmup_ratio: float | None = about("The same, as a share of the steps.", ge=0, le=1)
    schedule: Literal["constant", "linear", "cosine"] = about(
        "The learning rate after the warm-up: constant, linear or cosine.", "constant"
    )
    average_weights: bool = about(
        "The model is an average of the latest steps' weights, which does much of a decaying schedule's work.",
        False,
    )
    max_grad_norm: float = about("Gradients are scaled down to this norm. 0 never scales.", 1.0, ge=0)
    weight_decay: float = about("Weight decay, apart from the gradient as in AdamW.", 0.0, ge=0)
    adam_beta2: float = about(
        "AdamW's β2, unless the recipe has its own.", 0.999, ge=0, lt=1, keep_stored=True
    )
    lora_rank: int = about(
        "Train a LoRA adapter of this rank. 0 trains all weights.", 0, ge=0, le=4096, common=True
    )
    lora_alpha: int | float | None = about("LoRA's alpha. Default: twice the rank.", gt=0)
    lora_target_modules: Annotated[list[str], Several, AfterValidator(_layer_names)] = about(
        "The linear layers that LoRA adapts, such as q_proj v_proj. Default: all but the output layer.",
        [],
        metavar="NAME",
    )
    minibatches: int = about("Optimiser steps that one batch of rollouts is split over.", 1, ge=1)
    passes: int = about("Times that one batch of rollouts is trained on.", 1, ge=1)
    batch_tokens: int | None = about(
        "Tokens in a forward pass. Default: on a CPU 512, or 1280 in bfloat16. On a GPU as many as fit, up to 8192.",
        ge=1,
        on_change="rounding",
    )
    activation_checkpointing: bool | None = about(
        "Recompute activations, to save memory. Default: where a GPU needs that.", on_change="allow"
    )
    sketch: bool = about("Record a sketch of each step's gradient, for `offleash trace`.", False)


class TrainSettings(
    RecipeSettings,
    HardProblemSettings,
    ScaleSettings,
    SelectionSettings,
    HeldOutSettings,
    OptimiserSettings,
    _SamplesAModel,
):
    """The settings that every run has. The registry adds those of the methods."""

    heading = "Training"
    out: Path | None = about(
        "The run's folder, which is resumed. Default: in runs/.",
        on_change="allow",
        common=True,
        metavar="RUN",
    )
    minutes: float | None = about(
        "End within about so many minutes. The run can resume.",
        gt=0,
        on_change="allow",
        common=True,
    )
    probe: bool = about(
        "With --dry-run, let auto sample the model, and show what it chooses.", False, on_change="allow"
    )
    sft_lr_factor: float = about("The learning rate of --sft-steps, as a multiple of --lr.", 20.0, ge=0)
    temperature: float = about("The sampling temperature, which the loss uses too.", 1.0, gt=0)
    verifier_weight: float = about(
        "Weight of the verifier's score in the reward. At 0 it only measures, and --reward alone is trained on.",
        1.0,
        ge=0,
    )
    multi_objective_aggregation: Annotated[Literal["sum-then-normalize", "normalize-then-sum"], Name] = about(
        "sum-then-normalize, or normalize-then-sum to standardise each reward within its group first.",
        "sum-then-normalize",
        metavar="ORDER",
    )
    kl_in_reward: float = about(
        "Take this times each whole reply's KL to the starting model from its reward.", 0.0, ge=0
    )
    mask_truncated_completions: bool = about("Do not train on rollouts that hit the length limit.", False)
    epochs: float | None = about(
        "In place of --steps: as many steps as draw each problem this many times.",
        gt=0,
        le=1e6,
        on_change="allow",
    )
    function_timeout: float = about(_FUNCTION_TIMEOUT, FUNCTION_TIMEOUT, ge=0, on_change="allow")
    no_task_defaults: bool = about(_NO_TASK_DEFAULTS, False, on_change="allow")
    regrade: bool = about(
        "Resume a run although a corrected built-in verifier scores its rollouts otherwise.",
        False,
        on_change="allow",
    )
    save_every: int | None = about(
        "Steps between checkpoints. Default: every five minutes.", ge=1, on_change="allow"
    )
    keep_checkpoints: int = about(
        "How many of the newest checkpoints to keep. 0 keeps all.", 2, ge=0, on_change="allow"
    )
    log_completions_every: int = about(
        "Steps between showing a prompt with its best and worst reply. 0 never does.",
        10,
        ge=0,
        on_change="allow",
    )
    log_to: Annotated[list[Literal["tensorboard", "wandb"]], Several] = about(
        "Also send the metrics to tensorboard or wandb.", [], on_change="allow", metavar="TRACKER"
    )

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.probe and not self.dry_run:
            raise ValueError("--probe is for --dry-run. A run of auto probes anyway, so leave it out.")
        if self.overlap and not self.uses_servers:
            raise ValueError("--overlap needs another process to sample. Add --server or --vllm.")
        if self.lora_target_modules and not self.lora_rank:
            raise ValueError("--lora-target-modules is for a new adapter. Add --lora-rank, or leave it out.")
        if self.optim == "adafactor" and self.sharded:
            raise ValueError("Adafactor cannot average over sharded weights. Leave out --optim or --sharded.")
        return self
