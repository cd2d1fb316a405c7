"""The grades here are model-labelled."""

import json
import socket

import pandas
import pytest
import tiny

import offleash
from offleash import OffleashError

LABELS = ["card", "card_arrival", "not spam", "spam", "C++", "Sci/Tech", "LABEL_1", "LABEL_10", "退款"]
ORDER = {"city": "Linz", "count": 6, "paid": True, "stops": ["dock", "depot"]}
TEXT = json.dumps(ORDER)
SCHEMA = {"type": "object", "properties": {"count": {"type": "integer", "maximum": 9}}, "required": ["count"]}


def graded(gold, reply, **columns):
    flags = {name: columns.pop(name) for name in ("verifier", "labels", "json_schema") if name in columns}
    [row] = offleash.grade([{"prompt": "?", "answer": gold, "completion": reply, **columns}], **flags).rows
    return row["correct"]


@pytest.mark.parametrize(
    ("reply", "named"),
    [
        ("card_arrival", "card_arrival"),
        ("It is about **Card Arrival**.", "card_arrival"),
        ("card\\_arrival", "card_arrival"),
        ('{"intent": "card"}', "card"),
        ("_spam_", "spam"),
        ("This is not spam.", "not spam"),
        ("c++", "C++"),
        ("Topic: sci/tech", "Sci/Tech"),
        ("LABEL_10", "LABEL_10"),
        ("LABEL_1. Yes, LABEL_1.", "LABEL_1"),
        ("这是退款问题", "退款"),
        ("<think>spam or card?</think>card", "card"),
        ("Either spam or card would fit.\nAnswer: card", "card"),
        ("card or spam", None),
        ("card, card_arrival", None),
        ("Answer: card or spam", None),
        ("card_payment", None),
        ("cardigan", None),
        ("anti-spam", None),
        ("It isn't a card.", None),
        ("There is nothing spam about it.", None),
        ("I don't think it's a card.", None),
        ("**Category:** card\nReason: it only looks like spam.", "card"),
        ("Label: card\nLabel: spam", None),
        ("LABEL_100", None),
        ("<think>card", None),
        ("", None),
    ],
)
def test_a_reply_gives_the_one_label_that_it_names(reply, named):
    assert [each for each in LABELS if graded(each, reply, labels=LABELS)] == [named] * bool(named)


def test_a_reply_that_was_cut_off_gives_a_label_only_by_stating_it():
    assert not graded("spam", "It could be spam, or", labels=LABELS, truncated=True)
    assert graded("spam", "<answer>spam</answer> That is because", labels=LABELS, truncated=True)


@pytest.mark.parametrize(
    "gold", [ORDER, TEXT, str(ORDER), f"```json\n{TEXT}\n```", f"<think>Hm.</think>{TEXT}"]
)
@pytest.mark.parametrize(
    ("reply", "correct"),
    [
        (json.dumps(ORDER, indent=1, sort_keys=True), True),
        (f"For {{name}} [sic], see [1]:\n```json\n{TEXT}\n```\nAnything else?", True),
        (f'<think>{{"city": "Graz"}}</think><answer>{TEXT}</answer>', True),
        (TEXT.replace("6", "6.0").replace("Linz", "\\u004cinz"), True),
        (TEXT.replace("6", '"6"'), False),
        (TEXT.replace("true", "1"), False),
        (TEXT.replace("Linz", "linz"), False),
        (json.dumps(ORDER | {"stops": ["depot", "dock"]}), False),
        (json.dumps(ORDER | {"note": None}), False),
        (json.dumps([ORDER]), False),
        (f"[1, {TEXT}, 2]", False),
        (json.dumps({"order": ORDER})[:-1], False),
        (f"{{order: {TEXT}}}", False),
        (TEXT + "}", False),
        (str(ORDER), False),
        ('{"city": "Graz", ' + TEXT[1:], False),
        (f'{{"city": "Graz"}} or {TEXT}', False),
        ("[" * 100_000 + '"', False),
        ("No order.", False),
    ],
    ids=lambda value: str(value)[:40],
)
def test_json_is_compared_by_value(gold, reply, correct):
    assert graded(gold, reply) is correct


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ([{"a": 1}], '[{"a": 1}]', '{"a": 1}'),
        (["x"], 'They are ["x"].', '"x"'),
        ("[]", "[ ]", "{}"),
        (7, "7", '"7"'),
    ],
)
def test_json_may_be_an_array_or_a_single_value(gold, right, wrong):
    assert (graded(gold, right, verifier="json"), graded(gold, wrong, verifier="json")) == (True, False)


def test_parquet_pads_golds_and_schemas_with_nulls_that_a_reply_need_not_give(tmp_path):
    rows = [
        {
            "prompt": key,
            "answer": {key: 1},
            "completion": json.dumps({key: 1}),
            "schema": {"properties": {key: {"minimum": 1}}},
        }
        for key in "ab"
    ]
    pandas.DataFrame(rows).to_parquet(tmp_path / "s.parquet")
    assert offleash.grade(tmp_path / "s.parquet").correct == 2
    assert not graded('{"a": 1, "b": null}', '{"a": 1}')


