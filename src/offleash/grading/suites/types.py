"""A suite has one part for each column of tests: a Python script, calls of a function, or a program's runs."""

from dataclasses import dataclass
from typing import Any

from offleash.grading.suites.tolerance import Tolerance


class UnusableTests(Exception):
    """A row has tests that cannot decide a verdict. The message says why, as a sentence."""


@dataclass(frozen=True, kw_only=True)
class Part:
    """The tests of one column, and which of them the model may see."""

    private: bool = False
    """The model sees none of these tests."""
    hides_last: bool = True
    """The model never sees the last test, so that it cannot pass by learning the tests one by one."""

    def shows(self, index: int, count: int) -> bool:
        return not self.private and (index < count - 1 or not self.hides_last)


@dataclass(frozen=True)
class Script(Part):
    text: str
    names: tuple[str, ...]
    """What the script uses from the solution without importing it."""


@dataclass(frozen=True)
class Call:
    arguments: list[Any]
    keywords: dict[str, Any]
    expected: Any


@dataclass(frozen=True)
class Calls(Part):
    """Calls one function on each case's arguments, and compares the results."""

    function: str
    in_class: bool
    """The function is a method of `Solution`."""
    cases: tuple[Call, ...]
    wrapped: bool
    """Each expected result is a list of one item, which may be APPS's wrapping."""

    def as_assert(self, index: int) -> str:
        case = self.cases[index]
        arguments = [
            *map(repr, case.arguments),
            *(f"{key}={value!r}" for key, value in case.keywords.items()),
        ]
        function = f"Solution().{self.function}" if self.in_class else self.function
        expected = case.expected[0] if self.wrapped else case.expected
        return f"assert {function}({', '.join(arguments)}) == {expected!r}"


@dataclass(frozen=True)
class Runs(Part):
    """Runs the solution as a program on each case's standard input, and compares what it prints."""

    cases: tuple[tuple[str, str], ...]
    """What the program reads, and what it must print."""


@dataclass(frozen=True)
class Suite:
    """All of a problem's tests, and the code that they and the solution need first."""

    parts: tuple[Script | Calls | Runs, ...]
    """Public parts come first. Either all parts are `Runs`, or none is."""
    names: tuple[str, ...] = ()
    """What the tests take from the solution."""
    entry_point: str = ""
    """An expression for the function under test, such as `add` or `Solution().add`."""
    setup: str = ""
    """Runs before the scripts, in their process."""
    preamble: str = ""
    """Runs before the solution, in its process."""
    stub: str = ""
    """Code that ends in the function's signature, as HumanEval's prompts do."""
    starter_code: str = ""
    modules: tuple[str, ...] = ()
    """The names under which the tests import the solution."""
    node_classes: tuple[str, ...] = ()
    """Objects of these classes are copied between the tests and the solution."""
    leetcode_imports: bool = False
    tolerance: Tolerance | None = None

    @property
    def uses_stdin(self) -> bool:
        return isinstance(self.parts[0], Runs)
