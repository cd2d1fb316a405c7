"""How well and how fast `grade` judges real solutions.

python benchmarks/grading.py MATH500_TEST.jsonl GSM8K_TRAIN.jsonl
"""

import json
import re
import sys
import time
from pathlib import Path

from math_verify import parse, verify

import offleash


def read(path: str) -> list[dict[str, str]]:
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def accuracy(problems: list[dict[str, str]]) -> None:
    own = offleash.grade([{"completion": row["solution"], "answer": row["answer"]} for row in problems])
    print(f"MATH-500 solutions accepted against their own answers: {own.correct} of {own.samples}")
    neighbours = zip(problems, problems[1:] + problems[:1], strict=True)
    crossed = [
        {"completion": a["solution"], "answer": b["answer"]}
        for a, b in neighbours
        if a["answer"] != b["answer"]
    ]
    other = offleash.grade(crossed)
    rejected = other.samples - other.correct - other.unknown
    print(f"Rejected against the next row's different answer: {rejected} of {other.samples}")


def speed(problems: list[dict[str, str]]) -> None:
    golds = [row["answer"] for row in problems]
    rows = [
        {"completion": re.sub("<<.*?>>", "", gold).replace("####", "The answer is"), "answer": gold}
        for gold in golds
    ]
    started = time.perf_counter()
    result = offleash.grade(rows)
    ours = len(rows) / (time.perf_counter() - started)
    started = time.perf_counter()
    for row in rows:
        verify(parse(row["answer"].rpartition("####")[2]), parse(row["completion"]))
    theirs = len(rows) / (time.perf_counter() - started)
    print(
        f"GSM8K: {result.correct} of {len(rows)} accepted, {ours:,.0f} rows/s, {ours / theirs:.1f}× math-verify alone"
    )


if __name__ == "__main__":
    accuracy(read(sys.argv[1]))
    speed(read(sys.argv[2]))
