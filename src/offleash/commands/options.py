"""These are the keyword arguments of `train`, `evaluate` and `trace`. None stands for an option's default.

`make options` generates this file from the settings, so do not edit it.
"""

from collections.abc import Callable, Mapping, Sequence
from datetime import date
from os import PathLike
from typing import Any, Literal, TypedDict


class TrainOptions(TypedDict, total=False):
    activation_checkpointing: bool | None
    adam_beta2: float | None
    adaptive_sampling: bool | None
    adaptive_subset: int | None
    answer_column: str | None
    average_weights: bool | None
    batch_tokens: int | None
    cache_gb: float | None
    clip_high: float | None
    clip_low: float | None
    cosine_every: int | None
    data: Any
    demonstration_column: str | None
    demonstrations: Any
    device: str | None
    discriminator: str | None
    discriminator_adds: bool | None
    discriminator_batch: int | None
    discriminator_gate: float | None
    discriminator_lr: float | None
    discriminator_steps: int | None
    discriminator_warmup: int | None
    distill_weight: float | None
    distillation_topk: int | None
    distinct: bool | None
    drift_prompts: str | str | PathLike[str] | None
    early_stopping_patience: int | None
    env: Any
    env_workers: int | None
    epochs: float | None
    eval_data: Any
    eval_every: int | None
    eval_greedy: bool | None
    eval_limit: int | None
    eval_logit_penalty: float | None
    eval_max_new_tokens: int | None
    eval_samples: int | None
    eval_temperature: float | None
    eval_top_k: int | None
    eval_top_p: float | None
    explorer_lr_factor: float | None
    explorer_share: float | None
    explorers: int | None
    features: str | Callable[..., Any] | None
    filter_rule: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None
    finetune_batch: int | None
    finetune_epochs: int | None
    finetune_limit: int | None
    finetune_lr_factor: float | None
    function_timeout: float | None
    group_size: int | None
    hints: bool | None
    importance_cap: float | None
    include_trained: bool | None
    instruction: str | None
    json_schema: str | PathLike[str] | Mapping[str, Any] | None
    judge: Any
    judge_model: str | None
    judge_retries: int | None
    judge_timeout: float | None
    keep_checkpoints: int | None
    kl: float | None
    kl_in_reward: float | None
    labels: str | Sequence[str] | None
    load_in_4bit: bool | None
    log_completions_every: int | None
    log_to: Literal["tensorboard", "wandb"] | Sequence[Literal["tensorboard", "wandb"]] | None
    lora_alpha: int | float | None
    lora_rank: int | None
    lora_target_modules: str | Sequence[str] | None
    lr: float | Literal["auto"] | None
    markers: Any
    mask_truncated_completions: bool | None
    max_accuracy_loss: float | None
    max_grad_norm: float | None
    max_logprob_gap: float | None
    max_new_tokens: int | None
    max_observation_tokens: int | None
    max_privileged_tokens: int | None
    max_prompt_tokens: int | None
    max_turns: int | None
    metric_for_best_model: str | None
    minibatches: int | None
    minutes: float | None
    model: Any
    multi_objective_aggregation: Literal["sum-then-normalize", "normalize-then-sum"] | None
    no_eval: bool | None
    no_filter: bool | None
    no_task_defaults: bool | None
    novelty: Literal["rnd", "knn", "elliptical"] | None
    novelty_weight: float | Sequence[float] | None
    optim: Literal["adamw", "adafactor"] | None
    out: str | PathLike[str] | None
    overlap: bool | None
    passes: int | None
    pattern: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None
    precision: Literal["float32", "bfloat16", "float16"] | Literal["fp32", "bf16"] | None
    privileged: str | Sequence[str] | None
    probe: bool | None
    prompt_column: str | None
    prompt_template: str | None
    prompts_per_step: int | None
    queue_size: int | None
    raw_prompts: bool | None
    recovery: Literal["gspo", "opd"] | None
    recovery_penalty: float | None
    regrade: bool | None
    reservoir_size: int | None
    revision: str | None
    reward: Any
    rounds: int | None
    sampling_share: float | None
    sandbox_gb: float | None
    sandbox_seconds: float | None
    save_every: int | None
    schedule: Literal["constant", "linear", "cosine"] | None
    seed: int | None
    server: str | Sequence[str] | None
    server_folder: str | PathLike[str] | None
    server_retries: int | None
    server_timeout: float | None
    sft_lr_factor: float | None
    sft_steps: int | None
    sharded: bool | None
    sign_from_reward: bool | None
    sketch: bool | None
    steps: int | None
    stop: str | Sequence[str] | None
    stop_token: str | Sequence[str] | None
    student_recipe: str | Callable[..., Any] | None
    summariser: Any
    system_prompt: str | None
    task: str | None
    task_option: Mapping[str, Any] | None
    task_size: int | None
    teacher: Any
    teacher_kl: float | None
    teacher_update_rate: float | None
    temperature: float | None
    template_date: str | date | None
    template_option: Mapping[str, Any] | None
    tool: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None
    torch_compile: bool | None
    true_check: str | Callable[..., Any] | None
    unlikelihood: float | None
    unsafe_no_sandbox: bool | None
    verifier: Any
    verifier_threshold: float | None
    verifier_weight: float | None
    vllm: bool | None
    vllm_option: Mapping[str, Any] | None
    vllm_python: str | None
    warmup_ratio: float | None
    warmup_steps: int | None
    weight_decay: float | None


