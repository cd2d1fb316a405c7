"""An audit counts only the model's own samples, with the grades of their own verifier."""

import pytest
import tiny

import offleash
from offleash import OffleashError

RIGHT = {"prompt": "Q", "completion": "7", "answer": "7"}


def unless_easy(completions, level, **_):
    grades = tiny.has_digit(completions)
    return [None if each == "easy" else grade for each, grade in zip(level, grades, strict=True)]


def test_a_set_that_the_runs_verifier_left_ungraded_stays_out(options):
    def rows(level, count):
        return [{"prompt": f"{level} {n}", "answer": "1", "level": level} for n in range(count)]

    sets = [{"name": "easy", "data": rows("easy", 5)}, {"name": "hard", "data": rows("hard", 3)}]
    options |= {"data": rows("train", 6), "verifier": unless_easy, "eval_data": sets, "steps": 1}
    run = offleash.train("grpo", **options)
    assert run.audit.problems == 3 and len(run.audit.left_out.too_few_samples) == 5
    assert run.audit.pass_at_k["trained"] == pytest.approx(run.evaluations["hard"][1].pass_at_k)
    assert offleash.overthinking(run.run).by["file"]["easy"].accuracy is None


@pytest.mark.parametrize("recorded", [{"verifier": "strict"}, {}])
def test_a_file_that_opens_with_null_grades_keeps_its_later_ones(tmp_path, recorded):
    rows = [
        {"id": n, **RIGHT, "prompt": f"Q{n}", "correct": None if n < 1001 else False, **recorded}
        for n in range(1005)
    ]
    file = tiny.write_rows(tmp_path / "samples.jsonl", rows)
    result = offleash.audit(file, file)
    assert (result.problems, result.pass_at_k["base"][1]) == (4, 0)
    assert offleash.overthinking(file).accuracy == 0


@pytest.mark.parametrize("grade", [{"correct": None}, {}])
def test_samples_that_name_their_verifier_are_graded_by_another_only_when_asked(grade):
    rows = [{"id": 1, **RIGHT, "verifier": "strict", **grade}]
    with pytest.raises(OffleashError, match="--verifier"):
        offleash.audit(rows, rows)
    assert offleash.overthinking(rows).accuracy is None
    result = offleash.audit(rows, rows, verifier="exact")
    assert result.pass_at_k["base"][1] == 1 and result.base.settings["verifier"] == ["exact"]


def test_a_side_that_is_graded_here_is_not_set_beside_another_verifiers_grades():
    ungraded, strict = [{"id": 1, **RIGHT}], [{"id": 1, **RIGHT, "verifier": "strict", "correct": False}]
    with pytest.raises(OffleashError, match="not graded alike"):
        offleash.audit(ungraded, strict)
    assert offleash.audit(ungraded, offleash.grade(ungraded).rows).pass_at_k["base"][1] == 1


def test_a_log_of_hinted_rollouts_gives_the_accuracy_that_training_reported(options):
    changes = {"data": tiny.HINTED["data"][:3], "no_eval": True, "steps": 2, "adaptive_sampling": True}
    run = offleash.train("grpo", **options | tiny.HINTED | changes)
    log = run.run / "rollouts.jsonl"
    assert {bool(row.get("hint")) for row in tiny.rows(log) if row.get("follow_up")} == {True, False}
    result = offleash.audit(log)
    assert result.k == 4 and "with a hint" in result.warnings[0]
    assert [each[1] for each in result.pass_at_k.values()] == pytest.approx(
        [row["accuracy"] for row in run.metrics]
    )
    assert offleash.overthinking(log).traces <= 3 * 4


@pytest.mark.parametrize(
    "other",
    [
        {"role": "teacher"},
        {"role": "explorer"},
        {"role": "demonstration", "copy_of": "1-0-0"},
        {"follow_up": True},
        {"privileged": "It is 7."},
    ],
)
def test_rollouts_that_are_not_the_models_own_are_left_out(other):
    def rows(logged):
        own = {**RIGHT, "role": "student", "correct": False, **logged}
        both = (own, own | other | {"correct": True})
        return [{"id": 1, "step": step, **row} for step in (1, 2) for row in both]

    log = rows({"stage": "grpo", "policy_version": 0})
    assert offleash.audit(log).pass_at_k["trained"] == {1: 0} and offleash.overthinking(log).accuracy == 0
    # In any other file, these columns are the user's.
    assert offleash.audit(rows({})).pass_at_k["trained"][1] == 0.5
