"""Give each arm of a design the same minutes through the command line, and judge all models with one evaluator.

    python studies/same_minutes.py studies/minutes/race.toml --problems problems --out runs/race

`--problems` has a folder for each task, from real_tasks.py. Run nothing else meanwhile. Each finished run adds a row to
the CSV file beside the design, and a run that has its row is not repeated. An arm's settings are those of `offleash
train`, or of trl_grpo.py if its recipe is "trl". An arm without a recipe evaluates the starting model.
"""

import argparse
import csv
import json
import re
import shlex
import shutil
import subprocess
import sys
import time
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from math import comb
from pathlib import Path
from statistics import fmean
from typing import Any

import real_tasks

from offleash.data.generated import generate_problems
from offleash.settings import as_flags

_COLUMNS = ["task", "arm", "seed", "seconds", "steps", "pass@1", "pass@8", "pass@16", "pass@256"]
_COLUMNS += ["any ending", "recites", "counted", "bleu"]
_LIMITS = {"equations": 16, "operations": 16, "sentences": 32, "slots": 96, "keywords": 32, "questions": 32}
_OF_THE_TASK = ("verifier", "raw_prompts", "stop_token")
_OFFLEASH = [sys.executable, "-m", "offleash"]
_TRL = [sys.executable, str(Path(__file__).with_name("trl_grpo.py"))]


def task_flags(task: str, problems: Path, split: str) -> dict[str, Any]:
    """Return what any user would have to say: where the problems are, and how to ask and grade them."""
    if task == "sums":
        return {"task": task, "task_option": {"held_out": "test" if split == "train" else split}}
    own = {name: value for name, value in real_tasks.SETTINGS.get(task, {}).items() if name in _OF_THE_TASK}
    return {"data": str(problems / task / f"{split}.jsonl"), **own}


def verifier_only(task: str, problems: Path, file: Path) -> dict[str, Any]:
    """Write the training problems without anything to imitate, and return the flags that train on them."""
    if task == "sums":
        generated = generate_problems(task, split="train", size=10_000, options={}).problems
        rows = [{"prompt": each.prompt, "result": each.answer} for each in generated]
        flags = {"verifier": f"{real_tasks.__file__}:right_sum", "raw_prompts": True, "stop_token": "\n"}
    else:
        flags, hidden = task_flags(task, problems, "train"), ("demonstration", "references")
        rows = [{name: row[name] for name in row if name not in hidden} for row in _rows(flags["data"])]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return flags | {"data": str(file)}


def run(command: list[str], flags: dict[str, Any], log: Path) -> None:
    with log.open("a", encoding="utf-8") as file:
        words = [word for name, value in flags.items() if value is not False for word in _words(name, value)]
        subprocess.run([*command, *words], stdout=file, stderr=file, check=True)


def _words(name: str, value: Any) -> list[str]:
    if isinstance(value, str):
        return [f"--{name.replace('_', '-')}={value}"]
    return shlex.split(as_flags({name: value}))


def measures(
    task: str, samples: list[dict[str, Any]], problems: Iterable[dict[str, Any]]
) -> dict[str, float]:
    """Return percentages. *Counted* replies pass without reciting, and *any ending* asks only for the right number."""
    by_prompt = defaultdict(list)
    for row in samples:
        by_prompt[row["prompt"]].append(bool(row["correct"]))
    n = min(map(len, by_prompt.values()))
    shares = {
        f"pass@{k}": fmean(1 - comb(n - sum(each), k) / comb(n, k) for each in by_prompt.values())
        for k in (1, 8, 16)
        if k <= n
    }
    if task == "sums":
        shares["any ending"] = fmean(
            bool(re.match(rf"{row['answer']}(?![.,]?\d)", row["completion"])) for row in samples
        )
        chances = {row["id"]: row["success_probability"] for row in samples if "success_probability" in row}
        shares["pass@256"] = fmean(1 - (1 - chance) ** 256 for chance in chances.values())
    if task == "sentences":
        shares |= _of_sentences(samples, {row["prompt"]: row for row in problems})
    return {name: round(100 * share, 1) for name, share in shares.items()}