class EvalOptions(TypedDict, total=False):
    answer_column: str | None
    cache_gb: float | None
    data: Any
    demonstration_column: str | None
    device: str | None
    env: Any
    env_workers: int | None
    function_timeout: float | None
    html: str | PathLike[str] | None
    include_trained: bool | None
    instruction: str | None
    json_schema: str | PathLike[str] | Mapping[str, Any] | None
    judge: Any
    judge_model: str | None
    judge_retries: int | None
    judge_timeout: float | None
    labels: str | Sequence[str] | None
    limit: int | None
    load_in_4bit: bool | None
    logit_penalty: float | None
    markers: Any
    max_new_tokens: int | None
    max_observation_tokens: int | None
    max_prompt_tokens: int | None
    max_turns: int | None
    model: Any
    no_run_settings: bool | None
    no_task_defaults: bool | None
    out: str | PathLike[str] | None
    precision: Literal["float32", "bfloat16", "float16"] | Literal["fp32", "bf16"] | None
    prompt_column: str | None
    prompt_template: str | None
    raw_prompts: bool | None
    revision: str | None
    samples: int | None
    sandbox_gb: float | None
    sandbox_seconds: float | None
    seed: int | None
    server: str | Sequence[str] | None
    server_retries: int | None
    server_timeout: float | None
    stop: str | Sequence[str] | None
    stop_token: str | Sequence[str] | None
    system_prompt: str | None
    task: str | None
    task_option: Mapping[str, Any] | None
    task_size: int | None
    temperature: float | None
    template_date: str | date | None
    template_option: Mapping[str, Any] | None
    tool: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None
    top_k: int | None
    top_p: float | None
    torch_compile: bool | None
    true_check: str | Callable[..., Any] | None
    unsafe_no_sandbox: bool | None
    verifier: Any
    verifier_threshold: float | None
    vllm: bool | None
    vllm_option: Mapping[str, Any] | None
    vllm_python: str | None


class TraceOptions(TypedDict, total=False):
    behavior: str | Callable[..., Any] | None
    buckets: int | None
    causal: bool | None
    causal_control: Literal["fluency", "advantage", "match", "advantage-match"] | Sequence[Literal["fluency", "advantage", "match", "advantage-match"]] | None
    device: str | None
    estimator: str | Callable[..., Any] | None
    form: Literal["plain", "centred", "weighted"] | None
    html: str | PathLike[str] | None
    leave_out: int | None
    max_new_tokens: int | None
    model: Any
    probes: Any
    prompt_column: str | None
    prompt_template: str | None
    samples: int | None
    seed: int | None
    target: Literal["constructed", "in-context", "minimal-pair", "contrast"] | None
    truth: str | Callable[..., Any] | None
