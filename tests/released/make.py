"""Write the archive of what a released version stored, which tests/commands/test_released.py opens.

git archive COMMIT src | tar -x -C OLD
PYTHONPATH=OLD/src:tests python tests/released/make.py tests/released/version-N.tar.xz
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import tiny

import offleash

STOPPED_AT = 5
VERIFIER = """def has_digit(completions):
    return [float(any(character.isdigit() for character in text)) for text in completions]
"""
ASKING = {"model": "model", "data": "problems.jsonl", "verifier": "check.py:has_digit", "max_new_tokens": 6}
TRAINING = {**ASKING, "prompts_per_step": 2, "group_size": 4, "lr": 1e-3, "eval_samples": 2, "device": "cpu"}
RUNS = {
    **{recipe: {"recipe": recipe, **tiny.needs_of(recipe, "model")} for recipe in tiny.TRAINING_RECIPES},
    "expdis": {"recipe": "expdis", "novelty": "knn"},  # The default's networks would take 18 MB.
    "lora": {"recipe": "grpo", "lora_rank": 2},
    "cosine": {"recipe": "grpo", "schedule": "cosine"},
    "math": {"recipe": "dapo", "verifier": "math"},
    "default-verifier": {"recipe": "grpo", "verifier": None, "reward": "check.py:has_digit"},
    "best": {"recipe": "grpo", "metric_for_best_model": "pass@1", "eval_every": 2},
    "warm-start": {"recipe": "grpo", "sft_steps": 2, "eval_every": 2, "early_stopping_patience": 9},
    "hints": {"recipe": "maxrl", "hints": True, "adaptive_sampling": True, "max_new_tokens": 8},
    "sources": {
        "recipe": "grpo",
        "data": ["problems.jsonl=2", "arithmetic"],
        "task_size": 9,
        "eval_limit": 1,
    },
    "on-a-run": {"recipe": "grpo", "model": "runs/adapted", "lora_rank": 2},
    "on-an-adapter": {"recipe": "grpo", "model": "runs/adapter"},
}


def stop(metrics):
    if metrics["step"] == STOPPED_AT:
        raise KeyboardInterrupt


def write_everything():
    tiny.save(Path("model"), hidden_size=8, intermediate_size=8, num_attention_heads=2, num_key_value_heads=1)
    Path("check.py").write_text(VERIFIER)
    rows = [{"prompt": f"{n}+1", "answer": str(n + 1), "completion": f"it is {n + 1}."} for n in range(20)]
    tiny.write_rows(Path("problems.jsonl"), rows)
    commands = {"runs": {}, "next_completions": {}}
    offleash.train("grpo", **TRAINING, steps=1, out="runs/adapted")
    offleash.train("grpo", **TRAINING | {"model": "runs/adapted"}, steps=1, lora_rank=2, out="runs/adapter")
    for name, own in RUNS.items():
        options = commands["runs"][name] = {**TRAINING, "steps": 8, "out": f"runs/{name}", **own}
        with suppress(KeyboardInterrupt):
            offleash.train(**options, callbacks=[stop])
        unbroken = tiny.rows(offleash.train(**options | {"out": "unbroken"}).run / "rollouts.jsonl")
        commands["next_completions"][name] = [
            row["completion"] for row in unbroken if row["step"] == STOPPED_AT + 1
        ]
        shutil.rmtree("unbroken")
    commands["finished"] = {**TRAINING, "recipe": "grpo", "steps": 2, "out": "runs/finished"}
    offleash.train(**commands["finished"])
    commands["picked"] = {**commands["runs"]["best"], "out": "runs/picked"}
    commands["kept_step"] = offleash.train(**commands["picked"]).kept_step
    commands["eval"] = {**ASKING, "verifier": "math", "samples": 2, "out": "samples.jsonl", "device": "cpu"}
    offleash.evaluate(**commands["eval"])
    commands["study"] = {
        "seeds": [0],
        "budget": {"steps": 2},
        "primary": {"arm": "dapo", "against": "grpo"},
        "settings": TRAINING,
        "arms": {"grpo": {}, "dapo": {}},
    }
    offleash.study(commands["study"], out="study", workers=1)
    Path("commands.json").write_text(json.dumps(commands))


def without_owner(member):
    member.uname = member.gname = ""
    member.uid = member.gid = 0
    return None if member.name.endswith((".html", ".lock")) else member


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_everything()
        with tarfile.open(archive, "w:xz") as file:
            file.add(".", filter=without_owner)
