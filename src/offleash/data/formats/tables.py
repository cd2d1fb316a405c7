"""Reading and writing rows as JSONL, JSON, CSV, TSV and Parquet, and reading them from the hub or memory."""

import codecs
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from offleash.data.formats.delimited import edit_delimited, read_delimited, write_delimited
from offleash.data.formats.json_editing import edit_document, edit_lines
from offleash.errors import OffleashError
from offleash.records.files import json_line, replacing
from offleash.settings.redaction import redacted_text

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

LONGEST_LINE, DEEPEST = 256_000_000, 200
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet")

_HUB_ID = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(?::(?P<subset>[\w.-]+))?(?:@(?P<split>.+))?")


@dataclass(slots=True)
class Row:
    origin: str
    values: dict[str, Any]
    decimal_commas: bool = False
    """The file is separated by semicolons, as it is where a comma is the decimal mark."""
    delimited: bool = False
    """The row is from CSV or TSV, where a list looks like text."""
    stored: dict[str, Any] | None = None
    """The row as the file has it, if `values` have been flattened."""


def source_name(source: Source) -> str:
    return redacted_text(os.fspath(source)) if isinstance(source, str | os.PathLike) else "the given rows"


def read_rows(source: Source, *, expected: Collection[str] = (), split: str = "train") -> Iterator[Row]:
    """Yield the rows of a file, a hub dataset or an iterable.

    The `expected` column names help to find a header below a title. `split` applies to a `DatasetDict`, and
    to a hub id that names no split.
    """
    name = source_name(source)
    if not isinstance(source, str | os.PathLike):
        yield from _objects(_in_memory(source, split), name)
        return
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    hub_id = _HUB_ID.fullmatch(name)
    try:
        if hub_id and suffix not in SUFFIXES and not path.exists():
            yield from _objects(_download(hub_id, split), name)
        elif suffix == ".parquet":
            from offleash.data.formats.parquet import read_parquet

            yield from _objects(read_parquet(path), name)
        else:
            with path.open(encoding="utf-8-sig", newline="") as file:
                if suffix in JSON_SUFFIXES:
                    yield from _json(file, name)
                elif suffix in (*SUFFIXES, ".txt"):
                    for line, values, separator in read_delimited(
                        _lines(file, name), name, expected, LONGEST_LINE
                    ):
                        yield Row(f"{name}, line {line}", values, separator == ";", delimited=True)
                else:
                    raise OffleashError(f"Cannot read {name}. Save it as one of {', '.join(SUFFIXES)}.")
    except UnicodeDecodeError:
        raise OffleashError(f"{name} is not UTF-8 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise OffleashError(
            f"Cannot read {name}: {error.strerror or error}. Give the path of a file."
        ) from None


def check_nesting(row: Row) -> None:
    """Refuse a row that is nested too deeply to be copied and compared, which Python does by recursion."""
    if not any(isinstance(value, dict | list) for value in row.values.values()):
        return
    level: Iterable[Any] = [row.values]
    for _ in range(DEEPEST):
        inner = (each for outer in level for each in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := {id(each): each for each in inner if isinstance(each, dict | list)}.values()):
            return
    raise _too_deep(row.origin)


def _too_deep(origin: str) -> OffleashError:
    return OffleashError(f"{origin} is nested over {DEEPEST} levels deep. Flatten or remove it.")


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise OffleashError(
            f"Cannot write {path}. Give --out a name that ends in one of {', '.join(SUFFIXES)}."
        )


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]], sources: Sequence[Path] = ()) -> None:
    """Write the rows atomically, in the format that the suffix names.

    The file's permissions are no wider than those of the `sources`.
    """
    check_suffix(path)
    suffix = path.suffix.lower()
    with replacing(path, sources) as draft:
        if suffix == ".parquet":
            from offleash.data.formats.parquet import write_parquet

            table = list(rows)
            write_parquet(draft, _header(table), table)
            return
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            if suffix == ".json":
                json.dump(list(rows), file, default=str, indent=1)
            elif suffix in JSON_SUFFIXES:
                file.writelines(map(json_line, rows))
            else:
                table = list(rows)
                write_delimited(file, "," if suffix == ".csv" else "\t", _header(table), table)


