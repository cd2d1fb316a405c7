"""Measure how long Offleash and TRL take to reach one accuracy on two-digit sums, with the same settings.

A run has arrived once 45% of the rollouts of its last two steps are right. Each step's problems are new to it.
The clock starts before the imports, and nothing is evaluated or saved.
"""

import argparse
import sys
import tempfile
import time
from contextlib import suppress
from statistics import fmean
from typing import Any

from rivals import apart, print_table
from step import trl_settings

ACCURACY, WINDOW, MOST_STEPS = 0.45, 2, 30
SETTINGS: dict[str, Any] = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "task": "arithmetic",
    "task_option": {"operators": "+"},
    "prompts_per_step": 6,
    "group_size": 8,
    "max_new_tokens": 24,
    "lr": 2e-5,
    "kl": 0,
}


class Race:
    def __init__(self) -> None:
        self._started, self._accuracies, self._seconds = time.perf_counter(), list[float](), 0.0

    def stepped(self, accuracy: float) -> None:
        self._accuracies.append(accuracy)
        self._seconds = time.perf_counter() - self._started
        if self._arrived() or len(self._accuracies) == MOST_STEPS:
            raise SystemExit

    def result(self) -> tuple[float, int, bool]:
        return self._seconds, len(self._accuracies), self._arrived()

    def _arrived(self) -> bool:
        return sum(self._accuracies[-WINDOW:]) >= WINDOW * ACCURACY


def run_offleash(seed: int) -> tuple[float, int, bool]:
    race = Race()
    import offleash

    with tempfile.TemporaryDirectory() as out, suppress(SystemExit):
        offleash.train(
            "grpo",
            **SETTINGS,
            out=out,
            seed=seed,
            steps=MOST_STEPS,
            no_eval=True,
            callbacks=[lambda metrics: race.stepped(metrics["accuracy"])],
        )
    return race.result()


def run_trl(seed: int, rows: int) -> tuple[float, int, bool]:
    race = Race()
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from offleash.data.generated import generate_problems
    from offleash.grading.verifiers.base import Attempt
    from offleash.grading.verifiers.maths import MathVerifier

    problems = generate_problems(
        SETTINGS["task"], split="train", size=1000, options=SETTINGS["task_option"]
    ).problems
    end, verifier, latest = AutoTokenizer.from_pretrained(SETTINGS["model"]).eos_token_id, MathVerifier(), []

    def correct(completions: Any, completion_ids: list[list[int]], index: list[int], **_: Any) -> list[float]:
        attempts = [
            Attempt(problems[place], reply[0]["content"], truncated=ids[-1] != end)
            for reply, ids, place in zip(completions, completion_ids, index, strict=True)
        ]
        latest[:] = [float(bool(verdict.correct)) for verdict in verifier.verify(attempts)]
        return latest

    timer = TrainerCallback()
    timer.on_step_end = lambda *_, **__: race.stepped(fmean(latest))
    data = [
        {"prompt": [{"role": "user", "content": each.prompt}], "index": at}
        for at, each in enumerate(problems)
    ]
    with tempfile.TemporaryDirectory() as out, suppress(SystemExit):
        config = GRPOConfig(
            output_dir=out,
            **trl_settings("cpu"),
            seed=seed,
            per_device_train_batch_size=rows,
            gradient_accumulation_steps=SETTINGS["prompts_per_step"] * SETTINGS["group_size"] // rows,
            num_generations=SETTINGS["group_size"],
            max_completion_length=SETTINGS["max_new_tokens"],
            learning_rate=SETTINGS["lr"],
            lr_scheduler_type="constant",
            max_steps=MOST_STEPS,
        )
        GRPOTrainer(SETTINGS["model"], correct, config, Dataset.from_list(data), callbacks=[timer]).train()
    return race.result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", default=sys.executable, help="A Python that has TRL and Offleash.")
    parser.add_argument("--rows", type=int, default=8, help="In a pass of TRL's.")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    given = parser.parse_args()
    pairs = [
        (apart(run_offleash, seed=seed), apart(run_trl, given.trl_python, seed=seed, rows=given.rows))
        for seed in given.seeds
    ]
    print_table(
        ("Seed", "Offleash", "TRL", "Speed-up"),
        [
            (
                seed,
                *(
                    f"{seconds:.0f} s, {steps} steps" + ", not reached" * (not there)
                    for seconds, steps, there in pair
                ),
                f"{pair[1][0] / pair[0][0]:.1f}×",
            )
            for seed, pair in zip(given.seeds, pairs, strict=True)
        ],
    )
    ours, theirs = (sum(seconds for seconds, _, _ in arm) for arm in zip(*pairs, strict=True))
    print(f"In all, Offleash is {theirs / ours:.1f}× as fast.")
