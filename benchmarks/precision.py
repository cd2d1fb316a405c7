"""Train SmolLM2-135M-Instruct on sums in float32 and in bfloat16, and compare what the saved models have learned.

Both are then evaluated exactly, in float32. The runs stay in --out, so the benchmark can be stopped and resumed.
"""

import argparse
import tomllib
from pathlib import Path
from statistics import fmean

from floors import this_processor
from rivals import print_table

import offleash

STUDY = tomllib.loads((Path(__file__).parents[1] / "studies" / "sums.toml").read_text())
[LR] = STUDY["arms"]["MaxRL"]["sweep"]["lr"]
GAP = "sampling/sampling_logp_difference/mean"


def row_of(precision: str, seed: int, out: Path) -> list[object]:
    options = STUDY["settings"] | {"lr": LR, "steps": STUDY["budget"]["steps"], "seed": seed}
    run = offleash.train("maxrl", **options, precision=precision, out=out / f"{precision}-{seed}", quiet=True)
    exact = offleash.evaluate(
        model=run.model,
        task="sums",
        limit=options["eval_limit"],
        samples=1,
        precision="float32",
        out=out / f"{precision}-{seed}.jsonl",
        quiet=True,
    ).exact_pass_at_k
    gaps = [row[GAP] for row in run.metrics if GAP in row]
    return [precision, seed, f"{exact[1]:.1%}", f"{exact[256]:.1%}", f"{fmean(gaps):.1e}", f"{max(gaps):.1e}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/precision"))
    parser.add_argument("--precisions", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--seeds", nargs="+", type=int, default=STUDY["seeds"])
    given = parser.parse_args()
    print(this_processor())
    rows = [row_of(precision, seed, given.out) for seed in given.seeds for precision in given.precisions]
    print_table(("Precision", "Seed", "pass@1", "pass@256", "Mean gap", "Largest of a step"), rows)
