"""Reading, writing and editing Parquet. An edit keeps the other columns, types, metadata and compression."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from offleash.errors import OffleashError


def read_parquet(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            for batch in pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=256):
                yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise OffleashError(
            f"{path} is not a whole Parquet file ({error}). Save or download it again."
        ) from None


def write_parquet(path: Path, header: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> None:
    columns = {_as_unicode(name): _typed([row.get(name) for row in rows]) for name in header}
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


def edit_parquet(path: Path, draft: Path, changes: Iterable[Mapping[str, Any]]) -> None:
    """Copy the file a row group at a time. The changed columns are gathered first, to learn their types."""
    changed: defaultdict[str, dict[int, Any]] = defaultdict(dict)
    for index, cells in enumerate(changes):
        for name, value in cells.items():
            changed[name][index] = value
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            _copy(file, draft, {name: _column(file, name, cells) for name, cells in changed.items()})
    except pyarrow.ArrowException as error:
        raise OffleashError(f"The grades do not fit {path} ({error}). Give --out a .jsonl name.") from None


def _column(file: Any, name: str, cells: Mapping[int, Any]) -> Any:
    if name not in file.schema_arrow.names:
        return _typed([cells.get(index) for index in range(file.metadata.num_rows)])
    old = file.read([name])[name]
    new = _typed([cells.get(index, value) for index, value in enumerate(old.to_pylist())])
    if not pyarrow.types.is_struct(new.type):  # A cast would drop the fields that the old type lacks.
        with suppress(pyarrow.ArrowException):  # The old type cannot hold these values.
            return new.cast(old.type)
    return new


def _copy(file: Any, draft: Path, columns: Mapping[str, Any]) -> None:
    schema = file.schema_arrow
    for name, column in columns.items():
        if name in schema.names:
            field = schema.field(name).with_type(column.type)
            field = field.with_nullable(field.nullable or column.null_count > 0)
            schema = schema.set(schema.get_field_index(name), field)
        else:
            schema = schema.append(pyarrow.field(name, column.type))
    with pyarrow.parquet.ParquetWriter(draft, schema, **_storage_options(file.metadata)) as writer:
        start = 0
        for index in range(file.num_row_groups):
            group = file.read_row_group(index)
            arrays = [
                columns[name].slice(start, len(group)) if name in columns else group[name]
                for name in schema.names
            ]
            writer.write_table(pyarrow.table(arrays, schema=schema), row_group_size=len(group) or None)
            start += len(group)
        metadata = file.metadata.metadata or {}
        writer.add_key_value_metadata({key: metadata[key] for key in metadata if key != b"ARROW:schema"})


def _storage_options(metadata: Any) -> dict[str, Any]:
    chunks = [metadata.row_group(0).column(index) for index in range(metadata.num_columns)]
    codecs = {chunk.path_in_schema: chunk.compression.replace("UNCOMPRESSED", "NONE") for chunk in chunks}
    return {
        "compression": codecs if len(set(codecs.values())) > 1 else next(iter(codecs.values())),
        "use_deprecated_int96_timestamps": any(chunk.physical_type == "INT96" for chunk in chunks),
        "use_compliant_nested_type": not any(".list.item" in path for path in codecs),
    }


def _typed(values: Sequence[Any]) -> Any:
    """Parquet gives each column one type, so values that have none in common are saved as text."""
    try:
        column = pyarrow.array(values)
        # Arrow has types that Parquet lacks, such as an object without fields.
        pyarrow.parquet.write_table(pyarrow.table({"": column[:0]}), pyarrow.BufferOutputStream())
    except (pyarrow.ArrowException, OverflowError, UnicodeEncodeError, TypeError):
        return pyarrow.array([None if value is None else _as_unicode(value) for value in values], "string")
    return column


def _as_unicode(value: Any) -> str:
    """Return text with half a character escaped, as in a CSV file, and any other value as JSON."""
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return text.encode(errors="backslashreplace").decode()
