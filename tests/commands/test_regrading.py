"""Grades that different verifiers gave are never extended or compared together."""

import json
from functools import partial

import pytest
import tiny

import offleash
from offleash import OffleashError
from offleash.user_code.calling import load
from offleash.user_code.fingerprints import fingerprint_of

VERIFIER = """
import helper

def passes(completions, level, **columns):
    return [helper.SCORE * each for each in level]
"""
ENVIRONMENT = """
class Game:
    turns = 0

    def step(self, reply):
        self.turns += 1
        return "Again." if self.turns < 2 else None

    def score(self):
        return float(self.turns {})
"""


def write_problems(path, level):
    return tiny.write_rows(
        path, [{"prompt": f"{n}+1", "answer": str(n + 1), "level": level} for n in range(12)]
    )


@pytest.fixture
def verifier(tmp_path):
    (tmp_path / "helper.py").write_text("SCORE = 0.5")
    (tmp_path / "check.py").write_text(VERIFIER)
    return f"{tmp_path / 'check.py'}:passes"


@pytest.fixture
def evaluate(model_folder, tmp_path):
    data = write_problems(tmp_path / "problems.jsonl", 1)
    usual = {"samples": 2, "limit": 3, "max_new_tokens": 6, "device": "cpu"}
    return partial(offleash.evaluate, model=model_folder, data=data, out=tmp_path / "samples.jsonl", **usual)


@pytest.mark.parametrize("edit", ["code", "imported file", "column", "threshold"])
def test_eval_grades_its_file_again_when_anything_that_decides_a_grade_has_changed(
    evaluate, verifier, tmp_path, edit
):
    before = tiny.rows(evaluate(verifier=verifier).out)
    assert {row["correct"] for row in before} == {False}
    if edit == "code":
        (tmp_path / "check.py").write_text(VERIFIER.replace("*", "+").replace("++", "**"))
    elif edit == "imported file":
        (tmp_path / "helper.py").write_text("SCORE = 1.0")
    elif edit == "column":
        write_problems(tmp_path / "problems.jsonl", 2)
    threshold = 0.5 if edit == "threshold" else 1
    # The stored problem beyond this limit is graded again too.
    after = tiny.rows(evaluate(verifier=verifier, verifier_threshold=threshold, samples=3, limit=2).out)
    assert [row["completion"] for row in after[:6]] == [row["completion"] for row in before]
    assert [(row["correct"], row["outcome"]) for row in after] == [(True, "correct")] * 8


def test_an_unchanged_verifier_is_not_called_again(evaluate):
    calls = []

    def counting(completions, **columns):
        calls.extend(completions)
        return [1.0] * len(completions)

    evaluate(verifier=counting)
    calls.clear()
    evaluate(verifier=counting)
    assert len(calls) == 2  # These are the made-up replies that every function is tried on.


def test_an_edited_environment_scores_the_stored_replies_as_it_would_score_new_ones(evaluate, tmp_path):
    file = tmp_path / "game.py"
    evaluate = partial(evaluate, env=f"{file}:Game", max_new_tokens=40, samples=8)
    file.write_text(ENVIRONMENT.format("> 5"))
    evaluate()
    file.write_text(ENVIRONMENT.format("== 2"))
    regraded, fresh = tiny.rows(evaluate().out), tiny.rows(evaluate(out=tmp_path / "fresh.jsonl").out)
    assert regraded == fresh and {row["correct"] for row in fresh} == {True, False}


def test_a_run_whose_verifier_was_edited_reports_no_gain_from_the_edit(options, verifier, tmp_path):
    options |= {"data": write_problems(tmp_path / "problems.jsonl", 1), "verifier": verifier}
    offleash.train("grpo", **options | {"steps": 1})
    (tmp_path / "helper.py").write_text("SCORE = 1.0")
    audit = offleash.train("grpo", **options | {"steps": 2}).audit
    assert audit.pass_at_k["base"][1] == audit.pass_at_k["trained"][1] == 1


def test_audit_refuses_sides_that_were_graded_differently_until_both_are_graded_alike(
    evaluate, verifier, tmp_path
):
    base = evaluate(verifier=verifier).out
    regraded = offleash.grade(base, verifier=tiny.has_digit).rows
    assert {row["verifier"] for row in regraded} == {"has_digit"}
    lenient = evaluate(verifier=verifier, verifier_threshold=0.5, out=tmp_path / "lenient.jsonl").out
    for other in (regraded, lenient):
        with pytest.raises(OffleashError, match="not graded alike: the verifier changed"):
            offleash.audit(base, other)
    assert offleash.audit(base, lenient, verifier=verifier).pass_at_k["trained"][1] == 0


