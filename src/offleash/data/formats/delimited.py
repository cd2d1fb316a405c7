"""Reading and writing CSV and TSV as spreadsheets save them. Every cell is read as text."""

import csv
import importlib.util
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, tee
from types import ModuleType
from typing import Any, TextIO

from offleash.errors import OffleashError
from offleash.records.columns import plain_name

_SEPARATORS = ",\t;|"
_LINES_ABOVE_HEADER = 30
# A spreadsheet would run these as a formula, unless an apostrophe comes first. It may trim a cell before.
_FORMULA = re.compile(r"(?! *[-+]?[\d.]+\Z)'*(?:[\t\r]|\s*[=+\-@])")


def _private_csv(longest_cell: int) -> ModuleType:
    """Return a new instance of the C module behind `csv`, with its own limit on the length of a cell.

    `csv.field_size_limit` would change the limit for the caller's whole process. Setting it and putting it
    back around each row would race with other threads.
    """
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(longest_cell)
    return module


class _Records:
    """Iterates over the records below a file's header, as (line number, cells, raw text)."""

    def __init__(self, lines: Iterator[str], name: str, expected: Collection[str], longest_cell: int) -> None:
        self._csv = _private_csv(longest_cell)
        head = list(islice(lines, _LINES_ABOVE_HEADER))
        skipped, self.separator = _find_header(head, expected)
        self.bare_quotes = self.separator == "\t" and self._has_bare_quotes(head[skipped:])
        self.title_lines = head[:skipped]
        self._records = self._parse(chain(head[skipped:], lines), name)
        _, titles, self.header_text = next(self._records, (0, [], ""))
        self.header = [title.strip() for title in titles]

    def __iter__(self) -> Iterator[tuple[int, list[str], str]]:
        return self._records

    def is_header(self, cells: Sequence[str]) -> bool:
        return [text.strip() for text in cells] == self.header

    def is_row(self, cells: Sequence[str]) -> bool:
        stripped = [text.strip() for text in cells]
        # A table that was pasted from Markdown ends in its fence.
        return any(stripped) and stripped not in (self.header, ["```"])

    def _has_bare_quotes(self, lines: Sequence[str]) -> bool:
        """Return whether quotation marks are plain text here, as in the many TSV files without quoting."""
        try:
            list(self._csv.reader(lines, delimiter="\t", strict=True))
        except self._csv.Error as error:
            return "expected after" in str(error)
        return False

    def _parse(self, lines: Iterator[str], name: str) -> Iterator[tuple[int, list[str], str]]:
        parsed, raw = tee(lines)
        reader = self._csv.reader(
            parsed,
            delimiter=self.separator,
            quoting=csv.QUOTE_NONE if self.bare_quotes else csv.QUOTE_MINIMAL,
            skipinitialspace=True,
            strict=True,
        )
        first, done = len(self.title_lines) + 1, 0
        try:
            for cells in reader:
                yield first + done, cells, "".join(islice(raw, reader.line_num - done))
                done = reader.line_num
        except self._csv.Error as error:
            raise OffleashError(
                f"{name}, line {first + done} is not valid CSV: {error}. Check its quotation marks."
            ) from None


def read_delimited(
    lines: Iterator[str], name: str, expected: Collection[str], longest_cell: int
) -> Iterator[tuple[int, dict[str, Any], str]]:
    """Yield each row with its line number and the file's separator."""
    records = _Records(lines, name, expected, longest_cell)
    header, separator = records.header, records.separator
    if repeated := [title for title in header if title and header.count(title) > 1]:
        raise OffleashError(f"{name} has two columns called {repeated[0]!r}. Rename one.")
    for line, cells, _ in records:
        if any(text.strip() for text in cells[len(header) :]):
            raise OffleashError(
                f"{name}, line {line} has {len(cells)} cells, and the header {len(header)}. "
                f"Put double quotes around a cell that holds {separator!r}."
            )
        if records.is_row(cells):
            yield line, _values(header, cells), separator


def edit_delimited(
    lines: Iterator[str],
    name: str,
    titles: Collection[str],
    longest_cell: int,
    file: TextIO,
    changes: Iterator[Mapping[str, Any]],
) -> None:
    """Copy a file whose columns are `titles`, and apply one item of `changes` to each row's cells."""
    records, first = _Records(lines, name, titles, longest_cell), next(changes)
    changes = chain([first], changes)
    added = {title: title for title in first if title not in records.header}
    places = {title: place for place, title in enumerate([*records.header, *added])}
    separator = re.escape(records.separator)
    quoted = "" if records.bare_quotes else ' *"(?:[^"]++|"")*+"|'
    raw_cells = re.compile(f"({quoted}[^{separator}]*){separator}").findall

    def edited(text: str, values: Mapping[str, Any]) -> str:
        content = text.rstrip("\r\n")
        cells = raw_cells(content + records.separator)
        for title, value in values.items():
            cells += [""] * (places[title] + 1 - len(cells))
            cells[places[title]] = _as_cell(value, records.separator, records.bare_quotes)
        return records.separator.join(cells) + text[len(content) :]

    file.writelines([*records.title_lines, edited(records.header_text, added)])
    for _, cells, text in records:
        if records.is_row(cells):
            file.write(edited(text, next(changes)))
        else:
            file.write(edited(text, added) if records.is_header(cells) else text)


def _as_cell(value: Any, separator: str, bare_quotes: bool = False) -> str:
    """Return the value as a cell, quoted if it has to be. The reader skips the spaces before an unquoted one."""
    text = _escaped(value)
    if bare_quotes:
        return re.sub(r"[\t\r\n]", " ", text)
    if text.startswith(" ") or any(character in text for character in f'"\r\n{separator}'):
        return '"' + text.replace('"', '""') + '"'
    return text


def write_delimited(
    file: TextIO, separator: str, header: Sequence[str], rows: Iterable[Mapping[str, Any]]
) -> None:
    for values in chain([header], ([row.get(title) for title in header] for row in rows)):
        file.write(separator.join(_as_cell(value, separator) for value in values) + "\r\n")


def _find_header(lines: Sequence[str], expected: Collection[str]) -> tuple[int, str]:
    """Return the header's line index and its separator.

    The candidate with the most expected names wins. Ties go to a line of several cells, then to the earliest
    line, and then to the most cells.
    """
    wanted = set(map(plain_name, expected))

    def fit(candidate: tuple[int, str]) -> tuple[int, bool, int, int]:
        index, separator = candidate
        titles = {plain_name(title).strip('"') for title in lines[index].split(separator)} - {""}
        return (
            len(titles & wanted),
            len(titles) > 1 and not lines[index].startswith("sep="),
            -index,
            len(titles),
        )

    candidates = [
        (index, separator) for index, line in enumerate(lines) if line.strip() for separator in _SEPARATORS
    ]
    return max(candidates, key=fit, default=(0, ","))


def _values(header: Sequence[str], cells: Sequence[str]) -> dict[str, Any]:
    padded = chain(cells, [""] * len(header))
    return {
        title or f"column {position}": text[1:] if text.startswith("'") and _FORMULA.match(text) else text
        for position, (title, text) in enumerate(zip(header, padded, strict=False), 1)
        if title or text.strip()
    }


def _escaped(value: Any) -> str:
    """Return the value as text that a spreadsheet will not run as a formula."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return f"'{text}" if _FORMULA.match(text) else text
