"""Parquet gives each column one type, so a column whose values have none in common is saved as text."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow
import pyarrow.parquet


def parquet_column(values: Sequence[Any]) -> Any:
    try:
        column = pyarrow.array(values)
        # Arrow has types that Parquet lacks, such as an object without fields.
        pyarrow.parquet.write_table(pyarrow.table({"": column[:0]}), pyarrow.BufferOutputStream())
    except (pyarrow.ArrowException, OverflowError, UnicodeEncodeError, TypeError):
        return pyarrow.array([None if value is None else as_unicode(value) for value in values], "string")
    return column


def as_unicode(value: Any) -> str:
    """Return text with half a character escaped, as in a CSV file, and any other value as JSON."""
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return text.encode(errors="backslashreplace").decode()
