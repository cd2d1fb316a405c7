"""A test script reports each statement and each test that it defines to a session, which it knows as `__tests__`."""

from __future__ import annotations

import signal
from collections.abc import Callable
from functools import wraps

from .confinement import give_verdict
from .remote import Solution

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any, NoReturn


class TestSession:
    """Runs a suite's scripts and the tests that they define, and reports the first failure."""

    def __init__(self, solution: Solution, seconds: float) -> None:
        self.solution, self._seconds = solution, seconds
        self.part: int | None = None
        """The number of the suite's part that is running, once the solution has loaded."""
        self.checks_passed = 0
        self.already_run: set[Any] = set()
        self._collected: list[Any] = []
        self._error: BaseException | None = None
        self._where: list[int] = []

    def restart_clock(self) -> None:
        signal.setitimer(signal.ITIMER_REAL, self._seconds)

    def run_script(self, script: CodeType, names: dict[str, Any]) -> None:
        """Run a script, and then the tests that it has defined and not run."""
        self.checks_passed = self.solution.calls = 0
        try:
            exec(script, names)
        except SystemExit as stop:
            if stop.code:
                raise
        while self._collected:
            test = self._collected.pop(0)
            if isinstance(test, tuple):
                function, candidate = test
                function(candidate())
            elif test not in self.already_run:
                from .pytest_runner import run_test

                run_test(test, names, self)
        if not self.solution.calls:
            give_verdict(None, "The tests never call the solution.")
        if not self.checks_passed:
            give_verdict(False, "The tests ended before any of their checks ran.")

    def statement(self, where: int, is_check: bool, is_fatal: bool) -> _Statement:
        """Return a context manager that records the outcome of the statement at a line.

        An error in a fatal statement ends the run, even if the script would catch it.
        """
        return _Statement(self, where, is_check, is_fatal)

    def collect(self, function: Any) -> Any:
        if hasattr(function, "fixture_options"):
            return function
        self._collected.append(function)

        @wraps(function)
        def noting(*arguments: Any, **keywords: Any) -> Any:
            self.already_run.add(function)
            return function(*arguments, **keywords)

        return noting

    def collect_with(self, candidate: Callable[[], Any]) -> Callable[[Any], None]:
        return lambda function: self._collected.append((function, candidate))

    def collect_class(self, kind: Any) -> Any:
        if any(name.startswith("test") or name == "runTest" for name in dir(kind)):
            self._collected.append(kind)
        return kind

    def note_error(self, error: BaseException, where: int) -> None:
        if error is not self._error:
            self._error, self._where = error, []
        self._where.append(where)

    def fail(self, error: BaseException) -> NoReturn:
        is_ours = not hasattr(error, "from_solution")
        if is_ours and isinstance(error, (AssertionError, SystemExit)):
            why = self.solution.last_result()
        else:
            why = f"{type(error).__name__}: {error}"
        if is_ours and isinstance(error, ImportError):
            give_verdict(None, f"The tests cannot run: {why}")
        give_verdict(False, why, self.part, self._where if error is self._error else [])


class _Statement:
    def __init__(self, session: TestSession, where: int, is_check: bool, is_fatal: bool) -> None:
        self._session, self._where, self._is_check, self._is_fatal = session, where, is_check, is_fatal

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self._session.checks_passed += self._is_check
            return
        self._session.note_error(error, self._where)
        if self._is_fatal:
            self._session.fail(error)
