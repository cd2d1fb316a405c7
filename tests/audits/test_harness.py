import json

import pytest

import offleash
from offleash import OffleashError
from offleash.data.formats.tables import write_rows
from offleash.data.layouts.reader import Layout
from offleash.data.problems import load_problems

NAME = "samples_doubles_2026-03-04T05-06-07.890.jsonl"


def logged(number, responses, target, metrics, chosen="none"):
    return {
        "doc_id": number,
        "doc": {"problem": f"Double {number}.", "answer": "working", "id": "same"},
        "target": target,
        "resps": [responses],
        "filtered_resps": responses[:1],
        "filter": chosen,
        "metrics": list(metrics),
        **metrics,
    }


def test_repeats_of_code_count_by_the_harnesss_pass_rate():
    def side(metrics):
        return [logged(n, ["return n * 2"] * 4, "assert double(1) == 2", metrics) for n in range(3)]

    result = offleash.audit(side({"pass_at_1": 0.25}), side({"pass_at_1": 0.75}))
    assert (result.k, result.pass_at_k["base"][1], result.pass_at_k["trained"][1]) == (4, 0.25, 0.75)
    assert offleash.overthinking(side({"pass@2": 1.0})).traces == 12
    with pytest.raises(OffleashError, match="--verifier code"):
        offleash.audit(side({"pass@2": 1.0}), side({"pass@2": 1.0}))


def test_math_verify_is_the_grade_unless_another_metric_is_chosen():
    rows = [logged(n, [f"${2 * n}$"], str(2 * n), {"exact_match": 0, "math_verify": 1}) for n in range(3)]
    result = offleash.audit(rows, rows)
    assert result.pass_at_k["base"][1] == 1 and "math_verify" in result.warnings[0]
    assert offleash.audit(rows, rows, correct_column="exact_match").pass_at_k["base"][1] == 0


def test_every_command_reads_a_log_and_counts_one_filter(tmp_path):
    rows = [
        logged(n, ["It makes 6."], str(2 * n), {"exact_match": 0}, chosen)
        for chosen in ("strict-match", "flexible-extract")
        for n in (3, 4)
    ]
    write_rows(path := tmp_path / NAME, rows)
    result = offleash.grade(path, out=path)
    assert (result.samples, result.correct) == (2, 1)
    written = [json.loads(line) for line in path.read_text().splitlines()]
    assert written == [row | {"correct": row["doc_id"] == 3} for row in rows]
    assert offleash.audit(path, path).pass_at_k["base"][1] == 0.5
    assert offleash.overthinking(path).traces == 2
    problems = load_problems(path, Layout()).problems
    assert [(each.prompt, each.answer) for each in problems] == [("Double 3.", "6"), ("Double 4.", "8")]


def test_a_folders_summaries_are_left_out(tmp_path):
    write_rows(tmp_path / "results.json", [{"idx": n, "response": "So 2.", "score": n % 2} for n in range(4)])
    write_rows(tmp_path / "totals.csv", [{"dataset": "sums", "acc": 50}])
    (tmp_path / "sums_metrics.json").write_text('{"acc": 50.0}')
    (tmp_path / "config.json").write_text('{"prompt": "{question}", "output": "results.json"}')
    result = offleash.audit(tmp_path, tmp_path)
    assert (result.problems, result.pass_at_k["base"][1]) == (4, 0.5)
    assert "totals.csv" in result.warnings[0]
    assert offleash.overthinking(tmp_path).traces == 4


def test_sides_under_different_system_messages_are_joined_with_a_warning():
    base, trained = (
        [{"system": text, "query": q, "correct": True} for q in "PQ"] for text in ("Think.", "Guess.")
    )
    result = offleash.audit(base, trained)
    assert result.problems == 2 and "system messages" in result.warnings[0]
