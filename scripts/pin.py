"""Print what a redesign must not change: each recipe's resolved settings on each task, and its trained weights.

Run it before and after, on one machine, and compare the outputs:

    PYTHONPATH=tests python scripts/pin.py > before.jsonl
"""

import hashlib
import json
import os
import tempfile
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import tiny

import offleash
from offleash.lab.worlds import WORLDS
from offleash.run import resuming
from offleash.settings.problems import TASKS

ROWS = [{"prompt": f"{n}+1", "answer": str(n + 1), "completion": f"it is {n + 1}."} for n in range(20)]
SMALL = {"steps": 8, "prompts_per_step": 2, "group_size": 4, "max_new_tokens": 6, "lr": 1e-3}


class Resolved(Exception):
    pass


def stop_with_the_config(run: Any, config: Any, *_: Any) -> None:
    raise Resolved(config.model_dump(include={"settings", "stages", "verifier", "prompt_style"}))


def resolved(recipe: str, task: str, lora_rank: int) -> Any:
    model = task if task in WORLDS else "model"
    options = {"model": model, "task": task, "task_size": 8, "eval_limit": 2, "lora_rank": lora_rank}
    try:
        with patch.object(resuming, "check_resumable", stop_with_the_config):
            offleash.train(recipe, **options, **tiny.needs_of(recipe, model), out="unused", quiet=True)
    except (Resolved, offleash.OffleashError) as ending:
        return ending.args[0]


def weights(recipe: str, lora_rank: int) -> str:
    options = {"model": "model", "data": ROWS, "verifier": tiny.has_digit, "lora_rank": lora_rank, **SMALL}
    run = offleash.train(
        recipe, **options, **tiny.needs_of(recipe, "model"), out=f"{recipe}-{lora_rank}", quiet=True
    )
    [file] = run.model.glob("*model.safetensors")
    return hashlib.sha256(file.read_bytes()).hexdigest()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        tiny.save(Path("model"), max_position_embeddings=2**15)
        for case in product(tiny.TRAINING_RECIPES, (*TASKS, *WORLDS), (0, 2)):
            print(json.dumps([*case, resolved(*case)], sort_keys=True))
        for recipe, lora_rank in product(tiny.TRAINING_RECIPES, (0, 2)):
            print(json.dumps([recipe, lora_rank, weights(recipe, lora_rank)]))
