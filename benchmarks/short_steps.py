"""Time steps of SmolLM2-135M-Instruct on real tasks with short replies, with all weights and with a LoRA.

    python benchmarks/short_steps.py MAWPS_TRAIN.csv COMMONGEN_TRAIN.parquet --baseline REVISION

The tasks are those of studies/real_tasks.py. Rounding makes two versions sample other tokens, so the work is equal
only on average. The learning rate is too low to change the replies, and the first steps are not timed.
"""

import argparse
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from floors import this_processor
from rivals import MODELS, add_offleash_flags, checkout, print_table, required

sys.path.insert(0, str(Path(__file__).parents[1] / "studies"))
from real_tasks import SETTINGS, TASKS

RECIPES = {"equations": "maxrl", "sentences": "grpo"}
UNTIMED = 2


def run(task: str, file: str, steps: int, **options: Any) -> dict[str, Any]:
    import offleash
    from offleash.processes import claim_process

    claim_process()  # The command line does this too.
    rows: list[dict[str, Any]] = []

    def record(metrics: dict[str, Any]) -> None:
        rows.append(metrics)
        if len(rows) == UNTIMED + steps:
            raise SystemExit

    options |= {"model": MODELS["135M"], "data": list(TASKS[task](Path(file))), "lr": 1e-8, **SETTINGS[task]}
    with tempfile.TemporaryDirectory() as out, suppress(SystemExit):
        offleash.train(RECIPES[task], **options, no_eval=True, out=out, callbacks=[record], quiet=True)
    means = {name: fmean(row[name] for row in rows[UNTIMED:]) for name in ("step_time", "sampling_time")}
    return means | {"tokens": (rows[-1]["generated_tokens"] - rows[UNTIMED - 1]["generated_tokens"]) / steps}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for task in RECIPES:
        parser.add_argument(task, help="Its public file.")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--lora-ranks", type=int, nargs="+", default=[0, 16])
    add_offleash_flags(parser, baseline=True)
    given, table = parser.parse_args(), []
    print(this_processor())
    with checkout(given.baseline) as baseline:
        for task, rank in ((task, rank) for task in RECIPES for rank in given.lora_ranks):
            shared = {"task": task, "file": getattr(given, task), "steps": given.steps, "lora_rank": rank}
            ours = required(run, **shared, precision=given.precision)
            figures = [f"{ours['tokens']:.0f}", f"{ours['step_time']:.2f}", f"{ours['sampling_time']:.2f}"]
            if baseline:
                earlier = required(run, source=baseline, **shared, precision=given.precision)["step_time"]
                figures += [f"{earlier:.2f}", f"{earlier / ours['step_time']:.2f}×"]
            table.append((task, rank or "none", *figures))
    header = (
        "Task",
        "LoRA",
        "Tokens sampled",
        "Step, s",
        "Of which sampling",
        "The baseline's step",
        "Speed-up",
    )
    print_table(header[: len(table[0])], table)