def edit_rows(path: Path, columns: Collection[str], changes: Iterator[Mapping[str, Any]]) -> None:
    """Apply one item of `changes` to each row of a file with these `columns`, and keep all else as it is."""
    suffix, before = path.suffix.lower(), path.stat()
    with replacing(path) as draft:
        if suffix == ".parquet":
            from offleash.data.formats.parquet import edit_parquet

            edit_parquet(path, draft, changes)
        else:
            with path.open("rb") as start:
                encoding = "utf-8-sig" if start.read(3) == codecs.BOM_UTF8 else "utf-8"
            with (
                path.open(encoding=encoding, newline="") as old,
                draft.open("w", encoding=encoding, errors="backslashreplace", newline="") as new,
                suppress(StopIteration),  # The file has grown, which is refused below.
            ):
                if suffix in JSON_SUFFIXES:
                    _edit_json(old, str(path), new, changes)
                else:
                    edit_delimited(_lines(old, str(path)), str(path), columns, LONGEST_LINE, new, changes)
        rows_left, after = next(changes, None) is not None, path.stat()
        if rows_left or (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
            raise OffleashError(
                f"{path} changed while it was graded, and is left as it is. Repeat the command once it is complete."
            )


def _edit_json(old: TextIO, name: str, new: TextIO, changes: Iterator[Mapping[str, Any]]) -> None:
    lines = _lines(old, name)
    for line in lines:
        if line.isspace():
            new.write(line)
            continue
        is_document = _opens_document(line)
        text = line + "".join(lines) if is_document else line
        key = _key_of_rows(json.loads(text)) if is_document or name.lower().endswith(".json") else None
        edit_document(text, key, new, changes)
        edit_lines(lines, new, changes)


def _header(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(rows)))


def _lines(file: TextIO, name: str) -> Iterator[str]:
    for line in iter(partial(file.readline, LONGEST_LINE), ""):
        if len(line) == LONGEST_LINE:
            raise OffleashError(
                f"{name} has a line of over {LONGEST_LINE:,} characters. Write one row a line."
            )
        yield line


def _json(file: TextIO, name: str) -> Iterator[Row]:
    """Yield the rows of a JSON or JSONL file.

    Either suffix may hold one object per line, or one document: a list of objects, or an object with such a
    list.
    """
    lines = _lines(file, name)
    first = True
    for number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        if first and _opens_document(line):
            yield from _objects(_records(_parse(line + "".join(lines), name, number)), name)
            return
        value = _parse(line.rstrip(), name, number)
        if first and name.lower().endswith(".json") and _records(value) != [value]:
            yield from _objects(_records(value), name)
        elif isinstance(value, dict):
            yield Row(f"{name}, line {number}", value)
        else:
            raise OffleashError(f"{name}, line {number} is not a JSON object. Write each row as {{...}}.")
        first = False


def _opens_document(line: str) -> bool:
    return line.strip() == "{" or line.lstrip().startswith("[")


def _parse(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise _too_deep(f"{name}, line {first_line}") from None
    except ValueError as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        reason = getattr(error, "msg", error)
        raise OffleashError(
            f"{name}, line {line} is not valid JSON: {reason}. Correct or remove it."
        ) from None


def _records(document: Any) -> list[Any]:
    if isinstance(document, list):
        return document
    key = _key_of_rows(document)
    return list(document[key]) if key else [document]


def _key_of_rows(document: Any) -> str | None:
    """Return the key under which an object holds a list of rows."""
    for key in ("data", "rows", "problems", "examples", "samples", "items"):
        rows = document.get(key) if isinstance(document, dict) else None
        if rows and isinstance(rows, list) and isinstance(rows[0], dict):
            return key
    return None


def _objects(rows: Iterable[Any], name: str) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise OffleashError(
                f"{name}, row {number} has no named columns. Make each row an object (a dict)."
            )
        yield Row(f"{name}, row {number}", dict(row))


def _in_memory(source: Any, split: str) -> Iterable[Any]:
    if isinstance(source, Mapping) and split in source:  # This is a DatasetDict.
        source = source[split]
    rows: Iterable[Any] = source.to_dict("records") if hasattr(source, "iterrows") else source
    return rows


def _download(hub_id: re.Match[str], split: str) -> Iterable[Any]:
    import datasets

    try:
        rows: Iterable[Any] = datasets.load_dataset(
            hub_id["name"], hub_id["subset"], split=hub_id["split"] or split
        )
    except Exception as error:  # The hub's client raises many kinds, with no common base.
        raise OffleashError(
            f"{hub_id[0]} is no file here, and did not load from the hub: {' '.join(str(error).split())[:300]} "
            "Give a path, or ORG/NAME[:SUBSET][@SPLIT]."
        ) from error
    return rows
