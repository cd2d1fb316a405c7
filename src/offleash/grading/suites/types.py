"""A suite has one part for each column of tests: a Python script, calls of a function, or a program's runs."""

from dataclasses import dataclass
from typing import Any

from offleash.grading.suites.tolerance import Tolerance


class UnusableTests(Exception):
    """A row has tests that cannot decide a verdict. The message says why, as a sentence."""


@dataclass(frozen=True, kw_only=True)
class Part:
    """A part holds the tests of one column, and says which of them the model may see."""

    private: bool = False
    """The model sees none of these tests."""
    hides_last: bool = True
    """The model never sees the last test, so that it cannot pass by learning the tests one by one."""

    def shows(self, index: int, count: int) -> bool:
        """Return whether the model may see the test at `index`, out of this part's `count` tests."""
        return not self.private and (index < count - 1 or not self.hides_last)


@dataclass(frozen=True)
class Script(Part):
    """This part is a Python script that checks the solution."""

    text: str
    names: tuple[str, ...]
    """The script uses these names from the solution without importing them."""


@dataclass(frozen=True)
class Call:
    """A call holds one test case's arguments and its expected result."""

    arguments: list[Any]
    keywords: dict[str, Any]
    expected: Any


@dataclass(frozen=True)
class Calls(Part):
    """This part calls one function on each case's arguments, and compares the results."""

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
    """This part runs the solution as a program on each case's standard input, and compares what it prints."""

    cases: tuple[tuple[str, str], ...]
    """Each case holds what the program reads, and what it must print."""


@dataclass(frozen=True)
class Suite:
    """A suite holds all of a problem's tests, and the code that they and the solution need first."""

    parts: tuple[Script | Calls | Runs, ...]
    """Public parts come first. Either all parts are `Runs`, or none is."""
    names: tuple[str, ...] = ()
    """The tests take these names from the solution."""
    entry_point: str = ""
    """This is an expression for the function under test, such as `add` or `Solution().add`."""
    setup: str = ""
    """This code runs before the scripts, in their process."""
    preamble: str = ""
    """This code runs before the solution, in its process."""
    stub: str = ""
    """This code ends in the function's signature, as HumanEval's prompts do."""
    starter_code: str = ""
    modules: tuple[str, ...] = ()
    """The tests import the solution under these names."""
    node_classes: tuple[str, ...] = ()
    """Objects of these classes are copied between the tests and the solution."""
    leetcode_imports: bool = False
    tolerance: Tolerance | None = None

    @property
    def uses_stdin(self) -> bool:
        return isinstance(self.parts[0], Runs)
