"""Measure Swift's premise in lab:calculator, on development problems. Swift is not run.

    python studies/gates/swift.py FOLDER

The gate passes if, after RL on accuracy alone, cutting every check costs 10 points or more, while an oracle cuts
30% of the tokens for nothing. The oracle stops at the first pass that is right.
"""

import re
import sys
from pathlib import Path
from statistics import fmean

import offleash
from offleash.lab.worlds.checks import MARKERS
from offleash.records.files import whole_rows

run = offleash.train(
    "dr-grpo",
    model="lab:calculator",
    task="lab:calculator",
    task_option={"held_out": "dev"},
    steps=40,
    prompts_per_step=8,
    eval_limit=300,
    eval_samples=2,
    quiet=True,
    out=Path(sys.argv[1]),
).run
rows = list(whole_rows(max(run.glob("evals/*/*.jsonl"))))
unchecked, saved, needed = [], [], []
for row in rows:
    passes = re.split(f" (?=(?:{'|'.join(MARKERS)}) )", row["completion"].partition(" </think>")[0])
    right = [each.endswith(f"answer: {row['answer']} .") for each in passes]
    kept = right.index(True) + 1 if row["correct"] else len(passes)
    unchecked.append(row["correct"] and right[0])
    saved.append(sum(len(each.split()) for each in passes[kept:]))
    if row["correct"]:
        needed.append(sum(len(each.split()) for each in passes[:kept]) - 1)

print(f"pass@1 is {fmean(row['correct'] for row in rows):.1%}, and {fmean(unchecked):.1%} without any check.")
print(f"The oracle cuts {sum(saved) / sum(row['tokens'] for row in rows):.1%} of the tokens.")
print(f"The reasoning that it keeps has {min(needed)} to {max(needed)} tokens.")
