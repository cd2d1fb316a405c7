"""Checking that an existing file is `grade`'s earlier output, which is safe to overwrite."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from offleash.data.formats.tables import Row, read_rows
from offleash.errors import OffleashError


def covering(
    rows: Iterable[Row], out: Path, completion: str, grade_column: str, rewritten: Collection[str]
) -> Iterator[Row]:
    """Yield the rows, and then raise unless each row of `out` is a graded copy of one of them, in order.

    The `rewritten` columns may differ.
    """
    earlier = _graded_rows(out, grade_column)
    wanted = next(earlier, None)
    for row in rows:
        given = row.stored or row.values
        # A file of problems may also be a subset of the samples, but it has no completions.
        needed = [completion] if completion in given else given
        if wanted and all(name in wanted for name in needed) and _is_copy(wanted, given, rewritten):
            wanted = next(earlier, None)
        yield row
    if wanted is not None:
        raise _refusal(out)


def _graded_rows(out: Path, grade_column: str) -> Iterator[dict[str, Any]]:
    if not out.is_file():
        raise _refusal(out)
    with out.open("rb") as file:
        start = file.readline(2**20)
    # Nothing that `grade` writes has an object around its rows, or a title above them.
    if out.suffix.lower() == ".json" and not start.startswith(b"["):
        raise _refusal(out)
    if out.suffix.lower() in (".csv", ".tsv") and grade_column.encode() not in start:
        raise _refusal(out)
    graded = False
    try:
        for row in read_rows(out, expected=[grade_column]):
            if not (graded := grade_column in row.values):
                break
            yield row.values
    except OffleashError:
        raise _refusal(out) from None
    if not graded:
        raise _refusal(out)


def _is_copy(written: Mapping[str, Any], given: Mapping[Any, Any], ignored: Collection[str] = ()) -> bool:
    if not written.keys() <= given.keys():
        given = {str(name).strip(): value for name, value in given.items()} | dict(given)
    return all(name in ignored or _is_saved_as(given.get(name), value) for name, value in written.items())


def _is_saved_as(given: Any, written: Any) -> bool:
    """Return whether `written` is what saving `given` could have produced.

    A format may turn a value into text, and fill the columns that a row lacks with blanks.
    """
    if isinstance(written, str):
        if isinstance(given, str):
            return (
                given == written
                or given.encode(errors="backslashreplace").decode().strip() == written.strip()
            )
        return written in ("" if given is None else json.dumps(given, default=str), str(given))
    if isinstance(written, dict):
        return isinstance(given, Mapping) and _is_copy(written, given)
    if isinstance(written, list):
        is_as_long = hasattr(given, "__len__") and len(given) == len(written)
        return is_as_long and all(map(_is_saved_as, given, written))
    return written is None or written != written or bool(given == written)  # NaN differs from itself.


def _refusal(out: Path) -> OffleashError:
    return OffleashError(
        f"{out} exists, and holds something other than these samples with grades. "
        "Give another --out, or delete it."
    )
