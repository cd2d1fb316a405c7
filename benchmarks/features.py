"""Time every feature on real problems, beside its floor.

    python benchmarks/features.py COMMONGEN_TRAIN.parquet GSM8K_TRAIN.jsonl

Small inputs are the `sentences` task of studies/real_tasks.py, and large ones GSM8K with 4 × 8 replies of up to 256
tokens. A run's floor is that of the tokens in its log, and leaves out any teacher or discriminator. A command's floor
is starting Python with the libraries that it needs, and any work for the model or the disk that it cannot avoid.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from floors import Floors, floors_for, this_processor
from rivals import MODELS, apart, peak_gigabytes, print_table, required

sys.path.insert(0, str(Path(__file__).parents[1] / "studies"))
from real_tasks import SETTINGS, sentences

SMALL, LARGE = "small", "large"
RECIPES = [
    "grpo",
    "dr-grpo",
    "dapo",
    "maxrl",
    "gspo",
    "cispo",
    "sft",
    "opsd",
    "sdpo",
    "jolt",
    "jolt-plus",
    "varl",
]
RUNS: list[tuple[str, str, dict[str, Any]]] = [
    *((name, SMALL, {"recipe": name}) for name in RECIPES),
    ("grpo --kl 0", SMALL, {"recipe": "grpo", "kl": 0}),
    ("expdis", SMALL, {"recipe": "expdis", "rounds": 1, "explorers": 1, "steps": 8}),
    ("swift", SMALL, {"recipe": "swift", "steps": 8}),
    ("maxrl on the plain path", SMALL, {"recipe": "maxrl", "model": "plain"}),
    ("maxrl, 360M with a LoRA", SMALL, {"recipe": "maxrl", "model": MODELS["360M"], "lora_rank": 16}),
    ("maxrl, 1.7B with a LoRA", SMALL, {"recipe": "maxrl", "model": MODELS["1.7B"], "lora_rank": 16}),
    ("grpo", LARGE, {"recipe": "grpo", "steps": 3}),
    ("sft", LARGE, {"recipe": "sft", "prompts_per_step": 32}),
]


def train(**options: Any) -> dict[str, Any]:
    import offleash
    from offleash.processes import claim_process

    claim_process()  # The command line does this too.
    run = offleash.train(**options, no_eval=True, quiet=True)
    config = json.loads((run.run / "config.json").read_text())
    assert config["model"]["fast_path"] == (options["model"] in MODELS.values())
    precision = config["settings"]["precision"]
    seconds = [row["step_time"] for row in run.metrics]
    return {"seconds": seconds, "precision": precision, "gigabytes": peak_gigabytes()}


def save_plain_model(folder: str) -> None:
    """Save SmolLM2-135M with a position encoding that sends it to the plain path, and changes none of its outputs."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODELS["135M"])
    ones, longest = [1.0] * (model.config.head_dim // 2), model.config.max_position_embeddings
    model.config.rope_parameters |= {"rope_type": "longrope", "short_factor": ones, "long_factor": ones}
    model.config.rope_parameters |= {"factor": 1.0, "original_max_position_embeddings": longest}
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODELS["135M"]).save_pretrained(folder)


def distinct_tokens(sequences: Iterable[Sequence[int]]) -> int:
    """Count a shared prefix once."""
    return len({tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))})


def reply_ids(row: dict[str, Any]) -> list[int]:
    return [token for turn in row["turns"] for token in turn["ids"]]


def floor_of_step(floors: Floors, rows: list[dict[str, Any]], lora: bool) -> float:
    def forward(chosen: list[dict[str, Any]]) -> float:
        tokens = distinct_tokens(row["prompt_ids"] + reply_ids(row) for row in chosen)
        return floors.forward(tokens, tokens - distinct_tokens(row["prompt_ids"] for row in chosen))

    def losses(row: dict[str, Any]) -> set[str]:
        return {term["loss"] for term in row["terms"] if term["weight"]}

    seconds = forward([row for row in rows if losses(row)]) * (2 if lora else 3)
    seconds += forward([row for row in rows if "ReferenceKL" in losses(row)])
    if sampled := [row for row in rows if row["role"] != "demonstration"]:
        prompts, lengths = (
            {tuple(row["prompt_ids"]) for row in sampled},
            [len(reply_ids(row)) for row in sampled],
        )
        size = 4 if floors.precision == "float32" else 2
        seconds += floors.sampling(len(prompts), distinct_tokens(prompts), lengths, size)
    return seconds


def rows_of(file: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, file.read_text(encoding="utf-8").splitlines()))


