"""Finding every cell of a row that holds tests, however it is named, nested or encoded."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from typing import Any

from offleash.grading.suites.compressed import decompress, is_compressed
from offleash.grading.suites.types import UnusableTests
from offleash.records.columns import is_missing, plain_name, structured
from offleash.replies.code_blocks import code_blocks

# These patterns match names in snake case. The first group says whose tests they are.
_TESTS = re.compile(
    r"(?:(\w+?)_)??(?:(?:unit_?)?tests?(?:_?(?:cases?|list|code|suite|script))?"
    r"|asserts?|assertions?|assert_cases?|input_output|pytest)(?:_(public|private|hidden))?"
)
_NESTED_TESTS = re.compile(r"(?:(public|private|hidden|generated)|functional|cases)()")
_INPUTS = re.compile(r"(?:(\w+)_)?(?:inputs?|stdin)")
_NOT_OF_TESTS = re.compile(r"(?:n|num|number_of|has|is|total|passed|failed|passing|failing)_")
_HELD_BACK = re.compile(r"hidden|private|secret")
_PUBLIC = {"public", "example", "sample", "visible"}
_ORDINARY = {"", "test", "all", "python"}

_CONTAINERS = {"verification_info", "reward_model", "extra_info", "metadata", "verifier_metadata", "info"}
_GOLDS = {"ground_truth", "answer", "gold", "gts", "gold_answer", "expected_answer", "target", "label"}
_INPUT_KEYS = ("input", "inputs", "stdin", "args", "arguments")
_OUTPUT_KEYS = ("output", "outputs", "stdout", "expected_output", "expected_outputs", "expected")
_HINTS_OF_TESTS = ("put", "std", "test", "assert")
_TEST_CODE = re.compile(
    r"^[ \t]*+(?:assert\b[^\n(]{0,200}[\w(]\(|def (?:test\w*|check)\(|(?:import|from) (?:unittest|pytest)\b)",
    re.MULTILINE,
)


class Visibility(IntEnum):
    """Tests run in this order."""

    PUBLIC = 0
    ORDINARY = 1
    PRIVATE = 2


@dataclass(frozen=True)
class Pair:
    """One test case's input and expected output, as the row has them."""

    input: Any
    output: Any
    kind: str = ""
    """The row may say how the input is given, as in `stdin` or `functional`."""
    function: str = ""


@dataclass(frozen=True)
class Cell:
    """The tests in one cell of a row, as a Python script or as a list of cases."""

    column: str
    visibility: Visibility
    content: str | list[Pair]
    is_gold: bool = False
    in_two_lists: bool = False


@dataclass
class Found:
    """A row's tests, and its other fields from any depth, under their normalised names."""

    cells: list[Cell] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)

    def get(self, *names: str) -> Any:
        for name in map(plain_name, names):
            if name in self.fields:
                return self.fields[name]
        return None

    def text(self, *names: str) -> str:
        value = self.get(*names)
        return value if isinstance(value, str) else ""


def fields_of(columns: Mapping[str, Any]) -> Found:
    """Read a row's top-level columns, without parsing its tests."""
    found = Found()
    for name, value in columns.items():
        if not _is_empty(value):
            found.fields.setdefault(_plain(name), value)
    return found


def find_tests(columns: Mapping[str, Any]) -> Found:
    found = Found()
    _search(columns, found, within=None)
    # The prompt may show the first test, which MBPP and similar datasets keep in `test_list`.
    found.cells.sort(key=lambda cell: (cell.visibility, cell.is_gold, _plain(cell.column) != "testlist"))
    return found


def _search(values: Mapping[str, Any], found: Found, within: Cell | None) -> None:
    """Look through a row or an object in it. `within` is the cell of tests that the object lies in, if any."""
    for name, value in fields_of(values).fields.items():
        found.fields.setdefault(name, value)
    by_name = {_snake_case(name): value for name, value in values.items()}
    for name, value in by_name.items():
        if _is_empty(value) or isinstance(value, int | float) or _NOT_OF_TESTS.match(name):
            continue  # A number is a count of tests, or a flag.
        if named := _TESTS.fullmatch(name) or (within and _NESTED_TESTS.fullmatch(name)):
            _read(_decoded(value), _cell(name, named[1] or named[2], within), found)
        elif named := _INPUTS.fullmatch(name):
            _read_two_lists(by_name, name, named[1] or "", found, within)
        elif name in _GOLDS and holds_tests(value):
            _read(_decoded_gold(value), Cell(name, Visibility.ORDINARY, "", is_gold=True), found)
        elif name in _CONTAINERS and isinstance(inner := structured(value), Mapping):
            _search(inner, found, within)
        elif name == "verification_info":
            raise UnusableTests("`verification_info` is not an object.")


def _cell(name: str, qualifier: str | None, within: Cell | None) -> Cell:
    if qualifier in _PUBLIC:
        visibility = Visibility.PUBLIC
    elif (qualifier or "") in _ORDINARY:
        visibility = within.visibility if within else Visibility.ORDINARY
    else:
        visibility = Visibility.PRIVATE
    return Cell(within.column if within else name, visibility, "", is_gold=bool(within and within.is_gold))


