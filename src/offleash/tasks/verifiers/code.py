"""Python code against a problem's tests. The verdict is reached outside the code's own process.

Feedback never tells of a problem's last test, so that a model cannot pass by learning the tests one by one.
"""

import ast
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from offleash.records.problem import Problem
from offleash.tasks.sandbox.cell import Cell, Sandbox
from offleash.tasks.sandbox.shell import Shell
from offleash.tasks.suites import Asserts, Pairs, suite_of, whole_program
from offleash.tasks.verifiers.base import Attempt, Verdict, Verifier
from offleash.text.code_blocks import code_blocks
from offleash.text.reasoning import reply_of

_HIDDEN = "It failed a hidden test."
_LONGEST_SHOWN = 300


class CodeVerifier(Verifier):
    name = "code"

    def __init__(self, sandbox: Sandbox) -> None:
        sandbox.check()
        self._sandbox = sandbox

    def accepts(self, gold: Any) -> bool:
        return True  # The tests are in other columns.

    def verify(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        threads = ThreadPoolExecutor(cores())
        try:
            return list(threads.map(self._verdict, attempts))
        finally:
            threads.shutdown(cancel_futures=True)

    def source(self, problem: Problem) -> str | None:
        return suite_source(suite_of(problem.columns))

    def _verdict(self, attempt: Attempt) -> Verdict:
        if (suite := suite_of(attempt.problem.columns)) is None:
            return Verdict(None)
        reply = reply_of(attempt.completion, attempt.in_reasoning)
        return Verdict(False) if attempt.truncated else judge_reply(reply, suite, self._sandbox)


def cores() -> int:
    """More checks at once than these would eat into each other's time limits."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def suite_source(suite: Asserts | Pairs | None) -> str | None:
    if isinstance(suite, Pairs):
        return "\n".join(f"Input:\n{given}\nOutput:\n{wanted}" for given, wanted in suite.cases)
    return suite.tests.strip() if suite else None


def code_in(reply: str, suite: Asserts | Pairs | None) -> str:
    """The last block of Python that defines what the tests call, or else the last block, or the whole reply."""
    blocks = code_blocks(reply, ("python", "python3", "py", "")) or [reply.rstrip()]
    headings = [f"{kind} {name}" for name in getattr(suite, "names", ()) for kind in ("def", "class")]
    return next((block for block in reversed(blocks) if any(each in block for each in headings)), blocks[-1])


def judge_reply(reply: str, suite: Asserts | Pairs, sandbox: Sandbox) -> Verdict:
    code = code_in(reply, suite)
    if not code.strip():
        return Verdict(False, feedback="The reply holds no code.")
    passed, feedback = (
        _run_pairs(code, suite, sandbox) if isinstance(suite, Pairs) else _run_asserts(code, suite, sandbox)
    )
    return Verdict(passed, code, feedback=feedback or None)


def _run_asserts(code: str, suite: Asserts, sandbox: Sandbox) -> tuple[bool | None, str]:
    job = {**vars(suite), "sources": [suite.stub, whole_program(suite.stub, code)]}
    with Cell(sandbox, "referee") as cell:
        result = cell.ask(job)
    if result is None:
        return False, "It took too long, or brought the sandbox down."
    if not result["lines"]:
        return result["passed"], result["why"]
    checks = suite.checks()
    failed = [
        each for each in checks for line in result["lines"] if each.lineno <= line <= (each.end_lineno or 0)
    ]
    if checks and (checks[-1] in failed or (not failed and result["lines"][-1] > _end_of_shown(checks))):
        return False, _HIDDEN
    test = ast.get_source_segment(suite.tests, failed[-1]) if failed else None
    return False, f"It failed `{test[:_LONGEST_SHOWN]}`. {result['why']}" if test else result["why"]


def _end_of_shown(checks: Sequence[ast.Assert]) -> int:
    return checks[-2].end_lineno or 0 if len(checks) > 1 else 0


def _run_pairs(code: str, suite: Pairs, sandbox: Sandbox) -> tuple[bool, str]:
    """The expected output never enters the sandbox."""
    with closing(Shell(sandbox, {"solution.py": code.encode(errors="replace").decode()})) as shell:
        for number, (given, wanted) in enumerate(suite.cases, 1):
            command, room = ("python3", "solution.py"), 2 * len(wanted.encode(errors="replace"))
            ran = shell.run(command, stdin=given, errors=False, most_output=room)
            if not ran.succeeded or _plain(ran.output) != _plain(wanted):
                if number == len(suite.cases):
                    return False, _HIDDEN
                ran = shell.run(command, stdin=given) if ran.status else ran  # Again, for its error message.
                shown = (text[-_LONGEST_SHOWN:] for text in (given, wanted, ran.report))
                return False, "On the input\n{}\nit should print\n{}\nbut gave\n{}".format(*shown)
    return True, ""


def _plain(output: str) -> list[str]:
    return [line.rstrip() for line in output.strip().splitlines()]
