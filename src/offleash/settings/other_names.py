"""Our names for the settings of TRL, peft and verl, so that an error can suggest them."""

import re

_OURS = {
    "--kl": "beta kl_loss_coef use_kl_loss",
    "--kl-in-reward": "use_kl_in_reward kl_coef",
    "--lr": "learning_rate optim.lr",
    "--steps": "max_steps total_training_steps",
    "--epochs": "num_train_epochs total_epochs",
    "--warmup-steps": "lr_warmup_steps",
    "--warmup-ratio": "lr_warmup_steps_ratio",
    "--schedule": "lr_scheduler_type warmup_style",
    "--max-grad-norm": "grad_clip",
    "--optim": "optimizer optimiser",
    "--group-size": "num_generations rollout.n",
    "--prompts-per-step": "generation_batch_size train_batch_size",
    "--minibatches": "steps_per_generation ppo_mini_batch_size",
    "--passes": "num_iterations ppo_epochs",
    "--batch-tokens": "per_device_train_batch_size gradient_accumulation_steps ppo_micro_batch_size_per_gpu "
    "ppo_max_token_len_per_gpu",
    "--max-new-tokens": "max_completion_length max_response_length response_length",
    "--max-prompt-tokens": "max_prompt_length",
    "--clip-low": "epsilon clip_ratio clip_ratio_low",
    "--clip-high": "epsilon_high clip_ratio_high",
    "--model": "model_name_or_path model.path",
    "--revision": "model_revision",
    "--data": "train_dataset dataset_name train_files",
    "--eval-data": "eval_dataset val_files",
    "--out": "output_dir default_local_dir resume_from_checkpoint",
    "--verifier or --reward": "reward_funcs custom_reward_function.path",
    "--reward FILE.py:FUNCTION=WEIGHT": "reward_weights",
    "--template-option": "chat_template_kwargs apply_chat_template_kwargs",
    "--stop": "stop_strings",
    "--max-turns": "max_tool_calling_iterations max_assistant_turns",
    "--tool": "tools",
    "--lora-rank": "peft_config use_peft lora_r",
    "--lora-target-modules": "target_modules",
    "--activation-checkpointing": "gradient_checkpointing enable_gradient_checkpointing",
    "--precision": "bf16 fp16 dtype",
    "--device": "use_cpu",
    "--vllm or --server": "use_vllm vllm_mode rollout.name",
    "--server": "vllm_server_base_url vllm_server_host vllm_server_port",
    "--vllm-option": "vllm_gpu_memory_utilization vllm_tensor_parallel_size gpu_memory_utilization",
    "--importance-cap": "vllm_importance_sampling_cap vllm_importance_sampling_clip_max",
    "--sharded": "fsdp deepspeed",
    "--save-every": "save_steps save_freq",
    "--keep-checkpoints": "save_total_limit max_actor_ckpt_to_keep",
    "--eval-every": "eval_steps test_freq",
    "--eval-samples": "num_generations_eval val_kwargs.n",
    "--eval-top-p, since training samples from the whole vocabulary": "top_p",
    "--eval-top-k, since training samples from the whole vocabulary": "top_k",
    "--metric-for-best-model": "load_best_model_at_end",
    "--log-to": "report_to logger",
    "--log-completions-every": "log_completions num_completions_to_print log_val_generations",
    "the recipe, such as grpo, dr-grpo, dapo-loss or gspo": "loss_type scale_rewards importance_sampling_level "
    "loss_agg_mode adv_estimator loss_mode",
    "offleash export --push-to-hub": "push_to_hub hub_model_id",
}
_BY_THEIR_NAME = {theirs: ours for ours, names in _OURS.items() for theirs in names.split()}


def our_name(typed: str) -> str | None:
    """Return our flag for a name such as `--beta`, `num_generations` or `actor_rollout_ref.rollout.n=8`."""
    path = re.sub(r"^[-+]+|=.*", "", typed.lower(), flags=re.DOTALL).replace("-", "_").split(".")
    return _BY_THEIR_NAME.get(".".join(path[-2:])) or _BY_THEIR_NAME.get(path[-1])
