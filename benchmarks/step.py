"""Time one GRPO step in Offleash and in TRL's GRPOTrainer, side by side: `make benchmark`.

Both train the same float32 weights without a KL term. Offleash computes in its default precision. TRL runs in float32
and, on a processor with units for it, in bfloat16 too. On CUDA it runs in bfloat16, and memory is the GPU's.
No reply stops early and rewards alternate within each group, so both sample and train on exactly as many tokens.
Each arm runs in a process of its own, and its first step, which allocates the optimiser's state, is not timed.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from statistics import median
from typing import Any

from floors import floors_for, this_processor
from rivals import (
    MODELS,
    PRECISIONS,
    add_offleash_flags,
    apart,
    checkout,
    peak_gigabytes,
    print_table,
    random_prompts,
    required,
    save_endless_model,
)


@dataclass(frozen=True)
class Work:
    prompts: int = 4
    prompt_tokens: int = 80
    group: int = 8
    new_tokens: int = 128
    lora_rank: int = 0


WORK = {"full": Work(), "lora": Work(lora_rank=16), "long-prompts": Work(2, 512, new_tokens=16)}
TRIAL = {"trial": Work(1, 8, new_tokens=4)}
"""This workload only shows that the benchmark runs."""
TRL_ARMS: dict[str, dict[str, Any]] = {
    **{f"trl-{rows}": {"rows": rows} for rows in (1, 2, 4, 8, 16)},
    "trl-4-continuous": {"rows": 4, "use_transformers_continuous_batching": True},
}


class Stopwatch:
    """A stopwatch times each step, and ends training after the last one, before anything is saved."""

    def __init__(self, steps: int, device: str) -> None:
        self._steps, self._device, self._ends = steps, device, list[float]()

    def lap(self, *_: Any, **__: Any) -> None:
        import torch

        if self._device == "cuda":
            torch.cuda.synchronize()
        self._ends.append(time.perf_counter())
        if len(self._ends) == self._steps:
            raise SystemExit

    def result(self) -> dict[str, Any]:
        import torch

        peak = torch.cuda.max_memory_allocated() / 1e9 if self._device == "cuda" else peak_gigabytes()
        return {"seconds": [end - start for start, end in pairwise(self._ends)], "gigabytes": peak}


def alternating_reward(work: Work) -> Callable[..., list[float]]:
    def alternating(completion_ids: list[list[int]], **_: Any) -> list[float]:
        if len(completion_ids) == work.prompts * work.group:
            assert {len(ids) for ids in completion_ids} == {work.new_tokens}, "the arms must do equal work"
        return [float(index % 2) for index in range(len(completion_ids))]

    return alternating


def problems_for(model: str, work: Work) -> list[dict[str, str]]:
    from transformers import AutoTokenizer

    prompts = random_prompts(AutoTokenizer.from_pretrained(model), work.prompts, work.prompt_tokens)
    return [{"prompt": prompt} for prompt in prompts]


def offleash_settings(model: str, work: Work) -> dict[str, Any]:
    return {
        "model": model,
        "data": problems_for(model, work),
        "reward": alternating_reward(work),
        "raw_prompts": True,
        "no_eval": True,
        "kl": 0,
        "lora_rank": work.lora_rank,
        "prompts_per_step": work.prompts,
        "group_size": work.group,
        "max_new_tokens": work.new_tokens,
    }


def run_offleash(
    model: str, sizes: dict[str, int], device: str, steps: int, precision: str | None
) -> dict[str, Any]:
    import offleash
    from offleash.processes import claim_process

    claim_process()  # The command line does this too.
    watch = Stopwatch(steps, device)
    with tempfile.TemporaryDirectory() as out:
        with suppress(SystemExit):
            offleash.train(
                "grpo",
                **offleash_settings(model, Work(**sizes)),
                out=out,
                device=device,
                precision=precision,
                save_every=steps + 1,  # The run is planned at its default length, which decides on compiling.
                callbacks=[watch.lap],
            )
        timed = (Path(out) / "metrics.jsonl").read_text().splitlines()[1:]
        used = json.loads((Path(out) / "config.json").read_text())["settings"]["precision"]
    return watch.result() | {
        "sampling": [json.loads(row)["sampling_time"] for row in timed],
        "precision": used,
    }


def run_trl(
    model: str, sizes: dict[str, int], device: str, steps: int, precision: str, rows: int, **options: Any
) -> dict[str, Any]:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    work, watch, timer = Work(**sizes), Stopwatch(steps, device), TrainerCallback()
    timer.on_step_end = watch.lap
    rank = work.lora_rank
    adapter = (
        LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        if rank
        else None
    )
    with tempfile.TemporaryDirectory() as out, suppress(SystemExit):
        config = GRPOConfig(
            output_dir=out,
            **trl_settings(device, precision),
            per_device_train_batch_size=rows,
            gradient_accumulation_steps=work.prompts * work.group // rows,
            num_generations=work.group,
            max_completion_length=work.new_tokens,
            max_steps=steps + 1,
            **options,
        )
        data = Dataset.from_list(problems_for(model, work))
        reward = alternating_reward(work)
        GRPOTrainer(model, reward, config, data, callbacks=[timer], peft_config=adapter).train()
    return watch.result() | {"precision": precision}


def trl_settings(device: str, precision: str = "float32") -> dict[str, Any]:
    """Return TRL's fastest settings that have the loss of `offleash train grpo --kl 0`."""
    return {
        "use_cpu": device == "cpu",
        "bf16": precision == "bfloat16",
        "model_init_kwargs": {"dtype": "float32"},
        "beta": 0.0,
        "loss_type": "grpo",
        "optim": "adamw_torch_fused",
        "save_strategy": "no",
        "report_to": "none",
        "gradient_checkpointing": False,
    }