def _of_sentences(samples: list[dict[str, Any]], asked: dict[str, dict[str, Any]]) -> dict[str, float]:
    from sacrebleu import corpus_bleu

    rows = [asked[row["prompt"]] | row for row in samples]
    recited = [real_tasks.recites(row["completion"], row["prompt"], row["words"]) for row in rows]
    most = max(len(row["references"]) for row in rows)
    references = [[(row["references"] + [None] * most)[at] for row in rows] for at in range(most)]
    return {
        "recites": fmean(recited),
        "counted": fmean(bool(row["correct"]) and not each for row, each in zip(rows, recited, strict=True)),
        "bleu": corpus_bleu([row["completion"] for row in rows], references).score / 100,
    }


def _rows(file: Path | str) -> Iterator[dict[str, Any]]:
    yield from map(json.loads, Path(file).read_text(encoding="utf-8").splitlines())


def run_arm(
    design: dict[str, Any], task: str, arm: str, seed: int, problems: Path, out: Path
) -> dict[str, Any]:
    folder = out / task / f"{arm} {seed}".replace(" ", "-")
    shutil.rmtree(folder, ignore_errors=True)  # A run that was cut off has lost its clock.
    folder.mkdir(parents=True)
    own, log = dict(design["arms"][task][arm]), folder / "log.txt"
    judged = task_flags(task, problems, design["split"]) | {
        "samples": 8,
        "model": design["settings"]["model"],
    }
    judged |= {"max_new_tokens": _LIMITS[task]} if task in _LIMITS else {"limit": 600}
    judged |= design.get("evaluation", {}).get(task, {})
    row = {"task": task, "arm": arm, "seed": seed, "seconds": 0, "steps": 0}
    if recipe := own.pop("recipe", None):
        flags = design["settings"] | own | {"seed": seed, "out": str(folder / "run")}
        if design.get("verifier_only"):
            flags |= verifier_only(task, problems, folder / "problems.jsonl")
        else:
            flags |= task_flags(task, problems, "train")
        started = time.monotonic()
        run(_TRL if recipe == "trl" else [*_OFFLEASH, "train", recipe], flags, log)
        row["seconds"] = round(time.monotonic() - started)
        row["steps"] = len(list(_rows(folder / "run" / "metrics.jsonl")))
        own = {"model": flags["out"]}
    samples = folder / "samples.jsonl"
    run(
        [*_OFFLEASH, "eval"], judged | own | {"seed": seed, "no_run_settings": True, "out": str(samples)}, log
    )
    for weights in folder.rglob("*.safetensors"):  # A run's checkpoints take gigabytes.
        weights.unlink()
    return row | measures(task, list(_rows(samples)), _rows(judged.get("data", "")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("design", type=Path)
    parser.add_argument("--problems", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", help="Run only these.")
    parser.add_argument("--arms", nargs="+", help="Run only these.")
    parser.add_argument("--seeds", nargs="+", type=int, help="Run only these.")
    given = parser.parse_args()
    design, table = tomllib.loads(given.design.read_text(encoding="utf-8")), given.design.with_suffix(".csv")
    if not table.exists():
        table.write_text(",".join(_COLUMNS) + "\n", encoding="utf-8")
    header, *rows = csv.reader(table.read_text(encoding="utf-8").splitlines())
    done = {tuple(row[:3]) for row in rows}
    for seed in given.seeds or design["seeds"]:
        for task in given.tasks or design["arms"]:
            for arm in given.arms or design["arms"][task]:
                if (task, arm, str(seed)) not in done:
                    row = run_arm(design, task, arm, seed, given.problems, given.out)
                    with table.open("a", encoding="utf-8", newline="") as file:
                        csv.DictWriter(file, header, extrasaction="ignore", lineterminator="\n").writerow(row)
                    print(row, flush=True)
