import pytest
import tiny

import offleash
from offleash import OffleashError

ROWS = [
    {"z": 1, "completion": "It is 4.", "correct": False, "answer": "4", "nested": {"a": [1]}},
    {"completion": "It is 5.", "answer": "4"},
    {"completion": None, "answer": "4"},
    {"completion": "4", "answer": ""},
    {"completion": "4", "answer": "4", "prompt": "Q <think>\n"},
    {"completion": [{"role": "assistant", "content": "1 + 2"}], "answer": {"numbers": [1, 2], "target": 3}},
    {"completion": ["4", "5"], "answer": 4},
]
GRADES = [True, False, False, None, False, True, [True, False]]


def test_every_row_and_column_is_kept_in_order_even_in_place(tmp_path):
    path = tiny.write_rows(tmp_path / "samples.jsonl", ROWS * 200)
    result = offleash.grade(path, out=path)
    expected = [{**row, "correct": grade} for row, grade in zip(ROWS, GRADES, strict=True)] * 200
    assert [list(row.items()) for row in tiny.rows(path)] == [list(row.items()) for row in expected]
    assert (result.samples, result.correct, result.unknown) == (1600, 600, 200)


def test_a_spreadsheet_keeps_its_answers_as_typed(tmp_path):
    (tmp_path / "a.csv").write_text("Results\nResponse;Gold\n7;007\n0.5;1/2\n")
    offleash.grade(tmp_path / "a.csv", out=tmp_path / "b.csv")
    assert (tmp_path / "b.csv").read_text() == "Response,Gold,correct\n7,007,true\n0.5,1/2,true\n"


def test_a_verifiers_failure_is_null():
    def compute_score(solution_str, ground_truth):
        return float(int(solution_str) == int(ground_truth))

    result = offleash.grade(
        [{"completion": text, "answer": "4"} for text in ("4", "four", "5")], verifier=compute_score
    )
    assert [row["correct"] for row in result.rows] == [True, None, False]
    assert "ValueError" in result.warnings[0]


def test_a_row_cannot_name_code_to_run(tmp_path):
    (tmp_path / "code.py").write_text("raise SystemExit")
    assert (
        offleash.grade([{"completion": "4", "answer": "4", "verifier": f"{tmp_path}/code.py:f"}]).correct == 1
    )


def test_a_bad_row_late_in_the_file_leaves_the_output_as_it_was(tmp_path):
    path, out = (
        tiny.write_rows(tmp_path / "a.jsonl", ROWS[:2] * 600),
        tiny.write_rows(tmp_path / "b.jsonl", [{"old": 1}]),
    )
    path.write_text(path.read_text() + "{broken\n")
    with pytest.raises(OffleashError, match="line 1201"):
        offleash.grade(path, out=out)
    assert tiny.rows(out) == [{"old": 1}] and sorted(tmp_path.iterdir()) == [path, out]


def test_it_does_not_import_torch(tmp_path, imported_by):
    path = tiny.write_rows(tmp_path / "a.jsonl", ROWS)
    assert not {"torch", "transformers"} & imported_by("grade", path, "--out", path)
