"""Run the sandbox on public solutions: `python benchmarks/sandbox.py MBPP.jsonl HUMANEVALFIX.jsonl`."""

import sys
import time
from collections.abc import Sequence
from typing import Any

from offleash.data.formats.tables import read_rows
from offleash.grading.verifiers.base import Attempt
from offleash.grading.verifiers.code import CodeVerifier, cores
from offleash.records.problem import Problem
from offleash.sandbox.process import Sandbox

SHORT = {
    "test_list": ["assert add(1, 2) == 3", "assert add(0, 0) == 0"],
    "code": "def add(a, b): return a + b",
}


def check(name: str, rows: Sequence[dict[str, Any]], column: str, expected: bool) -> None:
    attempts = [Attempt(Problem("", "", columns=row), f"```python\n{row[column]}\n```") for row in rows]
    verifier, started = CodeVerifier(Sandbox()), time.perf_counter()
    verdicts = verifier.verify(attempts)
    rate = len(rows) / (time.perf_counter() - started)
    print(f"{name}: {sum(bool(each.correct) for each in verdicts)} of {len(rows)} pass, {rate:.1f} a second")
    for row, verdict in zip(rows, verdicts, strict=True):
        if verdict.correct is not expected:
            print(f"  {row['task_id']}: {verdict.correct}, {verdict.feedback}")


if __name__ == "__main__":
    mbpp, humaneval = ([row.values for row in read_rows(path, expected=["prompt"])] for path in sys.argv[1:3])
    print(f"On {cores()} cores")
    check("Short checks", [SHORT] * 400, "code", True)
    check("MBPP's solutions", mbpp, "code", True)
    check("HumanEval's solutions", humaneval, "canonical_solution", True)
    check("HumanEvalFix's bugs", humaneval, "buggy_solution", False)
