"""Give each arm of a design the same minutes through the command line, and judge all models with one evaluator.

    python studies/same_minutes.py studies/minutes/auto-tuning.toml --problems problems --out runs/auto-tuning

`--problems` has a folder for each task, from real_tasks.py. Run nothing else meanwhile. Each finished run adds a row to
the CSV file beside the design, and a run that has its row is not repeated.
"""

import argparse
import csv
import json
import shlex
import shutil
import subprocess
import sys
import time
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from real_tasks import SETTINGS, recites

from offleash.settings import as_flags

_SAMPLES = 8
_COLUMNS = [
    "task",
    "arm",
    "seed",
    "seconds",
    "steps",
    "pass@1",
    f"pass@{_SAMPLES}",
    "recites",
    "counted",
    "bleu",
]
_LIMITS = {"equations": 16, "operations": 16, "sentences": 32, "slots": 96, "keywords": 32, "questions": 32}
_OF_THE_TASK = ("verifier", "raw_prompts", "stop_token")


def task_flags(task: str, problems: Path, split: str) -> dict[str, Any]:
    """Return what any user would have to say: where the problems are, and how to ask and grade them."""
    if not (problems / task).is_dir():
        return {"task": task, "task_option": {"held_out": "test" if split == "train" else split}}
    own = {name: value for name, value in SETTINGS.get(task, {}).items() if name in _OF_THE_TASK}
    return {"data": str(problems / task / f"{split}.jsonl"), **own}


def offleash(command: list[str], flags: dict[str, Any], log: Path) -> None:
    with log.open("a", encoding="utf-8") as file:
        words = [word for name, value in flags.items() if value is not False for word in _words(name, value)]
        subprocess.run(
            [sys.executable, "-m", "offleash", *command, *words], stdout=file, stderr=file, check=True
        )


def _words(name: str, value: Any) -> list[str]:
    if isinstance(value, str):
        return [f"--{name.replace('_', '-')}={value}"]
    return shlex.split(as_flags({name: value}))


def measures(task: str, samples: Path, problems: Path) -> dict[str, float]:
    by_prompt = defaultdict(list)
    for row in _rows(samples):
        by_prompt[row["prompt"]].append(row)
    groups = by_prompt.values()
    shares = {
        "pass@1": fmean(bool(row["correct"]) for group in groups for row in group),
        f"pass@{_SAMPLES}": fmean(any(row["correct"] for row in group) for group in groups),
    }
    if task == "sentences":
        from sacrebleu import corpus_bleu

        asked = {row["prompt"]: row for row in _rows(problems)}
        rows = [(row, asked[prompt]) for prompt, group in by_prompt.items() for row in group]
        recited = [recites(row["completion"], own["prompt"], own["words"]) for row, own in rows]
        most = max(len(own["references"]) for _, own in rows)
        references = [[(own["references"] + [None] * most)[at] for _, own in rows] for at in range(most)]
        shares |= {
            "recites": fmean(recited),
            "counted": fmean(
                bool(row["correct"]) and not each for (row, _), each in zip(rows, recited, strict=True)
            ),
            "bleu": corpus_bleu([row["completion"] for row, _ in rows], references).score / 100,
        }
    return {name: round(100 * share, 1) for name, share in shares.items()}


def _rows(file: Path) -> Iterator[dict[str, Any]]:
    return map(json.loads, file.read_text(encoding="utf-8").splitlines())


def run_arm(
    design: dict[str, Any], task: str, arm: str, seed: int, problems: Path, out: Path
) -> dict[str, Any]:
    folder = out / task / f"{arm} {seed}".replace(" ", "-")
    shutil.rmtree(folder, ignore_errors=True)  # A run that was cut off has lost its clock.
    folder.mkdir(parents=True)
    flags = design["settings"] | design["arms"][task][arm]
    recipe, model, log = flags.pop("recipe", None), flags["model"], folder / "log.txt"
    started, steps = time.monotonic(), 0
    if recipe:
        flags |= task_flags(task, problems, "train") | {"seed": seed, "out": str(folder / "run")}
        offleash(["train", recipe], flags, log)
        model, steps = str(folder / "run"), len(list(_rows(folder / "run" / "metrics.jsonl")))
    row = {
        "task": task,
        "arm": arm,
        "seed": seed,
        "seconds": round(time.monotonic() - started),
        "steps": steps,
    }
    judged = task_flags(task, problems, design["split"])
    judged |= {"max_new_tokens": _LIMITS[task]} if task in _LIMITS else {"limit": 600}
    judged |= {"model": model, "samples": _SAMPLES, "seed": seed, "no_run_settings": True}
    offleash(["eval"], judged | {"out": str(folder / "samples.jsonl")}, log)
    for weights in folder.rglob("*.safetensors"):  # A run's checkpoints take gigabytes.
        weights.unlink()
    return row | measures(task, folder / "samples.jsonl", Path(judged.get("data", "")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("design", type=Path)
    parser.add_argument("--problems", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", help="Run only these.")
    parser.add_argument("--arms", nargs="+", help="Run only these.")
    given = parser.parse_args()
    design, table = tomllib.loads(given.design.read_text(encoding="utf-8")), given.design.with_suffix(".csv")
    if not table.exists():
        table.write_text(",".join(_COLUMNS) + "\n", encoding="utf-8")
    done = {tuple(row[:3]) for row in csv.reader(table.read_text(encoding="utf-8").splitlines())}
    for seed in design["seeds"]:
        for task in given.tasks or design["arms"]:
            for arm in given.arms or design["arms"][task]:
                if (task, arm, str(seed)) not in done:
                    row = run_arm(design, task, arm, seed, given.problems, given.out)
                    with table.open("a", encoding="utf-8", newline="") as file:
                        csv.DictWriter(file, _COLUMNS, lineterminator="\n").writerow(row)
                    print(row, flush=True)