def _read(value: Any, place: Cell, found: Found) -> None:
    if _is_empty(value):
        return
    if isinstance(value, Mapping):
        before = len(found.cells)
        _search(value, found, place)
        has_content = any(not _is_empty(each) for key, each in value.items() if key != "fn_name")
        if len(found.cells) == before and has_content:
            raise _unknown_form(place)
        return
    items = [structured(each) for each in value] if isinstance(value, list | tuple) else [value]
    if all(isinstance(each, str) for each in items):
        text = "\n".join(items)
        if text.lstrip().startswith("```"):
            text = "\n".join(code_blocks(text, ("python", "py", ""))) or text
        found.cells.append(Cell(place.column, place.visibility, text, place.is_gold))
    elif pairs := pairs_in(items):
        found.cells.append(Cell(place.column, place.visibility, pairs, place.is_gold))
    else:
        raise _unknown_form(place)


def pairs_in(items: Any) -> list[Pair]:
    """Empty unless every item is a test case."""
    pairs = []
    for item in items if isinstance(items, list) else ():
        if isinstance(item, list | tuple) and len(item) == 2:
            pairs.append(Pair(*item))
            continue
        if not isinstance(item, Mapping):
            return []
        given = next((key for key in _INPUT_KEYS if key in item), None)
        wanted = next((key for key in _OUTPUT_KEYS if key in item), None)
        if given is None or wanted is None:
            return []
        kind = item.get("testtype") or item.get("type") or ("stdin" if given == "stdin" else "")
        pairs.append(Pair(item[given], item[wanted], str(kind).lower(), str(item.get("fn_name") or "")))
    return pairs


def _read_two_lists(
    by_name: Mapping[str, Any], name: str, qualifier: str, found: Found, within: Cell | None
) -> None:
    """Add the cases of `inputs` beside `outputs`, or of `hidden_inputs` beside `hidden_outputs`."""
    if name == "input" and not within:
        return  # In a row this is the prompt.
    place = _cell(name, qualifier.removesuffix("_test"), within)
    surely_tests = bool(within or _HELD_BACK.match(qualifier))
    partners = [f"{qualifier}_{key}" for key in _OUTPUT_KEYS]
    if not qualifier or (qualifier == "test" and "inputs" not in by_name):
        partners += _OUTPUT_KEYS
    partner = next((key for key in partners if key in by_name), None)
    if partner is None:
        if name == "plus_input":
            raise UnusableTests("`plus_input` has no outputs. Use EvalPlus's files with a `test` column.")
        if surely_tests:
            raise UnusableTests(f"`{place.column}` has inputs without outputs.")
        return
    inputs, outputs = structured(by_name[name]), structured(by_name[partner])
    if surely_tests and not name.endswith("s") and isinstance(inputs, str):
        inputs, outputs = [inputs], [by_name[partner]]
    if not (isinstance(inputs, list) and isinstance(outputs, list)):
        if surely_tests:
            raise _unknown_form(place)
        return
    if len(inputs) != len(outputs):
        raise UnusableTests(f"`{place.column}` has {len(inputs)} inputs and {len(outputs)} outputs.")
    kind = "stdin" if name.endswith("stdin") else ""
    if pairs := [Pair(given, wanted, kind) for given, wanted in zip(inputs, outputs, strict=True)]:
        found.cells.append(Cell(place.column, place.visibility, pairs, place.is_gold, in_two_lists=True))


def _decoded(value: Any) -> Any:
    if isinstance(value, str) and is_compressed(value):
        value = decompress(value)
    if isinstance(value, str) and value.startswith('"'):  # Some exports encode the JSON twice.
        with suppress(ValueError):
            value = json.loads(value)
    return structured(value)


def holds_tests(gold: Any) -> bool:
    """Return whether a gold is a program's tests, as in verl's code sets."""
    # A worked solution may check itself with code on the way to its box.
    return not (isinstance(gold, str) and "\\boxed" in gold) and _holds_tests(_decoded_gold(gold))


def _decoded_gold(value: Any) -> Any:
    """Decode a gold only if it may hold tests, since most golds are mathematics or text."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        value = value[0]
    if isinstance(value, str) and not (is_compressed(value) or any(map(value.__contains__, _HINTS_OF_TESTS))):
        return None
    return _decoded(value)


def _holds_tests(gold: Any) -> bool:
    if isinstance(gold, str):
        return bool(_TEST_CODE.search(gold))
    if isinstance(gold, Mapping):
        # A single test case must have digits or newlines, since two phrases could be any task's gold.
        if gold.keys() >= {"input", "output"} and re.search(r"[\d\n]", f"{gold['input']}{gold['output']}"):
            return True
        for name, value in gold.items():
            name = _snake_case(name)
            if _INPUTS.fullmatch(name) and isinstance(value, list) and gold.keys() & set(_OUTPUT_KEYS):
                return True
            if (_TESTS.fullmatch(name) or _NESTED_TESTS.fullmatch(name)) and _holds_tests(_decoded(value)):
                return True
    if isinstance(gold, list) and gold:
        if isinstance(gold[0], Mapping):
            return bool(pairs_in(gold[:1]))
        return any(isinstance(each, str) and _TEST_CODE.search(each) for each in gold)
    return False


def _is_empty(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return not value
    return is_missing(value) or (isinstance(value, str) and value in ("[]", "{}", "null"))


def _unknown_form(place: Cell) -> UnusableTests:
    return UnusableTests(f"`{place.column}` holds neither Python nor inputs with outputs.")


@lru_cache(maxsize=1024)
def _snake_case(name: Any) -> str:
    return re.sub(r"[\s_.-]+|(?<=[a-z])(?=[A-Z])", "_", str(name).strip()).casefold()


@lru_cache(maxsize=1024)
def _plain(name: Any) -> str:
    return plain_name(str(name))
