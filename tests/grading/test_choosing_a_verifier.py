import json
import shutil
from contextlib import contextmanager

import pytest
import tiny

import offleash
from offleash import OffleashError
from offleash.grading.verifiers.choosing import Choice
from offleash.plan import problem_sets

TOPICS = ["tech_support", "billing", "card", "card_arrival"]
CALL = [{"name": "f", "arguments": {"x": 1}}]


def rows_of(golds, prompt="Question {}"):
    return [{"prompt": prompt.format(place), "answer": gold} for place, gold in enumerate(golds)]


@pytest.mark.parametrize(
    ("rows", "verifier"),
    [
        (rows_of(["12", "3/4", "x^2 + 1", "5 apples"]), "math"),
        (rows_of(["2x", "x^2", "\\sqrt{x}"] * 5), "math"),
        (rows_of([0, 1, 2] * 5), "math"),
        (rows_of(["pi/2", "ln 2", "xy-z"]), "math"),
        (
            rows_of([{"aliases": ["Mars"], "value": "Mars", "normalized_matched_wiki_entity_name": ""}]),
            "exact",
        ),
        (rows_of([[{"text": "Mars", "answer_start": 3}]]), "exact"),
        (rows_of("ABCD" * 5), "math"),
        (rows_of(["yes", "no"] * 5), "math"),
        (rows_of(["yes", "no", "maybe"] * 5), "label"),
        (rows_of(TOPICS * 3), "label"),
        (rows_of(["Python", "Rust", "Go", "C++", "404", "Java"] * 3), "label"),
        (rows_of(["正面", "负面"] * 3), "label"),
        (rows_of(["happy", "sad"], "Is text {} happy or sad?"), "label"),
        (rows_of(["Vienna", "Marie Curie", "the Nile", "Vienna"]), "exact"),
        (rows_of([["Mars", "the red planet"], {"aliases": ["Venus"], "value": "Venus"}]), "exact"),
        (rows_of(["billing"] * 9), "exact"),
        (rows_of(["Vienna", "12", "x + 1"]), "math"),
        (rows_of([{"city": "Linz"}, '{"name": "x", "value": 2}', [{"a": 1}]]), "json"),
        (rows_of([["a", "b"], ["c"], "[]"], "List those of text {} as JSON."), "json"),
        (rows_of([["2", "5"], "[1, 4]", {"answer": "72"}]), "math"),
        (rows_of([{"city": "Linz"}, "12", "13"]), "math"),
        (rows_of([CALL, json.dumps(CALL)]), "tool-call"),
        (rows_of([CALL, [], []]), "tool-call"),
        (rows_of([{"city": "Linz"}, "[]", "[]"]), "json"),
        (rows_of([{"numbers": [1, 2], "target": 3}]), "countdown"),
    ],
)
def test_every_command_chooses_alike_and_says_why(rows, verifier, model_folder, capsys):
    said = f"is {verifier}, since its golds are"
    assert offleash.evaluate(model=model_folder, data=rows, dry_run=True).verifier == verifier
    assert (
        offleash.train("grpo", model=model_folder, data=rows, no_eval=True, dry_run=True).verifier == verifier
    )
    assert " ".join(capsys.readouterr().err.split()).count(said) == 2
    samples = [row | {"completion": "?"} for row in rows for _ in range(8)]
    assert said in offleash.grade(samples).verifier_choice
    assert any(said in each for each in offleash.audit(samples, samples).warnings)


def test_a_file_that_is_sorted_by_label_has_all_of_them(tmp_path):
    rows = [
        row | {"completion": "billing, or else card"} for row in rows_of(["billing"] * 3000 + ["card"] * 2)
    ]
    assert offleash.grade(tiny.write_rows(tmp_path / "s.jsonl", rows)).correct == 0


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_a_part_of_a_graded_file_gets_the_same_grades(tmp_path, suffix):
    rows = rows_of(TOPICS * 3)
    replies = {"tech_support": "It is tech support.", "billing": "billing or card", "card": "card arrival"}
    rows = [row | {"completion": replies.get(row["answer"], "card_arrival")} for row in rows]
    whole = offleash.grade(offleash.grade(rows, out=tmp_path / f"graded{suffix}").out).rows
    assert [row["correct"] for row in whole[:4]] == [True, False, False, True]
    assert [offleash.grade([row]).rows[0]["correct"] for row in whole] == [row["correct"] for row in whole]


@pytest.fixture
def options(options):
    return options | {"data": rows_of(TOPICS * 5), "verifier": None, "steps": 1}


def labels_in(file):
    return json.loads(tiny.rows(file)[0].get("verifier_options", "{}")).get("labels")


def test_evaluations_have_all_of_a_runs_labels_and_compare_with_a_model_that_has_fewer(options, tmp_path):
    test = rows_of(["billing", "card"] * 3, "Unseen {}")
    run = offleash.train("grpo", **options, eval_data=[{"data": test[:1]}, {"data": rows_of([7], "{}?")}]).run
    assert labels_in(run / "evals/set-1/step-000000.jsonl") == sorted(TOPICS)
    assert tiny.rows(run / "evals/set-2/step-000000.jsonl")[0]["verifier"] == "math"
    assert offleash.evaluate(model=run, data=rows_of([7], "{}?"), dry_run=True).verifier == "math"

    asked = {"data": test, "max_new_tokens": 6, "samples": 2}
    base = offleash.evaluate(model=options["model"], **asked, out=tmp_path / "base.jsonl").out
    trained = offleash.evaluate(model=run, **asked, out=tmp_path / "trained.jsonl").out
    assert (labels_in(base), labels_in(trained)) == (["billing", "card"], sorted(TOPICS))
    for file in (base, trained):
        replies = [{"completion": f"{row['answer']} arrival", "truncated": False} for row in tiny.rows(file)]
        tiny.write_rows(file, [row | reply for row, reply in zip(tiny.rows(file), replies, strict=True)])
    assert offleash.audit(base, trained).pass_at_k == {side: {1: 0.5, 2: 0.5} for side in ("base", "trained")}


