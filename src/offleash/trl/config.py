"""TRL's settings: which are followed, which cannot change the result, and which are refused."""

import math
import re
from dataclasses import dataclass, field, fields, make_dataclass
from typing import TYPE_CHECKING, Any

import torch
from transformers import TrainingArguments

from offleash.engine.devices import choose_device
from offleash.errors import OffleashError
from offleash.processes import local_rank, process_count, process_rank
from offleash.settings.other_names import our_name

_CHOICES = {
    "loss_type": ("dapo", "grpo", "dr_grpo", "bnpo", "cispo", "luspo"),
    "scale_rewards": ("group", "batch", "none", True, False),
    "importance_sampling_level": ("token", "sequence"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
    "lr_scheduler_type": ("linear", "cosine", "constant", "constant_with_warmup"),
    "optim": ("adamw_torch", "adamw_torch_fused"),
}
# Any other setting must keep its default, so one that a later transformers adds is refused too.
_FOLLOWED = re.compile(
    "output_dir|seed|use_cpu|bf16|fp16|model_init_kwargs|trust_remote_code|disable_dropout|router_aux_loss_coef"
    "|per_device_train_batch_size|gradient_accumulation_steps|generation_batch_size|steps_per_generation"
    "|num_(train_epochs|iterations|generations|generations_eval)|max_steps|shuffle_dataset|temperature"
    "|max_(completion_length|tool_calling_iterations|grad_norm)|chat_template_kwargs|reward_weights"
    "|learning_rate|warmup_steps|weight_decay|adam_beta2|beta|epsilon|epsilon_high|use_bias_correction_kl"
    "|mask_truncated_completions|(activation|gradient)_checkpointing|metric_for_best_model|greater_is_better"
    "|resume_from_checkpoint"
)
# These concern logs, speed or memory, or else belong to a feature whose own switch is refused.
_UNUSED = re.findall(
    r"\w+",
    """num_completions_to_print log_unique_prompts log_multimodal pad_to_multiple_of cache_implementation
    ds3_gather_for_generation use_transformers_paged use_transformers_continuous_batching
    transformers_continuous_batching_config ref_model_mixup_alpha ref_model_sync_steps entropy_coef_min
    entropy_coef_max entropy_coef_delta entropy_target sapo_temperature_neg sapo_temperature_pos vespo_k_pos
    vespo_k_neg vespo_lambda_pos vespo_lambda_neg vllm_mode vllm_model_impl vllm_enable_sleep_mode
    vllm_structured_outputs_regex vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout
    vllm_group_port vllm_gpu_memory_utilization vllm_max_model_length vllm_tensor_parallel_size
    vllm_importance_sampling_correction vllm_importance_sampling_mode vllm_importance_sampling_cap
    vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min""",
)
_HARMLESS = re.compile(
    "(logging|eval|save|do|hub|trackio|dataloader|ddp|torch|include)_.*|log_(level.*|on_each_node|completions)"
    "|.*(checkpointing_kwargs|_full_eval|liger_kernel.*)|tf32|use_cache|report_to|run_name|project|disable_tqdm"
    "|skip_memory_metrics|per_device_eval_batch_size|prediction_loss_only|remove_unused_columns|label_names"
    f"|data_seed|local_rank|average_tokens_across_devices|{'|'.join(_UNUSED)}"
)

if TYPE_CHECKING:
    _WithUnused = TrainingArguments
    _Options = dict[str, Any] | None
else:  # A command line gives a dict as JSON text, and an unused setting with a value or without.
    _Options = dict[str, Any] | str | None
    _fields = [(name, str | None, field(default=None, metadata={"nargs": "?"})) for name in _UNUSED]
    _WithUnused = make_dataclass("_WithUnused", _fields, bases=(TrainingArguments,))


@dataclass
class GRPOConfig(_WithUnused):
    """The settings of TRL 1.20's `GRPOConfig`, with its defaults.

    The trainer refuses, by name, any that would change the result in a way that Offleash lacks.

    Example:
        args = GRPOConfig("runs/short", max_steps=50, loss_type="dr_grpo", scale_rewards="none")
    """

    learning_rate: float = 1e-6
    logging_steps: float = 10
    bf16: bool | None = None  # type: ignore[assignment]
    model_init_kwargs: _Options = None
    trust_remote_code: bool = False
    disable_dropout: bool = False
    router_aux_loss_coef: float | None = None
    shuffle_dataset: bool = True
    num_generations: int = 8
    num_generations_eval: int | None = None
    generation_batch_size: int | None = None
    steps_per_generation: int | None = None
    num_iterations: int = 1
    max_completion_length: int = 512
    max_tool_calling_iterations: int | None = None
    temperature: float = 1.0
    chat_template_kwargs: _Options = None
    reward_weights: list[float] | None = None
    multi_objective_aggregation: str = "sum_then_normalize"
    scale_rewards: str = "group"
    loss_type: str = "dapo"
    importance_sampling_level: str = "token"
    epsilon: float = 0.2
    epsilon_high: float | None = None
    beta: float = 0.0
    use_bias_correction_kl: bool = True
    mask_truncated_completions: bool = False
    log_completions: bool = False

    # These are refused unless they keep their defaults.
    top_p: float = 1.0
    top_k: int = 0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    generation_kwargs: _Options = None
    use_vllm: bool = False
    cast_lm_head_to_fp32: bool = False
    delta: float | None = None
    sync_ref_model: bool = False
    top_entropy_quantile: float = 1.0
    entropy_coef: float = 0.0
    use_adaptive_entropy: bool = False
    off_policy_mask_threshold: float | None = None
    log_completions_hub_repo: str | None = None

    _VALID_DICT_FIELDS = [  # noqa: RUF012
        *TrainingArguments._VALID_DICT_FIELDS,
        *("model_init_kwargs", "chat_template_kwargs", "generation_kwargs"),
    ]

    def __post_init__(self) -> None:
        try:
            TrainingArguments.__post_init__(self)
        except ValueError as error:
            raise OffleashError(f"GRPOConfig: {error}") from None
        at_once = self.per_device_train_batch_size * self.world_size
        if self.generation_batch_size and self.steps_per_generation:
            raise OffleashError("generation_batch_size and steps_per_generation say the same. Give one.")
        if at_once < 1 or (self.generation_batch_size or 0) % at_once:
            raise OffleashError(
                "Give a positive per_device_train_batch_size which, times the number of processes, divides any "
                "generation_batch_size."
            )
        self.generation_batch_size = self.generation_batch_size or at_once * (
            self.steps_per_generation or self.gradient_accumulation_steps
        )
        self.steps_per_generation = self.generation_batch_size // at_once

    # Offleash places the processes itself, so accelerate must not.
    @property
    def device(self) -> torch.device:
        return choose_device("cpu" if self.use_cpu else "auto")

    @property
    def world_size(self) -> int:
        return process_count()

    @property
    def process_index(self) -> int:
        return process_rank()

    @property
    def local_process_index(self) -> int:
        return local_rank()


def check_settings(args: GRPOConfig) -> None:
    if not isinstance(args, GRPOConfig):
        raise OffleashError("`args` is not our GRPOConfig. Import that from offleash.trl too.")
    usual = GRPOConfig(use_cpu=True)
    for name in (each.name for each in fields(GRPOConfig)):
        value = getattr(args, name)
        shown = f"{name}={getattr(value, 'value', value)!r}"
        if name in _CHOICES:
            if value not in _CHOICES[name]:
                raise OffleashError(
                    f"Offleash lacks {shown}. Choose from {', '.join(map(str, _CHOICES[name]))}."
                )
        elif not (_FOLLOWED.fullmatch(name) or _HARMLESS.fullmatch(name)) and value != getattr(usual, name):
            hint = f" Outside this trainer, see {ours}." if (ours := our_name(name)) else ""
            raise OffleashError(f"offleash.trl lacks {shown}. Leave it out.{hint}")
    if args.loss_type == "cispo" and args.importance_sampling_level == "sequence":
        raise OffleashError("With cispo, Offleash lacks importance_sampling_level='sequence'. Leave it out.")


@dataclass(frozen=True)
class Batches:
    """TRL counts optimiser steps, and Offleash counts generation batches, each of which has `steps` of them."""

    prompts: int
    steps: int
    per_epoch: int
    total: int

    @classmethod
    def of(cls, args: GRPOConfig, rows: int) -> "Batches":
        size, micro_steps = args.generation_batch_size or 0, args.steps_per_generation or 0
        if args.num_generations < 2 or size % args.num_generations:
            raise OffleashError(
                f"Give a num_generations of 2 or more that divides the generation batch of {size}."
            )
        if min(args.gradient_accumulation_steps, args.num_iterations) < 1:
            raise OffleashError("Give a gradient_accumulation_steps and a num_iterations of 1 or more.")
        if micro_steps % args.gradient_accumulation_steps:
            raise OffleashError(
                f"An optimiser step takes one generation batch here, or a part of it. Make steps_per_generation "
                f"({micro_steps}) a multiple of gradient_accumulation_steps, or leave it and generation_batch_size out."
            )
        prompts, minibatches = size // args.num_generations, micro_steps // args.gradient_accumulation_steps
        if rows < prompts:
            raise OffleashError(
                f"A generation batch takes {prompts} prompts, and train_dataset has {rows} to train on. Add rows, "
                "or lower per_device_train_batch_size."
            )
        steps, per_epoch = minibatches * args.num_iterations, rows // prompts
        total = (
            args.max_steps if args.max_steps >= 0 else math.ceil(args.num_train_epochs * per_epoch * steps)
        )
        if total < 1 or total % steps:
            raise OffleashError(
                f"A run cannot end after {total} optimiser steps, since each generation batch has {steps}. "
                f"Give max_steps={(max(total, 0) // steps + 1) * steps}."
            )
        return cls(prompts, steps, per_epoch, total // steps)

    def every(self, strategy: str, steps: int) -> int | None:
        """Return the generation batches between two events, or None if there are no such events."""
        return {"steps": math.ceil(steps / self.steps) or None, "epoch": self.per_epoch}.get(strategy)
