"""Running test functions and test classes as pytest does, with their parameters and fixtures."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from io import StringIO
from itertools import product
from types import SimpleNamespace
from typing import Any, NamedTuple

from .pytest_api import Mark, Skipped, param
from .session import TestSession


def run_test(test: Any, names: dict[str, Any], session: TestSession) -> None:
    """`test` is a function or a class, and `names` is the script's namespace."""
    _call_hook(names.pop("setup_module", None), sys.modules["__main__"])
    if _is_test_case(test):
        from .unittest_runner import run_test_case

        run_test_case(test, session)
    elif isinstance(test, type):
        _run_class(test, names)
    else:
        for parameters in _parameter_sets(getattr(test, "pytestmark", [])):
            hooks = names.get("setup_function"), names.get("teardown_function")
            _run_once(test, parameters, _fixtures_in(names), hooks)


def _is_test_case(test: Any) -> bool:
    unittest = sys.modules.get("unittest")
    return bool(unittest and isinstance(test, type) and issubclass(test, unittest.TestCase))


def _run_class(kind: Any, names: dict[str, Any]) -> None:
    if "test" not in kind.__name__.lower() or kind.__init__ is not object.__init__:
        return
    if any(map(_is_test_case, kind.__subclasses__())):
        return  # It is a mixin, whose tests run with those cases.
    members = {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}
    fixtures = _fixtures_in(members)
    _call_hook(getattr(kind, "setup_class", None), kind)
    for name in members:
        method = getattr(kind, name, None)
        if not name.startswith("test") or not callable(method) or name in fixtures:
            continue
        for parameters in _parameter_sets(
            [*getattr(method, "pytestmark", ()), *getattr(kind, "pytestmark", ())]
        ):
            instance = kind()
            available = {**_fixtures_in(names), **{each: getattr(instance, each) for each in fixtures}}
            setup = getattr(instance, "setup_method", None) or getattr(instance, "setup", None)
            hooks = setup, getattr(instance, "teardown_method", None)
            _run_once(getattr(instance, name), parameters, available, hooks)
    _call_hook(getattr(kind, "teardown_class", None), kind)


def _parameter_sets(marks: list[Mark]) -> Iterator[dict[str, Any]]:
    if any(mark.skips for mark in marks):
        return
    axes = [_axis(*mark.arguments, **mark.keywords) for mark in marks if mark.name == "parametrize"]
    for combination in product(*axes):
        yield {name: value for parameters in combination for name, value in parameters.items()}


def _axis(argnames: Any, argvalues: Any, indirect: Any = False, **options: Any) -> list[dict[str, Any]]:
    if indirect:
        raise ImportError("indirect parameters are not available in the sandbox")
    is_text = isinstance(argnames, str)
    names = argnames.replace(",", " ").split() if is_text else argnames
    axis = []
    for values in argvalues:
        if not isinstance(values, param):
            values = param(values) if is_text and len(names) == 1 else param(*values)
        if not any(mark.skips for mark in values.marks):
            axis.append(dict(zip(names, values.values)))  # noqa: B905
    return axis


def _fixtures_in(names: dict[str, Any]) -> dict[str, Any]:
    functions = {name: value for name, value in names.items() if inspect.isfunction(value)}
    return {name: function for name, function in functions.items() if hasattr(function, "fixture_options")}


def _run_once(
    test: Any, parameters: dict[str, Any], fixtures: dict[str, Any], hooks: tuple[Any, Any]
) -> None:
    """Run a test with one set of parameters, once for each choice of its fixtures' own `params`."""
    varied = [name for name, each in fixtures.items() if each.fixture_options.get("params")]
    for choice in product(*(fixtures[name].fixture_options["params"] for name in varied)):
        with suppress(Skipped), ExitStack() as teardown:
            values = _Fixtures(fixtures, parameters, dict(zip(varied, choice)), teardown)  # noqa: B905
            _call_hook(hooks[0], test)
            result = test(**values.arguments_of(test))
            if inspect.iscoroutine(result):
                import asyncio

                asyncio.run(result)
            _call_hook(hooks[1], test)


def _call_hook(hook: Any, subject: Any) -> None:
    if hook and inspect.signature(hook).parameters:
        hook(subject)
    elif hook:
        hook()


class _Fixtures:
    """The fixtures of one run of a test. Each is created anew, whatever scope it asks for."""

    def __init__(
        self,
        fixtures: dict[str, Any],
        parameters: dict[str, Any],
        chosen: dict[str, Any],
        teardown: ExitStack,
    ) -> None:
        self._fixtures = {"capsys": _capsys, "tmp_path": _tmp_path, **fixtures}
        self._values, self._chosen, self._teardown = dict(parameters), chosen, teardown
        for name, fixture in fixtures.items():
            if fixture.fixture_options.get("autouse"):
                self._value_of(name)

    def arguments_of(self, function: Any) -> dict[str, Any]:
        arguments = {}
        for name, parameter in inspect.signature(function).parameters.items():
            if name == "request":
                arguments[name] = SimpleNamespace(param=self._chosen.get(function.__name__))
            elif parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                arguments[name] = self._value_of(name)
        return arguments

    def _value_of(self, name: str) -> Any:
        if name not in self._values:
            if name not in self._fixtures:
                raise ImportError(f"the fixture {name} is not available in the sandbox")
            fixture = self._fixtures[name]
            arguments = self.arguments_of(fixture)
            if inspect.isgeneratorfunction(fixture):
                self._values[name] = self._teardown.enter_context(contextmanager(fixture)(**arguments))
            else:
                self._values[name] = fixture(**arguments)
        return self._values[name]


class _Captured(NamedTuple):
    out: str
    err: str


def _capsys() -> Iterator[SimpleNamespace]:
    def readouterr() -> Any:
        text = printed.getvalue()
        printed.seek(0)
        printed.truncate()
        return _Captured(text, "")

    with redirect_stdout(StringIO()) as printed:
        yield SimpleNamespace(readouterr=readouterr)


def _tmp_path() -> Iterator[Any]:
    from pathlib import Path
    from tempfile import TemporaryDirectory

    with TemporaryDirectory() as folder:
        yield Path(folder)
