"""Measure VARL's premise on SmolLM2-135M-Instruct, with bugs planted in MBPP's short functions. VARL is not run.

    python studies/plant_bugs.py MBPP.jsonl runs/bugs
    python studies/gates/varl.py runs/bugs

The gate passes if the base fixes 15% to 60% of the bugs, SFT gains under half of what RLVR gains, RLVR stays
below 85% with edits twice a human's, and the size of an edit tells RLVR's from a human's 70% of the time.
The lower bound only has to give RL a signal: at 15%, up to half of the groups of four have a success.
"""

import sys
from pathlib import Path
from typing import Any

import offleash
from offleash.records.files import whole_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED: dict[str, Any] = {
    "env": "bugfix",
    "max_new_tokens": 80,
    "stop": "\n```\n",  # The model goes on to explain its fix, and would be cut off.
    "temperature": 0.7,
    "quiet": True,
}


def size_tells_apart(samples: Path) -> float:
    """Return the best accuracy of a threshold on size, between the passing edits and the humans' for the same bugs."""
    sizes = [row["measures"] for row in whole_rows(samples) if row["correct"]]
    ours, humans = ([each[name] for each in sizes] for name in ("edit_size", "human_edit_size"))
    hits = (
        sum(size > limit for size in ours) + sum(size <= limit for size in humans) for limit in {0, *humans}
    )
    return max(hits) / (2 * len(sizes))


def measure(name: str, model: Any, bugs: Path) -> None:
    samples = bugs / "gate" / f"{name}.jsonl"
    found = offleash.evaluate(**SHARED, model=model, data=bugs / "dev.jsonl", samples=3, out=samples)
    print(
        f"{name} passes {found.pass_at_k[1]:.0%}, with {found.measures}. "
        f"Size tells its edits from a human's {size_tells_apart(samples):.0%} of the time.",
        flush=True,
    )


def main(bugs: Path) -> None:
    measure("base", MODEL, bugs)
    for recipe, own in (("sft", {}), ("dr-grpo", {"group_size": 4})):
        run = offleash.train(
            recipe,
            **SHARED,
            **own,
            model=MODEL,
            data=bugs / "train.jsonl",
            steps=16,
            prompts_per_step=4,
            lr=1e-5,
            no_eval=True,
            out=bugs / "gate" / recipe,
        )
        measure(recipe, run.model, bugs)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
