"""TRL's side of the race: its GRPO with the loss of `offleash train grpo --kl 0`, at its fastest on a CPU.

It takes the flags that same_minutes.py gives to `offleash train`, and finishes the step in which its minutes end.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import real_tasks


def train(given: argparse.Namespace) -> None:
    deadline = time.monotonic() + 60 * given.minutes
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Clock(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_training_stop = time.monotonic() > deadline

    rows = list(map(json.loads, given.data.read_text(encoding="utf-8").splitlines()))
    if not given.raw_prompts:
        rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(given.model, padding_side="left")
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, *tokenizer.encode(given.stop_token)]
    replies = given.prompts_per_step * given.group_size
    micro_batch = min(given.micro_batch, replies)
    config = GRPOConfig(
        output_dir=str(given.out),
        seed=given.seed,
        loss_type="grpo",
        beta=0.0,
        learning_rate=given.lr,
        lr_scheduler_type="constant",
        max_steps=10**6,
        num_generations=given.group_size,
        max_completion_length=given.max_new_tokens,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=replies // micro_batch,
        use_cpu=True,
        bf16=given.precision == "bfloat16",
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    verifier = getattr(real_tasks, given.verifier.rpartition(":")[2])
    trainer = GRPOTrainer(
        model, verifier, config, Dataset.from_list(rows), processing_class=tokenizer, callbacks=[Clock()]
    )
    trainer.train()
    trainer.save_model(str(given.out))
    steps = (json.dumps(row) + "\n" for row in trainer.state.log_history if "reward" in row)
    (given.out / "metrics.jsonl").write_text("".join(steps), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    required = {"model": str, "data": Path, "verifier": str, "out": Path, "minutes": float, "lr": float}
    required |= dict.fromkeys(("seed", "prompts-per-step", "group-size", "max-new-tokens"), int)
    for name, kind in required.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    parser.add_argument("--raw-prompts", action="store_true")
    parser.add_argument("--stop-token", default="")
    parser.add_argument("--micro-batch", type=int, default=16)
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="bfloat16")
    train(parser.parse_args())