def steps(inputs: dict[str, dict[str, Any]], folder: Path, only: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Yield the mean of each run's steps, but for the first two, which allocate the optimiser's state."""
    floors_of, plain = {}, str(folder / "plain")
    for name, size, own in RUNS:
        if only and name not in only:
            continue
        options = {"model": MODELS["135M"], "steps": 5, "out": str(folder / "run"), **inputs[size], **own}
        if options["model"] == "plain":
            apart(save_plain_model, folder=plain)
            options["model"] = plain
        result = required(train, **options)
        if (key := (options["model"], result["precision"])) not in floors_of:
            floors_of[key] = floors_for(*key)
        log, timed = rows_of(folder / "run" / "rollouts.jsonl"), range(3, len(result["seconds"]) + 1)
        of_steps = ([row for row in log if row["step"] == step] for step in timed)
        floor = sum(floor_of_step(floors_of[key], rows, "lora_rank" in own) for rows in of_steps) / len(timed)
        seconds = sum(result["seconds"][2:]) / len(timed)
        shutil.rmtree(folder / "run")
        yield f"`{name}`", size, f"{seconds:.1f}", f"{seconds / floor:.1f}×", f"{result['gigabytes']:.1f}"


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def in_python(name: str, arguments: list[str], options: dict[str, Any]) -> float:
    """Time a call, without the imports that it sets off."""
    import offleash

    call = getattr(offleash, name)
    return seconds_of(partial(call, *arguments, **options))


def python_seconds(*arguments: object) -> float:
    return seconds_of(
        partial(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)
    )


def command_seconds(command: str, arguments: list[str], options: dict[str, Any]) -> float:
    flags = [
        f"--{name.replace('_', '-')}" + f"={value}" * (value is not True) for name, value in options.items()
    ]
    return python_seconds("-m", "offleash", command, *arguments, *flags)


def writing_seconds(size: int, folder: Path) -> float:
    content = os.urandom(2**20) * (size // 2**20)

    def write() -> None:
        with (folder / "bytes").open("wb") as file:
            file.write(content)
            os.fsync(file.fileno())

    return seconds_of(write)


def commands(
    inputs: dict[str, dict[str, Any]], folder: Path, only: Sequence[str]
) -> Iterator[tuple[str, ...]]:
    if only and not {"train", "eval", "audit", "report", "export", "trace"}.intersection(only):
        return
    run, out, model = folder / "trained", folder / "out", {"model": MODELS["135M"]}
    small = model | inputs[SMALL]
    command_seconds(
        "train", ["maxrl"], small | {"steps": 10, "lr": 1e-5, "sketch": True, "save_every": 5, "out": run}
    )
    config = json.loads((run / "config.json").read_text())
    floors, weights = (
        floors_for(MODELS["135M"], config["settings"]["precision"]),
        run / "model" / "model.safetensors",
    )
    saving = writing_seconds(weights.stat().st_size, folder)
    libraries = python_seconds("-c", "from transformers import LlamaForCausalLM, AutoTokenizer")
    without_torch = python_seconds("-c", "import numpy, pydantic")

    def of_samples() -> float:
        rows = rows_of(out / "samples.jsonl")
        tokens = sum(row["tokens"] for row in rows)
        return libraries + floors.forward(tokens, tokens)

    def evaluation(size: str, limit: int) -> dict[str, Any]:
        asked = {
            name: value
            for name, value in inputs[size].items()
            if name not in ("prompts_per_step", "group_size")
        }
        return model | asked | {"limit": limit, "samples": 8, "out": str(out / "samples.jsonl")}

    one_step = small | {"steps": 1, "prompts_per_step": 1, "no_eval": True, "out": str(out / "run")}
    for name, command, arguments, options, floor in (
        ("`train --dry-run`", "train", ["maxrl"], small | {"dry_run": True}, lambda: libraries),
        (
            "`train`: start, a step of `sft`, checkpoint and model",
            "train",
            ["sft"],
            one_step,
            lambda: libraries + 4 * saving,
        ),
        ("`eval`, 64 × 8 small", "eval", [], evaluation(SMALL, 64), of_samples),
        ("`eval`, 32 × 8 large", "eval", [], evaluation(LARGE, 32), of_samples),
        ("`audit`", "audit", [str(run)], {}, lambda: without_torch),
        ("`report`", "report", [str(run)], {}, lambda: without_torch),
        (
            "`export --format hf`",
            "export",
            [str(run)],
            {"format": "hf", "out": str(out / "hf")},
            lambda: libraries + saving,
        ),
        (
            "`export --format gguf`",
            "export",
            [str(run)],
            {"format": "gguf", "out": str(out / "a.gguf")},
            lambda: libraries + saving / 2,
        ),
        (
            "`trace`, 10 steps",
            "trace",
            [str(run)],
            {"behavior": ","},
            partial(of_replay, floors, run, libraries),
        ),
    ):
        if only and command not in only:
            continue
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        by_command = command_seconds(command, arguments, options)
        shutil.rmtree(out)
        shutil.rmtree(run / "trace", ignore_errors=True)
        out.mkdir()
        by_call = required(
            in_python, name=command.replace("eval", "evaluate"), arguments=arguments, options=options
        )
        yield name, f"{by_command:.1f}", f"{by_call:.1f}", f"{by_command / floor():.1f}×"
    yield (
        "`--help`",
        f"{(seconds := python_seconds('-m', 'offleash', '--help')):.1f}",
        "",
        f"{seconds / without_torch:.1f}×",
    )


def of_replay(floors: Floors, run: Path, libraries: float) -> float:
    """Count one gradient for each trained rollout, and nothing for the probes and targets."""
    tokens = sum(
        len(row["prompt_ids"] + reply_ids(row))
        for row in rows_of(run / "rollouts.jsonl")
        if any(term["weight"] for term in row["terms"])
    )
    return libraries + 3 * floors.forward(tokens, tokens)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commongen", type=Path)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("--only", nargs="+", default=[], help="Names of runs or commands.")
    given = parser.parse_args()
    print(this_processor())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        problems = folder / "sentences.jsonl"
        problems.write_text(
            "".join(json.dumps(row) + "\n" for row in sentences(given.commongen)), encoding="utf-8"
        )
        inputs = {
            SMALL: {"data": str(problems), **SETTINGS["sentences"]},
            LARGE: {"data": str(given.gsm8k.resolve()), "prompts_per_step": 4},
        }
        print_table(
            ("Run", "Input", "Step, s", "Over the floor", "Peak GB"), steps(inputs, folder, given.only)
        )
        print_table(
            ("Command", "Command line, s", "Python, s", "Over the floor"),
            commands(inputs, folder, given.only),
        )
