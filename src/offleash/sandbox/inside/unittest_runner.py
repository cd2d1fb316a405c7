"""Running `unittest` cases so that any failure ends the run, whichever runner the script has used."""

from __future__ import annotations

import unittest
from typing import Any

from .session import TestSession


def report_failures(session: TestSession) -> None:
    def failed(result: Any, test: Any, failure: Any) -> None:
        session.fail(failure[1])

    def subtest_ended(result: Any, test: Any, subtest: Any, failure: Any) -> None:
        if failure:
            session.fail(failure[1])

    def started(result: Any, test: Any) -> None:
        session.already_run.add((type(test), test.id()))
        usual_start(result, test)

    def main(*arguments: Any, **keywords: Any) -> Any:
        program = unittest.TestProgram(exit=False)  # More tests may follow it.
        return None if keywords.get("exit", True) else program

    usual_start = unittest.TestResult.startTest
    hooks = {"addError": failed, "addFailure": failed, "addSubTest": subtest_ended, "startTest": started}
    for name, hook in hooks.items():
        setattr(unittest.TestResult, name, hook)
    vars(unittest)["main"] = main


def run_test_case(kind: type[unittest.TestCase], session: TestSession) -> None:
    tests: Any = unittest.defaultTestLoader.loadTestsFromTestCase(kind)
    remaining = [test for test in tests if (kind, test.id()) not in session.already_run]
    unittest.TestSuite(remaining).run(unittest.TestResult())