def compare(model: str, work: Work, baseline: Path | None, given: argparse.Namespace) -> float:
    """Print the arms' table, and return the seconds of Offleash's step."""
    shared = {"model": model, "sizes": asdict(work), "device": given.device, "steps": given.steps}
    before = required(run_offleash, **shared, precision=given.precision)
    others = {}
    if baseline:
        others["baseline"] = required(run_offleash, source=baseline, **shared, precision=given.precision)
    peers = {}
    for arm, precision in product(given.arms, given.peer_precisions):
        if result := apart(run_trl, given.trl_python, **shared, precision=precision, **TRL_ARMS[arm]):
            peers[f"{arm} in {precision}"] = result | {"arm": arm}
        else:
            print(f"{arm} in {precision} failed.")
    ours = before
    if others or peers:
        after = required(
            run_offleash, **shared, precision=given.precision
        )  # A shared machine's speed drifts.
        ours = before | {name: before[name] + after[name] for name in ("seconds", "sampling")}
        ours["gigabytes"] = max(before["gigabytes"], after["gigabytes"])

    def speed_up(result: dict[str, Any]) -> str:
        return f"{median(result['seconds']) / median(ours['seconds']):.2f}×"

    def share(result: dict[str, Any]) -> str:
        return f"{ours['gigabytes'] / result['gigabytes']:.0%}"

    print_table(
        ("Arm", "Precision", "Step, s", "Each", "Peak GB", "Offleash's speed-up", "Its share of memory"),
        [
            (
                result.get("arm", arm),
                result["precision"],
                f"{median(result['seconds']):.1f}",
                ", ".join(f"{value:.1f}" for value in result["seconds"]),
                f"{result['gigabytes']:.2f}",
                speed_up(result),
                share(result),
            )
            for arm, result in {"offleash": ours, **others, **peers}.items()
        ],
    )
    if peers:
        fastest = min(peers, key=lambda arm: median(peers[arm]["seconds"]))
        print(f"Offleash is {speed_up(peers[fastest])} as fast as TRL's fastest arm, {fastest}.")
    if earlier := others.get("baseline"):
        print(f"It is {speed_up(earlier)} as fast as the baseline, with {share(earlier)} of its peak memory.")
    if given.device == "cpu":
        print_floors(model, work, ours)
    return median(ours["seconds"])


def print_floors(model: str, work: Work, ours: dict[str, Any]) -> None:
    floors, lengths = floors_for(model, ours["precision"]), [work.new_tokens] * work.prompts * work.group
    prefilled = work.prompts * work.prompt_tokens
    of_sampling = partial(floors.sampling, work.prompts, prefilled, lengths)
    # The backward pass has one product for the inputs' gradient, and one more for a trained weight's.
    of_update = floors.forward(prefilled + sum(lengths), sum(lengths)) * (2 if work.lora_rank else 3)
    sampling, step = median(ours["sampling"]), median(ours["seconds"])
    print(f"Sampling takes {floors.distance(sampling, of_sampling)}.")
    print(f"The update takes {floors.distance(step - sampling, lambda _: of_update)}.")
    print(f"The step takes {floors.distance(step, lambda size: of_sampling(size) + of_update)}.")
    print(floors, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", default=sys.executable, help="A Python that has TRL and peft.")
    parser.add_argument("--work", nargs="+", default=list(WORK), choices=WORK | TRIAL)
    parser.add_argument(
        "--arms",
        nargs="*",
        default=["trl-2", "trl-4", "trl-8"],
        choices=TRL_ARMS,
        help="TRL's, by rows a pass.",
    )
    parser.add_argument(
        "--peer-precisions", nargs="+", choices=PRECISIONS, help="TRL's. Default: those that suit the device."
    )
    add_offleash_flags(parser, baseline=True)
    parser.add_argument("--steps", type=int, default=4, help="For each arm, the untimed first included.")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--size", default="135M", choices=MODELS, help="Of SmolLM2.")
    given = parser.parse_args()
    with checkout(given.baseline) as baseline, tempfile.TemporaryDirectory() as folder:
        print(processor := this_processor())
        suitable = processor.precisions if given.device == "cpu" else ["bfloat16"]
        given.peer_precisions = given.peer_precisions or suitable
        apart(save_endless_model, size=given.size, folder=folder)
        seconds = {}
        for name in given.work:
            work = (WORK | TRIAL)[name]
            print(f"\n{name}: {work}", flush=True)
            seconds[name] = compare(folder, work, baseline, given)
        if {"full", "lora"} <= seconds.keys():
            print(f"\nA LoRA's step is {seconds['full'] / seconds['lora']:.2f}× as fast as the full one.")
