"""CSV cells may be long, and reading them leaves the caller's `csv.field_size_limit` alone."""

import csv

import pytest

from offleash import OffleashError
from offleash.data.formats import tables
from offleash.data.formats.tables import edit_rows, read_rows

CALLERS_LIMIT = 50
LONG_CELL = "x" * 200_000  # This is over Python's default limit too.


@pytest.fixture(autouse=True)
def callers_limit():
    previous = csv.field_size_limit(CALLERS_LIMIT)
    yield
    csv.field_size_limit(previous)


@pytest.mark.parametrize(("name", "separator"), [("rows.csv", ","), ("rows.tsv", "\t")])
def test_the_callers_limit_is_kept_during_and_after_reading(tmp_path, name, separator):
    path = tmp_path / name
    path.write_text(f"prompt{separator}answer\n" + f"{LONG_CELL}{separator}1\n" * 2)
    abandoned = read_rows(path)
    assert next(abandoned).values["prompt"] == LONG_CELL
    assert csv.field_size_limit() == CALLERS_LIMIT
    assert [row.values["prompt"] for row in read_rows(path)] == [LONG_CELL] * 2
    assert csv.field_size_limit() == CALLERS_LIMIT
    abandoned.close()
    assert csv.field_size_limit() == CALLERS_LIMIT


def test_the_callers_limit_is_kept_after_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "LONGEST_LINE", 1000)
    path = tmp_path / "rows.csv"
    path.write_text('prompt,answer\n"' + "never closed\n" * 100)
    with pytest.raises(OffleashError, match=r"line 2 is not valid CSV: .*limit \(1000\)"):
        list(read_rows(path))
    assert csv.field_size_limit() == CALLERS_LIMIT


def test_a_file_with_long_cells_is_edited_without_being_read_first(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text(f"prompt,answer\n{LONG_CELL},1\n")
    edit_rows(path, ["prompt", "answer"], iter([{"correct": True}]))
    assert path.read_text() == f"prompt,answer,correct\n{LONG_CELL},1,true\n"
    assert csv.field_size_limit() == CALLERS_LIMIT
