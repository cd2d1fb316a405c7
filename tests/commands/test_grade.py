import pandas
import pytest
import tiny

import offleash
from offleash import OffleashError
from offleash.data.formats.tables import write_rows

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


@pytest.mark.parametrize("column", ["responses", "completion"])
@pytest.mark.parametrize("writer", ["grade", "lists", "arrays"])
def test_a_list_in_a_cell_is_several_completions_to_every_reader(tmp_path, column, writer):
    path = tmp_path / "a.csv"
    texts = ["The answer is 2.", "It's 2.", "So 3.", "So far 2"]
    rows = [{"id": 1, "prompt": "1+1?", "answer": "2", column: texts, "truncated": [False] * 3 + [True]}]
    if writer == "grade":
        offleash.grade(rows, out=path)
    else:
        pandas.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
        (pandas.DataFrame(rows) if writer == "lists" else pandas.read_parquet(tmp_path / "a.parquet")).to_csv(
            path
        )
    offleash.grade(path, out=tmp_path / "b.jsonl")
    for file in (path, tmp_path / "b.jsonl"):
        assert offleash.grade(file).rows[0]["correct"] == [True, True, False, False]
        assert offleash.audit(file, file).k == offleash.audit(file, file, verifier="math").k == 4
        assert offleash.overthinking(file).traces == 4


def test_a_reply_that_is_itself_a_list_or_an_object_stays_text(tmp_path):
    rows = [{"completion": text, "answer": text} for text in ("[1, 2]", '["a", "b"]', "[]", '{"content": 1}')]
    write_rows(tmp_path / "a.csv", rows)
    for source in (rows, tmp_path / "a.csv"):
        assert [row["correct"] for row in offleash.grade(source, verifier="exact").rows] == [True] * 4


@pytest.mark.parametrize("saved", [dict, str, lambda message: str([message])])
def test_a_message_is_read_and_another_object_refused(saved):
    message = {"role": "assistant", "content": r"So \boxed{\frac{1}{2}}"}
    assert offleash.grade([{"answer": "1/2", "response": saved(message)}]).correct == 1
    response = {"choices": [{"message": message}], "usage": {"total_tokens": 31}}
    rows = [{"id": 1, "answer": "31", "response": saved(response)}]
    for read in (offleash.grade, offleash.overthinking, lambda rows: offleash.audit(rows, rows)):
        with pytest.raises(OffleashError, match=r"row 1.*an object with choices, usage"):
            read(rows)


@pytest.mark.parametrize(
    "extra", ["Truncated,TRUE", "Finish Reason,Length", "finish_reason,SAFETY", "IN_REASONING,yes"]
)
def test_how_a_completion_ended_is_heeded_in_any_case(tmp_path, extra):
    (tmp_path / "a.csv").write_text("Completion,Answer,{}\nso far 2,2,{}\n".format(*extra.split(",")))
    assert offleash.grade(tmp_path / "a.csv").rows[0]["correct"] is False


def test_what_is_missing_is_counted():
    pairs = [(None, "4"), (float("nan"), "4"), ("4", "#N/A")]
    rows = [{"id": 1, "completion": text, "answer": gold} for text, gold in pairs]
    result = offleash.grade(rows)
    assert [row["correct"] for row in result.rows] == [False, False, None]
    assert "usable gold: 1" in result.warnings[0] and "empty text: 2" in result.warnings[1]
    assert set(result.warnings) <= set(offleash.audit(rows, rows).warnings)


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
    path, out = tiny.write_rows(tmp_path / "a.jsonl", ROWS[:2]), tmp_path / "b.jsonl"
    offleash.grade(path, out=out)
    before = out.read_bytes()
    tiny.write_rows(path, ROWS[:2] * 600)
    path.write_text(path.read_text() + "{broken\n")
    with pytest.raises(OffleashError, match="line 1201"):
        offleash.grade(path, out=out)
    assert out.read_bytes() == before and sorted(tmp_path.iterdir()) == [path, out]


def test_it_does_not_import_torch(tmp_path, imported_by):
    path = tiny.write_rows(tmp_path / "a.jsonl", ROWS)
    assert not {"torch", "transformers"} & imported_by("grade", path, "--out", path)


def test_other_tools_ways_of_saying_that_a_completion_is_whole():
    reasons = ["", "STOP", "FinishReason.STOP", {"type": "stop", "matched": 2}, "tool_calls", float("nan")]
    ends = [{"finish_reason": each} for each in reasons] + [
        {"truncated": each} for each in (0.0, "No", "FALSE")
    ]
    assert offleash.grade([{"completion": "so far 2", "answer": "2", **end} for end in ends]).accuracy == 1
