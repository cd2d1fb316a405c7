"""Running Python code against a problem's tests. The verdict is reached outside the code's process."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from offleash.grading.suites import Suite, UnusableTests, read_suite, suite_of
from offleash.grading.suites.running import run_suite
from offleash.grading.suites.showing import suite_source
from offleash.grading.suites.submission import code_in
from offleash.grading.suites.trial import check_empty_solution_fails, with_tests
from offleash.grading.verifiers.base import Attempt, Verdict, Verifier
from offleash.records.problem import AnyProblemSet, Problem
from offleash.sandbox.process import Sandbox


class CodeVerifier(Verifier):
    name, rules_version, reads_columns = "code", 3, True

    def __init__(self, sandbox: Sandbox) -> None:
        sandbox.check()
        self._sandbox = sandbox

    def check(self, problems: AnyProblemSet) -> AnyProblemSet:
        return check_empty_solution_fails(with_tests(problems), self._sandbox, cores())

    def verify(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        threads = ThreadPoolExecutor(cores())
        try:
            return list(threads.map(self.verify_one, attempts))
        finally:
            threads.shutdown(cancel_futures=True)

    def source(self, problem: Problem) -> str | None:
        return suite_source(suite_of(problem.columns, problem.prompt))

    def verify_one(self, attempt: Attempt) -> Verdict:
        try:
            suite = read_suite(attempt.problem.columns, attempt.problem.prompt)
        except UnusableTests as error:
            return Verdict(None, feedback=str(error))
        if suite is None:
            return Verdict(None)
        return Verdict(False) if attempt.truncated else judge_reply(attempt.reply, suite, self._sandbox)


def cores() -> int:
    """Running more checks at once than there are usable cores would eat into their time limits."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def judge_reply(reply: str, suite: Suite, sandbox: Sandbox) -> Verdict:
    code = code_in(reply, suite)
    if not code.strip():
        return Verdict(False, feedback="The reply holds no code.")
    passed, feedback = run_suite(code, suite, sandbox)
    return Verdict(passed, code, feedback=feedback or None)
