"""`grade` replaces only its own output, and in place changes only the grades."""

import csv
import json
import re
import stat

import pyarrow
import pyarrow.parquet
import pytest

import offleash
from offleash import OffleashError
from offleash.data.formats.tables import SUFFIXES, read_rows, write_rows

ROWS = [
    {"id": 1, "completion": " It is 4, né?", "answer": "4", "extra": {"a": [1.5]}, "weight": float("nan")},
    {"id": 2, "completion": "=5\n", "answer": "4", "extra": {"b": "x"}},
]


def saved(path, rows=ROWS):
    write_rows(path, rows)
    return path


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def unreached(solution_str, ground_truth):
    pytest.fail("Grading began.", pytrace=False)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "other",
    [
        [{"question": "2 + 2?", "answer": "4"}],
        [{"id": 1, "correct": "4"}],
        ROWS,
        [{**ROWS[0], "completion": "By another model.", "correct": True}],
        [{**ROWS[0], "correct": True, "remark": "Checked."}],
        [{**row, "correct": True} for row in ROWS * 2],
    ],
    ids=["problems", "golds", "ungraded", "other samples", "annotated", "longer"],
)
def test_another_file_is_refused_before_any_grading(tmp_path, other, suffix):
    out = saved(tmp_path / f"other{suffix}", other)
    before = out.read_bytes()
    with pytest.raises(OffleashError, match="Give another --out"):
        offleash.grade(saved(tmp_path / "s.jsonl"), out=out, verifier=unreached)
    with pytest.raises(OffleashError, match="Give another --out"):
        offleash.grade(iter(ROWS), out=out, verifier="exact")
    assert out.read_bytes() == before


