"""Opening a user's rows, from a file, a folder of shards, the hub or memory."""

import os
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

from offleash.data.formats.folders import shards
from offleash.data.formats.tables import Row, Source, read_rows, source_name
from offleash.data.layouts import known
from offleash.data.layouts.harness import HarnessLog, is_harness_row
from offleash.records.columns import Columns

_USUAL_NAMES = [
    *chain(*known.PROMPT_NAMES, *known.RARER_PROMPT_NAMES, *known.ANSWER_NAMES),
    *known.OPTION_NAMES,
]

_Item = TypeVar("_Item")


class Table:
    def __init__(
        self,
        source: Source,
        expected: Collection[str | None] = (),
        *,
        split: str = "train",
        head: int | None = None,
        note: Callable[[str], None] = lambda text: None,
        harness_filter: str | None = None,
        harness_metric: str | None = None,
        harness_grades: bool = True,
    ) -> None:
        """Detect the layout from the first `head` rows, or from all.

        `expected` names help to find a header.
        """
        self.name = source_name(source)
        self._expected, self._split = [*_USUAL_NAMES, *filter(None, expected)], split
        self._sources: list[Source] = [source]
        if isinstance(source, str | os.PathLike) and (folder := Path(source).expanduser()).is_dir():
            self._sources = [*shards(folder, split, note)]
        rows = self._stored_rows()
        start = list(islice(rows, 1))
        self._is_stream = isinstance(source, Iterator)
        self._harness = None
        if start and is_harness_row(start[0].values):
            if self._is_stream:  # Finding the log's filters takes an extra pass over the rows.
                start += rows
                self._sources = [[row.values for row in start]]
            self._harness = HarnessLog(
                self._stored_rows(), self.name, harness_filter, harness_metric, harness_grades, note
            )
        samples = self._samples(chain(start, rows))
        self.first = list(islice(samples, head))
        self._rest = samples
        self._all_read = head is None or len(self.first) < head
        self.columns = Columns(self.name, (row.values for row in self.first))
        self.layouts = known.layouts_of(self.columns)

    def __iter__(self) -> Iterator[Row]:
        """The rows after the first `head` can be read this way only once."""
        return chain(self.first, self._rest)

    def again(self) -> Iterator[Row]:
        """Return the rows for a separate pass. If the source is an iterator, return only the first `head`."""
        return iter(self.first) if self._all_read or self._is_stream else self._samples(self._stored_rows())

    def every_row(self) -> Iterator[Row]:
        """Return all rows, including those in which the harness logs a sample again under another filter."""
        return map(self._harness.flattened, self._stored_rows()) if self._harness else iter(self)

    def is_sample(self, row: Row) -> bool:
        return self._harness is None or self._harness.is_sample(row)

    def column_for(self, role: str) -> str | None:
        """Return the column that a known layout gives this role. `role` names a field of `KnownLayout`."""
        for layout in self.layouts:
            if name := getattr(layout, role):
                return self.columns.find([[name]])
        return None

    def _stored_rows(self) -> Iterator[Row]:
        for source in self._sources:
            yield from read_rows(source, expected=self._expected, split=self._split)

    def _samples(self, rows: Iterator[Row]) -> Iterator[Row]:
        return map(self._harness.flattened, filter(self.is_sample, rows)) if self._harness else rows


def batches(rows: Iterator[_Item], size: int) -> Iterator[list[_Item]]:
    while batch := list(islice(rows, size)):
        yield batch