def test_audit_grades_both_sides_again_where_one_had_the_first_rules_of_a_built_in_verifier():
    sample = {"id": 1, "prompt": "Q", "answer": "42", "verifier": "math", "outcome": "wrong"}
    early = [{**sample, "completion": "It costs $42 over 14 days.", "correct": False}]
    result = offleash.audit(early, offleash.grade(early).rows)
    assert result.pass_at_k["base"][1] == result.pass_at_k["trained"][1] == 1
    assert any("both were graded again" in warning for warning in result.warnings)


def as_if_under_the_first_rules(run):
    config = json.loads((run / "config.json").read_text())
    config["rules"] = {}
    (run / "config.json").write_text(json.dumps(config))


def test_a_run_goes_on_under_corrected_rules_only_if_they_agree_or_the_user_says_so(options, capsys):
    options |= {"verifier": "math"}
    run = offleash.train("grpo", **options | {"steps": 1}).run
    as_if_under_the_first_rules(run)
    offleash.train("grpo", **options | {"steps": 2})
    assert "rules of the math verifier have been corrected" in " ".join(capsys.readouterr().err.split())

    as_if_under_the_first_rules(run)
    log = run / "rollouts.jsonl"
    log.write_text(log.read_text().replace('"correct": false', '"correct":  true', 1))
    with pytest.raises(OffleashError, match=r"1 of its latest 24 rollouts.*--regrade"):
        offleash.train("grpo", **options)
    assert offleash.train("grpo", **options, regrade=True).steps == 3


def test_a_run_whose_file_is_now_read_otherwise_says_so_and_still_opens(options):
    run = offleash.train("grpo", **options | {"steps": 1}).run
    as_if_under_the_first_rules(run)
    tiny.write_rows(options["data"], [{**row, "system": "Add."} for row in tiny.rows(options["data"])])
    with pytest.raises(OffleashError, match=r"now read otherwise.*another --out"):
        offleash.train("grpo", **options)
    assert offleash.audit(run).problems == 2


def test_a_fingerprint_follows_what_the_code_does_and_not_how_it_is_written(verifier, tmp_path):
    before = fingerprint_of(load(verifier))
    (tmp_path / "check.py").write_text(f"# A comment.\n{VERIFIER}\n\ndef unused():\n    return 1\n")
    assert fingerprint_of(load(verifier)) == before

    def above(limit):
        return lambda completions: [len(each) > limit for each in completions]

    assert fingerprint_of(above(1)) == fingerprint_of(above(1)) != fingerprint_of(above(2))
    assert fingerprint_of(partial(above, limit=1)) != fingerprint_of(partial(above, limit=2))


def test_golds_that_nothing_can_match_are_counted_and_a_file_of_them_is_refused(options, capsys):
    prose = "First add the 2 crates to the shelf, and then count them all again"
    rows = [{"prompt": f"{n}+1", "answer": prose if n < 2 else str(n + 1)} for n in range(6)]
    options |= {"verifier": None, "no_eval": True, "dry_run": True, "max_new_tokens": 6}
    assert offleash.train("grpo", **options | {"data": rows}).problems == {"training": 4}
    assert "Of the 6 golds of the given rows, 2 can match no answer" in " ".join(
        capsys.readouterr().err.split()
    )
    with pytest.raises(OffleashError, match=r"2 can match no answer.*First add.*--answer-column"):
        offleash.train("grpo", **options | {"data": rows[:3]})
    imitating = offleash.train("sft", **options | {"data": rows[:3]})
    assert (imitating.problems, imitating.verifier) == ({"training": 3}, None)


def test_a_study_takes_no_new_seed_after_its_verifier_was_edited(model_folder, verifier, tmp_path):
    data = write_problems(tmp_path / "problems.jsonl", 1)
    settings = {"model": str(model_folder), "data": str(data), "verifier": verifier, "max_new_tokens": 2}
    design = {
        "budget": {"steps": 1},
        "primary": {"arm": "grpo", "against": "gspo"},
        "settings": settings,
        "arms": {"grpo": {}, "gspo": {}},
    }
    study = partial(offleash.study, out=tmp_path / "study", workers=1, quiet=True)
    study(design | {"seeds": [0]})
    (tmp_path / "helper.py").write_text("SCORE = 1.0")
    assert study(design | {"seeds": [0]}).table.is_file()
    with pytest.raises(OffleashError, match="The verifier has changed since"):
        study(design | {"seeds": [0, 1]})