@pytest.mark.parametrize("given", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_its_own_output_is_replaced_after_the_samples_or_the_verifier_changed(tmp_path, given, suffix):
    path, out = saved(tmp_path / f"s{given}"), tmp_path / f"graded{suffix}"
    assert offleash.grade(path, out=out, verifier="exact").correct == 0
    new = {"id": 3, "completion": "1", "answer": "1"}
    saved(path, [new, ROWS[0], ROWS[1] | {"answer": "5"}, new])
    assert offleash.grade(path, out=out, verifier=lambda solution_str, ground_truth: 1).correct == 4
    assert len(list(read_rows(out))) == 4


def test_an_output_in_the_folder_of_samples_is_not_graded_again_and_a_shard_is_not_replaced(tmp_path):
    for name, row in zip("ab", ROWS, strict=True):
        saved(tmp_path / f"{name}.jsonl", [row | {"correct": None}])
    assert [offleash.grade(tmp_path, out=tmp_path / "graded.jsonl").samples for _ in range(2)] == [2, 2]
    (tmp_path / "graded.jsonl").unlink()
    with pytest.raises(OffleashError, match="Give another --out"):
        offleash.grade(tmp_path, out=tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("name", "template"),
    [
        (
            "a.csv",
            '\ufeffResults, März\r\n\r\n"Response";Gold;Cost<|;correct>\r\n"7";007;=1,50<|;true>\r\n;;\r\n'
            '"Response";Gold;Cost<|;correct>\r\n "a ""b"";\r\n3";2<|;;false>',
        ),
        ("a.csv", "completion,Correct,answer,note\n2,<no|true>,2, 'x\n3,<|false>,2,+1 \n\n"),
        ("a.tsv", 'completion\tanswer<|\tcorrect>\n"So" it is 2\t2<|\ttrue>\n'),
        (
            "a.jsonl",
            '\ufeff\r\n{"completion":"é \\u00e9 2","answer":2.0,"p":1.10<|,"correct":true>}\r\n\r\n'
            '{ "x": {"correct": 1}, "correct" : <1e0|false>, "completion": "3", "answer": 2 }',
        ),
        (
            "a.json",
            '{\n\t"model": "模型",\n\t"samples": [\n\t\t{\n\t\t\t"completion": "2",\n'
            '\t\t\t"answer": "2"<|,\n\t\t\t"correct": true>\n\t\t}\n\t],\n\t"n": 1\n}\n',
        ),
        ("a.json", '{"by": "x", "data": [{"completion": "2", "answer": 2<|, "correct": true>}]}'),
        ("a.json", ' [{"completion": ["2", "3"], "answer": 2<|, "correct": [true, false]>} ]\n'),
    ],
)
def test_in_place_only_the_grades_change(tmp_path, name, template):
    """A template has <before|after> wherever the file changes."""
    before, after = (re.sub(r"<([^|]*)\|([^>]*)>", side, template).encode() for side in (r"\1", r"\2"))
    path = tmp_path / name
    path.write_bytes(before)
    for _ in range(2):
        offleash.grade(path, out=path)
        assert path.read_bytes() == after


@pytest.mark.parametrize("grades", [{}, {"correct": pyarrow.array([0, 1, 1], "int8")}])
def test_in_place_parquet_keeps_its_types_metadata_and_compression(tmp_path, grades):
    columns = {
        "completion": pyarrow.array(["2", "3", "2"], "large_string"),
        "answer": pyarrow.array(["2"] * 3).dictionary_encode(),
        "at": pyarrow.array([1000, 2000, None], pyarrow.timestamp("ns", "UTC")),
        "logprobs": pyarrow.array([[0.1], [], None], pyarrow.list_(pyarrow.float32())),
    }
    path, table = tmp_path / "a.parquet", pyarrow.table(columns | grades, metadata={"licence": "MIT"})
    pyarrow.parquet.write_table(table, path, compression="zstd", row_group_size=2)
    before = pyarrow.parquet.read_table(path)
    offleash.grade(path, out=path)
    after, stored = pyarrow.parquet.read_table(path), pyarrow.parquet.read_metadata(path)
    assert after.select(columns).equals(before.select(columns), check_metadata=True)
    assert after["correct"].to_pylist() == [1, 0, 1] and after["correct"].type == (
        "int8" if grades else "bool"
    )
    assert stored.num_row_groups == 2 and stored.row_group(0).column(0).compression == "ZSTD"


def test_in_place_a_link_stays_a_link_and_the_file_keeps_its_mode(tmp_path):
    path, link = saved(tmp_path / "s.jsonl"), tmp_path / "link.jsonl"
    path.chmod(0o660)
    link.symlink_to(path.name)
    offleash.grade(link, out=link)
    assert link.is_symlink() and mode(path) == 0o660 and "correct" in path.read_text()


@pytest.mark.parametrize("name", ["s.jsonl", "new.csv", "new.parquet", "earlier.json"])
def test_neither_the_output_nor_its_draft_is_more_open_than_the_samples(tmp_path, name):
    path, modes = saved(tmp_path / "s.jsonl"), set()
    offleash.grade(path, out=tmp_path / "earlier.json")
    path.chmod(0o600)

    def look(solution_str, ground_truth):
        modes.update(map(mode, tmp_path.glob(".*.partial")))
        return 1

    offleash.grade(path, out=tmp_path / name, verifier=look)
    assert modes == {0o600} == {mode(tmp_path / name)}


def test_rows_that_arrive_during_grading_in_place_are_not_lost(tmp_path):
    path = saved(tmp_path / "s.jsonl", ROWS[1:])

    def append(solution_str, ground_truth):
        with path.open("a") as file:
            file.write(json.dumps(ROWS[1]) + "\n")
        return 1

    with pytest.raises(OffleashError, match="changed while it was graded"):
        offleash.grade(path, out=path, verifier=append)
    assert [row.values for row in read_rows(path)] == ROWS[1:] * 2 and [*tmp_path.iterdir()] == [path]


@pytest.mark.parametrize(
    "write",
    [lambda **page: offleash.audit(ROWS, ROWS, **page), lambda **page: offleash.overthinking(ROWS, **page)],
    ids=["audit", "overthinking"],
)
def test_a_page_replaces_only_a_page_of_ours(tmp_path, write):
    ours, theirs = tmp_path / "report.html", tmp_path / "index.html"
    write(html=ours)
    ours.write_text(ours.read_text() + "stale")
    write(html=ours)
    assert not ours.read_text().endswith("stale")
    theirs.write_text("<title>My notes · Offleash</title>")
    with pytest.raises(OffleashError, match="Offleash did not write it"):
        write(html=theirs)
    assert theirs.read_text() == "<title>My notes · Offleash</title>"


def test_any_rows_can_be_saved_as_parquet_and_graded_from_there(tmp_path):
    rows = [
        {"completion": "\ud83d It is 4.", "answer": 4, "style": {}, "seed": 2**64, "parts": ["\ud83d"]},
        {"completion": "It is 1/2.", "answer": "1/2", "style": {}, "seed": 1, "parts": []},
    ]
    for _ in range(2):
        out = offleash.grade(rows, out=tmp_path / "a.parquet").out
    assert pyarrow.parquet.read_table(out).to_pydict() == {
        "completion": ["\\ud83d It is 4.", "It is 1/2."],
        "answer": ["4", "1/2"],
        "style": ["{}", "{}"],
        "seed": [str(2**64), "1"],
        "parts": ['["\\ud83d"]', "[]"],
        "correct": [True, True],
    }
    assert offleash.grade(out, out=out).correct == 2


def test_no_cell_is_a_formula_to_a_spreadsheet_that_trims_it(tmp_path):
    texts = ["=1+1", " =1+1", "\n +A1", "\u00a0@x", "\t1"]
    out = offleash.grade(
        [{"completion": text, "answer": " -5"} for text in texts], out=tmp_path / "a.csv"
    ).out
    with out.open(newline="", encoding="utf-8") as file:
        assert [cells[:2] for cells in csv.reader(file)][1:] == [[f"'{text}", " -5"] for text in texts]
