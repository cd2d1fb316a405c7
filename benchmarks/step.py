"""One GRPO step in Offleash and in TRL's GRPOTrainer, side by side: `make benchmark`.

Both train the same float32 weights on 4 prompts of 80 tokens × 8 samples × 128 new tokens, without a KL term.
On CUDA both compute in bfloat16, and memory is the GPU's.
The model's stop token is swapped for one that it does not write, and rewards alternate within each group,
so both sample and train on exactly the same number of tokens. Each arm runs in a process of its own, and
its first step, which allocates the optimiser's state, is not timed.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
PROMPTS, PROMPT_TOKENS, GROUP, NEW_TOKENS = 4, 80, 8, 128
UNWRITTEN_TOKEN = "<empty_output>"

OUR_ARMS: dict[str, dict[str, Any]] = {"offleash": {}, "offleash-256": {"batch_tokens": 256}}
TRL_ARMS: dict[str, dict[str, Any]] = {
    **{f"trl-{rows}": {"rows": rows} for rows in (2, 4, 8, 16)},
    "trl-4-continuous": {"rows": 4, "use_transformers_continuous_batching": True},
}


def alternating(completion_ids: list[list[int]], **_: Any) -> list[float]:
    if len(completion_ids) == PROMPTS * GROUP:
        assert {len(ids) for ids in completion_ids} == {NEW_TOKENS}, "the arms must do equal work"
    return [float(index % 2) for index in range(len(completion_ids))]


def prepare(folder: Path, size: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODELS[size], eos_token=UNWRITTEN_TOKEN)
    tokenizer.chat_template = None
    model = AutoModelForCausalLM.from_pretrained(MODELS[size], dtype=torch.float32)
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    stories = [
        f"Farm {index} sells eggs. " + "Each day it sells more than before. " * 20 for index in range(PROMPTS)
    ]
    prompts = [tokenizer.decode(tokenizer.encode(story)[:PROMPT_TOKENS]) for story in stories]
    assert {len(tokenizer.encode(prompt)) for prompt in prompts} == {PROMPT_TOKENS}
    (folder / "prompts.json").write_text(json.dumps([{"prompt": prompt} for prompt in prompts]))


def run_offleash(folder: Path, device: str, steps: int, step_ends: list[float], **options: Any) -> None:
    import offleash

    offleash.train(
        "grpo",
        model=folder / "model",
        data=folder / "prompts.json",
        out=tempfile.mkdtemp(dir=folder),
        device=device,
        precision="bfloat16" if device == "cuda" else "float32",
        reward=alternating,
        raw_prompts=True,
        no_eval=True,
        kl=0,
        steps=steps + 1,
        save_every=steps + 1,
        prompts_per_step=PROMPTS,
        group_size=GROUP,
        max_new_tokens=NEW_TOKENS,
        callbacks=[stop_after(steps, step_ends)],
        **options,
    )


def run_trl(folder: Path, device: str, steps: int, step_ends: list[float], rows: int, **options: Any) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Timer(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            stop_after(steps, step_ends)(None)

    config = GRPOConfig(
        output_dir=tempfile.mkdtemp(dir=folder),
        use_cpu=device == "cpu",
        bf16=device == "cuda",
        model_init_kwargs={"dtype": "float32"},
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=PROMPTS * GROUP // rows,
        num_generations=GROUP,
        max_completion_length=NEW_TOKENS,
        beta=0.0,
        loss_type="grpo",
        max_steps=steps + 1,
        optim="adamw_torch_fused",
        save_strategy="no",
        report_to="none",
        gradient_checkpointing=False,
        **options,
    )
    data = Dataset.from_list(json.loads((folder / "prompts.json").read_text()))
    GRPOTrainer(str(folder / "model"), alternating, config, data, callbacks=[Timer()]).train()


def stop_after(steps: int, step_ends: list[float]) -> Any:
    import torch

    def on_step(_: object) -> None:
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        step_ends.append(time.perf_counter())
        if len(step_ends) == steps:
            raise SystemExit

    return on_step


def run_arm(arm: str, folder: Path, device: str, steps: int) -> None:
    import torch

    step_ends: list[float] = []
    try:
        if arm in OUR_ARMS:
            run_offleash(folder, device, steps, step_ends, **OUR_ARMS[arm])
        else:
            run_trl(folder, device, steps, step_ends, **TRL_ARMS[arm])
    except SystemExit:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        if device == "cuda":
            peak = torch.cuda.max_memory_allocated()
        seconds = [end - start for start, end in pairwise(step_ends)]
        (folder / f"{arm}.json").write_text(json.dumps({"seconds": seconds, "gigabytes": peak / 1e9}))


def compare(arms: list[str], trl_python: str, device: str, size: str, steps: int) -> None:
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for arm in ("prepare", *arms):
            python = trl_python if arm in TRL_ARMS else sys.executable
            command = [python, __file__, "--run", arm, "--folder", folder, "--steps", str(steps)]
            if subprocess.run([*command, "--device", device, "--size", size], stdout=sys.stderr).returncode:
                print(f"{arm} failed")
            elif arm != "prepare":
                results[arm] = json.loads((Path(folder) / f"{arm}.json").read_text())
    ours = results["offleash"]
    print(
        "| Arm | Step, s | Each step | Peak memory, GB | Offleash's speed-up | Offleash's share of memory |"
    )
    print("|---|---|---|---|---|---|")
    for arm, result in results.items():
        seconds, memory = statistics.median(result["seconds"]), result["gigabytes"]
        each = ", ".join(f"{value:.1f}" for value in result["seconds"])
        ratios = f"{seconds / statistics.median(ours['seconds']):.2f}× | {ours['gigabytes'] / memory:.0%}"
        print(f"| {arm} | {seconds:.1f} | {each} | {memory:.2f} | {ratios} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", default=sys.executable, help="A Python that has TRL.")
    parser.add_argument(
        "--arms", nargs="*", default=list(TRL_ARMS), choices=TRL_ARMS, help="TRL's, by rows a pass."
    )
    parser.add_argument(
        "--steps", type=int, default=2, help="Steps for each arm, the untimed first included."
    )
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--size", default="135M", choices=MODELS, help="Of SmolLM2.")
    parser.add_argument("--run", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.run == "prepare":
        prepare(given.folder, given.size)
    elif given.run:
        run_arm(given.run, given.folder, given.device, given.steps)
    else:
        compare([*OUR_ARMS, *given.arms], given.trl_python, given.device, given.size, given.steps)
