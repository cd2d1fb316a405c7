"""The commonly used parts of `pytest`, which tests get when they import it, since the sandbox lacks it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Number
from types import SimpleNamespace
from typing import Any, NoReturn


class Skipped(BaseException):
    """A test has asked not to be run."""


class Mark:
    def __init__(self, name: str, arguments: tuple[Any, ...] = (), keywords: Any = None) -> None:
        self.name, self.arguments, self.keywords = name, arguments, keywords or {}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) == 1 and callable(arguments[0]) and not keywords:
            test = arguments[0]
            test.pytestmark = [*getattr(test, "pytestmark", ()), self]
            return test
        return Mark(self.name, arguments, keywords)

    @property
    def skips(self) -> bool:
        if self.name in ("skipif", "xfail") and self.arguments:
            return bool(self.arguments[0])
        return self.name in ("skip", "xfail")


class _Marks:
    def __getattr__(self, name: str) -> Mark:
        return Mark(name)


mark = _Marks()


class param:
    def __init__(self, *values: Any, marks: Any = (), id: str | None = None) -> None:
        self.values, self.marks = values, [marks] if isinstance(marks, Mark) else list(marks)


class approx:
    def __init__(
        self, expected: Any, rel: float | None = None, abs: float | None = None, nan_ok: bool = False
    ) -> None:
        self._expected, self._nan_ok = expected, nan_ok
        self._absolute = 1e-12 if abs is None else abs
        # As in pytest, an absolute tolerance alone turns the relative one off.
        self._relative = rel if rel is not None else 1e-6 if abs is None else 0.0

    def __eq__(self, actual: object) -> bool:
        return self._matches(actual, self._expected)

    def _matches(self, actual: Any, expected: Any) -> bool:
        if isinstance(expected, dict):
            if not isinstance(actual, dict) or actual.keys() != expected.keys():
                return False
            return all(self._matches(actual[key], expected[key]) for key in expected)
        if isinstance(expected, (list, tuple)):
            if not isinstance(actual, (list, tuple)) or len(actual) != len(expected):
                return False
            return all(map(self._matches, actual, expected))
        if actual == expected:
            return True
        if not all(isinstance(each, Number) and not isinstance(each, bool) for each in (actual, expected)):
            return False
        actual, expected = complex(actual), complex(expected)
        if expected != expected:
            return self._nan_ok and actual != actual
        allowed = max(self._absolute, self._relative * abs(expected))
        return bool(abs(actual - expected) <= allowed < float("inf"))


def raises(kind: Any, *call: Any, match: str | None = None, **keywords: Any) -> Any:
    if not call:
        return _raising(kind, match)
    with _raising(kind, match) as caught:
        call[0](*call[1:], **keywords)
    return caught


@contextmanager
def _raising(kind: Any, pattern: str | None) -> Iterator[SimpleNamespace]:
    def match(pattern: str) -> bool:
        assert re.search(pattern, str(caught.value))
        return True

    caught = SimpleNamespace(match=match)
    try:
        yield caught
    except kind as error:
        caught.value, caught.type = error, type(error)
        match(pattern or "")
    else:
        fail()


def fixture(function: Any = None, **options: Any) -> Any:
    def declare(function: Callable[..., Any]) -> Callable[..., Any]:
        vars(function)["fixture_options"] = options
        return function

    return declare(function) if function else declare


def fail(reason: str = "", **options: Any) -> NoReturn:
    raise AssertionError(reason)


def skip(reason: str = "", **options: Any) -> NoReturn:
    raise Skipped(reason)


def main(*arguments: Any, **keywords: Any) -> int:
    return 0  # The session runs every test once the script has ended.


def __getattr__(name: str) -> NoReturn:
    if name.startswith("__"):
        raise AttributeError(name)
    raise ImportError(f"pytest.{name} is not available in the sandbox")