@pytest.mark.parametrize(
    "given",
    [
        {"json_schema": SCHEMA},
        {"verifier": "json", "schema": json.dumps(SCHEMA)},
        {
            "verifier": "json",
            "response_format": {"type": "json_schema", "json_schema": {"name": "o", "schema": SCHEMA}},
        },
    ],
)
def test_a_schema_alone_can_grade(given):
    replies = ['{"count": 3}', '{"count": 30}', '{"count": "3"}', "{}", "three"]
    assert [graded(None, each, **given) for each in replies] == [True, False, False, False, False]
    assert graded({"count": 3}, '{"count": 4}', **given) is False


def test_a_schema_is_checked_and_fetches_nothing(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It opened a connection."))
    with pytest.raises(OffleashError, match="nothing is fetched"):
        graded(ORDER, TEXT, schema={"$ref": "http://127.0.0.1:9/order.json"})
    with pytest.raises(OffleashError, match=r"not valid at \$\.required"):
        graded(ORDER, TEXT, schema={"type": "object", "required": "count"})
    assert graded(ORDER, TEXT, schema="CREATE TABLE orders (city TEXT)")


def test_the_share_of_right_fields_is_a_measure_and_can_be_a_reward(options, monkeypatch):
    from offleash.engine.prompts import Prompter

    # Of city, count, paid, two stops and an extra note, the city and the first stop are right.
    reply = json.dumps({"city": "Linz", "count": 7, "stops": ["dock"], "note": ""})
    monkeypatch.setattr(Prompter, "decode", lambda *_, **__: reply)
    options |= {"verifier": None, "steps": 1, "reward": "right-fields=0.5"}
    with pytest.raises(OffleashError, match="is for the json verifier"):
        offleash.train("grpo", **options, dry_run=True)
    run = offleash.train(
        "grpo", **options | {"data": [{"prompt": str(n), "answer": ORDER} for n in range(9)]}
    )
    assert run.metrics[0]["accuracy"] == 0 and run.metrics[0]["reward"] == pytest.approx(0.5 * 2 / 6)
    assert run.evaluations["held-out"][0].measures == {"right_fields": pytest.approx(2 / 6)}


def test_a_schema_from_a_flag_goes_with_the_samples(model_folder, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    rows = [{"prompt": "a", "answer": {"count": 3}}, {"prompt": "b", "answer": {"count": 30}}]
    asked = {"model": model_folder, "json_schema": tmp_path / "schema.json", "max_new_tokens": 2}
    assert offleash.evaluate(**asked, data=rows, dry_run=True).problems == {"the given rows": 1}
    [sample] = tiny.rows(offleash.evaluate(**asked, data=[{"prompt": "a"}], out=tmp_path / "s.jsonl").out)
    (tmp_path / "schema.json").unlink()
    edited = [sample | {"completion": json.dumps({"count": count})} for count in (3, 30)]
    again = offleash.grade(edited).rows
    assert [row["correct"] for row in again] == [True, False] and again[0]["graded_by"] == sample["graded_by"]


@pytest.mark.parametrize(
    ("columns", "demonstration"),
    [
        ({"answer": {"city": "Wörgl", "paid": True}}, '{"city": "Wörgl", "paid": true}'),
        ({"answer": "{'paid': None}"}, '{"paid": null}'),
        ({"answer": [{"a": 1}, {"b": 2}]}, '[{"a": 1}, {"b": 2}]'),
        ({"answer": [{"a": 1}]}, '[{"a": 1}]'),
        ({"answer": '{"a":1}'}, '{"a":1}'),
        ({"answer": {"a": 1}, "completion": 'Here: {"a": 1}'}, 'Here: {"a": 1}'),
    ],
)
def test_a_gold_is_imitated_as_json(model_folder, columns, demonstration):
    asked = {"model": model_folder, "data": [{"prompt": "?", **columns}], "no_eval": True, "dry_run": True}
    assert offleash.train("sft", **asked).demonstration == demonstration


@pytest.mark.parametrize(
    ("labels", "reply"),
    [
        (["entailment", "-"], "entailment - both say so."),
        (["-", "entailment"], "-"),
        (["Positive.", "Negative."], "Answer: Positive."),
        (["positive", "Positive.", "negative"], "Positive."),
        (["reverted_payment?", "card"], "reverted payment"),
        (["yes", "no", "maybe"], "Yes, the study found no side effects."),
        (["no", "yes", "maybe"], "No, it did not."),
    ],
)
def test_punctuation_and_common_words_as_labels(labels, reply):
    assert graded(labels[0], reply, labels=labels) and not graded(labels[-1], reply, labels=labels)


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"type": "string"}, '"a"', "1"),
        ({"type": ["array", "null"], "items": {}}, "[1, 2]", "{}"),
        ({"type": "number", "multipleOf": 0.5}, "1.5", "9" * 400),
    ],
)
def test_a_schema_may_want_any_type(schema, right, wrong):
    assert [graded(None, each, json_schema=schema) for each in (right, wrong)] == [True, False]


def test_one_unusable_schema_costs_only_its_row(model_folder):
    schemas = [SCHEMA, {"type": "object", "required": "count"}]
    rows = [{"prompt": str(each), "answer": ORDER, "completion": TEXT, "schema": each} for each in schemas]
    assert [row["correct"] for row in offleash.grade(rows).rows] == [True, None]
    assert list(offleash.evaluate(model=model_folder, data=rows, dry_run=True).problems.values()) == [1]