def test_labels_and_a_schema_are_for_their_own_verifiers(options):
    with pytest.raises(OffleashError, match="--labels is for --verifier label"):
        offleash.train("grpo", **options | {"verifier": "math"}, labels=TOPICS, dry_run=True)
    options["data"] = [options["data"], {"data": rows_of(range(9), "{}?"), "verifier": "math"}]
    run = offleash.train("grpo", **options, labels=["odd"]).run
    assert labels_in(run / "evals/set-1/step-000000.jsonl") == sorted([*TOPICS, "odd"])


def test_a_runs_log_is_graded_as_the_run_graded_it(options):
    sources = [options["data"], rows_of([{"a": 1}] * 9, "JSON {}"), rows_of(range(9), "{}?")]
    log = offleash.train("grpo", **options | {"data": sources, "prompts_per_step": 9}).run / "rollouts.jsonl"
    replies = {"set-1": "It is {}.", "set-2": '{{"a":1}}', "set-3": "It is {}."}
    rows = [
        row | {"completion": replies[row["data_source"]].format(row["answer"]), "truncated": False}
        for row in tiny.rows(log)
    ]
    graded = offleash.grade(rows)
    assert graded.accuracy == 1 and {row["verifier"] for row in graded.rows} == {"label", "json", "math"}


@contextmanager
def as_when_math_was_the_default():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(problem_sets, "choose_verifier", lambda problems: Choice("math", "it is the default"))
        yield


def verifiers_under(folder):
    return {row["verifier"] for file in folder.rglob("evals/*/*.jsonl") for row in tiny.rows(file)}


@pytest.mark.parametrize("kind", ["file", "mixture", "named set"])
def test_a_stored_run_keeps_its_verifier(options, kind):
    words = ["billing", "shipping"] * 5
    options["data"] = [rows_of(words), rows_of(words, "Other {}")] if kind == "mixture" else rows_of(words)
    options |= {"eval_data": [{"data": rows_of(words, "Unseen {}")}]} if kind == "named set" else {}
    with as_when_math_was_the_default():
        offleash.train("grpo", **options)
    assert verifiers_under(offleash.train("grpo", **options | {"steps": 2}).run) == {"math"}
    assert verifiers_under(offleash.train("grpo", **options | {"out": options["out"] / "../new"}).run) == {
        "label"
    }


def test_a_stored_run_without_a_verifier_gains_none(options):
    options |= {"data": rows_of([{"city": "Linz"}] * 10), "reward": tiny.has_digit}
    with as_when_math_was_the_default():
        offleash.train("grpo", **options)
    assert verifiers_under(offleash.train("grpo", **options | {"steps": 2}).run) == {None}


def test_a_samples_file_and_a_study_keep_theirs(options, tmp_path):
    options["data"] = str(tiny.write_rows(tmp_path / "p.jsonl", rows_of(["billing", "shipping"] * 5)))
    asked = {name: options[name] for name in ("model", "data", "max_new_tokens")} | {
        "out": tmp_path / "s.jsonl"
    }
    design = {
        "budget": {"steps": 1},
        "primary": {"arm": "grpo", "against": "gspo"},
        "settings": {
            name: value for name, value in options.items() if name not in ("out", "steps", "verifier")
        },
        "arms": {"grpo": {}, "gspo": {}},
    }
    with as_when_math_was_the_default():
        offleash.evaluate(**asked)
        study = offleash.study(design | {"seeds": [0]}, out=tmp_path / "study", workers=1, quiet=True).out
    assert {row["verifier"] for row in tiny.rows(offleash.evaluate(**asked, samples=2).out)} == {"math"}
    assert offleash.grade(asked["out"]).verifier_choice is None
    shutil.rmtree(study / "runs")
    design["arms"]["cispo"] = {}
    offleash.study(design | {"seeds": [0, 1]}, out=study, workers=1, quiet=True)
    assert verifiers_under(study) == {"math"}


def test_samples_without_prompts_are_each_a_problem():
    assert (
        "is label"
        in offleash.grade([{"answer": each, "completion": each} for each in TOPICS * 3]).verifier_choice
    )


def test_golds_that_are_messages_without_calls_are_not_tool_calls():
    rows = [row | {"completion": "8"} for row in rows_of([[{"role": "assistant", "content": "7"}]] * 3)]
    assert offleash.grade(rows).correct == 0


def test_samples_of_one_question_with_other_tools_are_other_problems():
    tools = [[{"name": name, "parameters": {"type": "object", "properties": {}}}] for name in "fg"]
    rows = [{"prompt": "Go.", "tools": each, "correct": True} for each in tools]
    assert offleash.audit(rows, rows).problems == 2
