"""Runs a problem's tests, and calls the solution in another process. That one never sees them, or the verdict."""

from __future__ import annotations

import builtins
import json
import os
import signal
import sys

from .candidate import serve
from .confinement import confine, tell
from .values import decode, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_TESTS = "tests"
_LONGEST_REPLY, _LONGEST_SHOWN = 1 << 24, 200


def main() -> None:
    seconds = confine()
    solution = _Solution()  # Before the tests are read, so that they are not in its memory.
    job = json.loads(sys.stdin.buffer.readline())
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    signal.signal(signal.SIGALRM, lambda *_: _end(False, f"It took more than {seconds:g} s."))
    signal.setitimer(signal.ITIMER_REAL, seconds)
    names: dict[str, Any] = {"__name__": _TESTS}
    try:
        exec(job["setup"], names)
        tests = compile(job["tests"], _TESTS, "exec")
    except Exception as error:
        _end(None, f"The tests cannot run: {type(error).__name__}: {error}")
    try:
        for source in job["sources"]:
            solution.ask("run", source)
        names.update({name: solution.ask("find", name) for name in job["names"]})
        exec(tests, names)
    except BaseException as error:
        lines, trace = [], error.__traceback__
        while trace:
            lines += [trace.tb_lineno] if trace.tb_frame.f_code.co_filename == _TESTS else []
            trace = trace.tb_next
        own = isinstance(error, AssertionError) and error is not solution.raised
        _end(False, solution.last_result() if own else f"{type(error).__name__}: {error}", lines)
    _end(True) if solution.calls else _end(None, "The tests never call the solution.")


def _end(passed: bool | None, why: str = "", lines: list[int] | None = None) -> NoReturn:
    """At once, so that no `except` in a test can turn it into a pass."""
    tell({"passed": passed, "why": why[:1000], "lines": lines or []})
    os._exit(0)


class _Solution:
    def __init__(self) -> None:
        (asked, ask), (hear, answered) = os.pipe(), os.pipe()
        if not os.fork():
            try:
                for standard in range(3):
                    os.dup2(os.open(os.devnull, os.O_RDWR), standard)
                os.close(ask)
                os.close(hear)
                serve(open(asked, "rb"), open(answered, "wb"))  # noqa: SIM115
            finally:
                os._exit(0)
        os.close(asked)
        os.close(answered)
        self._requests, self._replies = open(ask, "wb"), open(hear, "rb")  # noqa: SIM115
        self.calls = 0
        self.raised: Exception | None = None
        self._result: Any = None

    def ask(self, operation: str, *arguments: Any) -> Any:
        request = json.dumps([operation, encode(arguments, _number_of)])
        try:
            self._requests.write(request.encode() + b"\n")
            self._requests.flush()
            failure, content = json.loads(self._replies.readline(_LONGEST_REPLY))
            if failure is None:
                return decode(content, lambda number: _Remote(self, number))
            kind = getattr(builtins, failure)
            # A StopIteration could end a test's loop early. Some other errors take more than a message.
            usual = issubclass(kind, Exception) and not issubclass(kind, (StopIteration, UnicodeError))
            self.raised = (kind if usual else ValueError)(str(content))
        except Exception:
            _end(False, "The program exited before the tests were over, or returned too much.")
        assert self.raised
        raise self.raised

    def call(self, function: _Remote, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        self.calls += 1
        self._result, afterwards = self.ask("call", function, arguments, keywords)
        for ours, theirs in zip(arguments, afterwards):  # noqa: B905
            if type(ours) is type(theirs) and isinstance(ours, (list, dict, set)) and ours != theirs:
                ours.clear()
                ours.extend(theirs) if isinstance(ours, list) else ours.update(theirs)
        return self._result

    def last_result(self) -> str:
        try:
            return f"The last call returned {repr(self._result)[:_LONGEST_SHOWN]}."
        except ValueError:
            return "The last call returned a huge number."


class _Remote:
    """An object in the solution's process. It equals nothing but itself."""

    _solution: _Solution
    _number: int

    def __init__(self, solution: _Solution, number: int) -> None:
        vars(self).update(_solution=solution, _number=number)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._solution.call(self, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._solution.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._solution.ask("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._solution.ask("getitem", self, key)

    def __iter__(self) -> Any:
        return iter(self._solution.ask("list", self))

    def __len__(self) -> Any:
        return self._solution.ask("len", self)

    def __bool__(self) -> Any:
        return self._solution.ask("bool", self)

    def __repr__(self) -> str:
        return "an object"


def _number_of(value: Any) -> int:
    if not isinstance(value, _Remote):
        _end(None, f"A test passes a {type(value).__name__}, and only data can reach the solution.")
    return value._number
