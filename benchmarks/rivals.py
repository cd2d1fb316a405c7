"""The side-by-side benchmarks share this model, these prompts, and a separate process for each arm."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from random import Random
from typing import Any

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
PRECISIONS = ("float32", "bfloat16")
_UNWRITTEN_TOKEN = "<empty_output>"


def save_endless_model(size: str, folder: str) -> None:
    """Save the model in float32 with a stop token that it never writes, so every arm samples as many tokens."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODELS[size], eos_token=_UNWRITTEN_TOKEN)
    tokenizer.chat_template = None
    model = AutoModelForCausalLM.from_pretrained(MODELS[size], dtype=torch.float32)
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def word_tokens(tokenizer: Any) -> dict[int, str]:
    """Return the ids and texts of tokens that are a whole word, and so stay one token wherever they stand."""
    texts = {token: tokenizer.decode(token) for token in range(1000, 9000)}
    return {token: text for token, text in texts.items() if text[0] == " " and text[1:].isalpha()}


def random_prompts(tokenizer: Any, count: int, tokens: int) -> list[str]:
    """Return prompts of random words, so that no shared prefixes save Offleash any work."""
    words = list(word_tokens(tokenizer).values())
    prompts = ["".join(Random(index).choices(words, k=tokens)) for index in range(count)]
    assert {len(tokenizer.encode(prompt)) for prompt in prompts} == {tokens}
    return prompts


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1e-9 if sys.platform == "darwin" else 1024e-9
    )


def add_offleash_flags(parser: argparse.ArgumentParser, *, baseline: bool) -> None:
    parser.add_argument("--precision", choices=PRECISIONS, help="Offleash's. Default: its own default.")
    if baseline:
        parser.add_argument(
            "--baseline", help="Another checkout of Offleash to run: a folder or a git revision."
        )


@contextmanager
def checkout(baseline: str | None) -> Iterator[Path | None]:
    """Yield the `src` folder of another checkout of Offleash, which is given as a folder or a git revision."""
    if baseline is None:
        yield None
    elif Path(baseline, "src", "offleash").is_dir():
        yield Path(baseline, "src").resolve()
    else:
        command = ["git", "archive", baseline, "src/offleash"]
        archive = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True)
        if archive.returncode:
            sys.exit(f"--baseline {baseline} is neither a folder with src/offleash nor a git revision.")
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
            yield Path(folder, "src")


def apart(function: Any, python: str = sys.executable, source: Path | None = None, **arguments: Any) -> Any:
    """Call a benchmark's function in a new process of that Python. Its result is None if it fails.

    That process imports Offleash from the folder `source`, if one is given.
    """
    module = Path(function.__code__.co_filename).stem
    environment = os.environ | ({"PYTHONPATH": str(source)} if source else {})
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "result.json"
        call = [module, function.__name__, json.dumps(arguments), result]
        subprocess.run([python, __file__, *call], stdout=sys.stderr, env=environment)
        return json.loads(result.read_text()) if result.exists() else None


def required(function: Any, **arguments: Any) -> Any:
    """Call a function as `apart` does, and end the benchmark if it fails."""
    return apart(function, **arguments) or sys.exit(f"{function.__name__} failed.")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in chain((header, ["---"] + ["--:"] * (len(header) - 1)), rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    module, name, given, result = sys.argv[1:]
    Path(result).write_text(json.dumps(getattr(__import__(module), name)(**json.loads(given))))
