"""Replies in each family's format, graded against a row's calls without a tokenizer."""

import json

import pytest

import offleash

ARGUMENTS = {"to": "Zürich, {a:1}", "code": "042", "seats": 2, "late": False, "stops": ["Basel", 7]}
BOOK = {"name": "rail.book-trip", "arguments": ARGUMENTS}
PING = {"name": "ping", "arguments": {}}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
TEXTS = {"to": "Zürich, {a:1}", "code": "042", "seats": "2", "late": "False", "stops": '["Basel", 7]'}
PYTHON = "rail.book-trip(to='Zürich, {a:1}', code='042', seats=2, late=false, stops=['Basel', 7])"


def tagged(*calls):
    return "".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)


FORMATS = {
    "hermes": tagged(BOOK),
    "qwen3.5": "<tool_call>\n<function=rail.book-trip>\n"
    + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in TEXTS.items())
    + "</function>\n</tool_call>",
    "glm": "<tool_call>rail.book-trip"
    + "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in TEXTS.items())
    + "</tool_call>",
    "llama": f'{{"name": "rail.book-trip", "parameters": {JSON}}}',
    "llama with a type": f'<|python_tag|>{{"type": "function", "name": "rail.book-trip", "parameters": {JSON}}}',
    "mistral": f"[TOOL_CALLS]rail.book-trip[ARGS]{JSON}",
    "older mistral": f"[TOOL_CALLS] {json.dumps([BOOK])}",
    "gpt-oss": "<|channel|>analysis<|message|>Book it.<|end|><|start|>assistant<|channel|>commentary "
    f"to=functions.rail.book-trip <|constrain|>json<|message|>{JSON}<|call|>",
    "gemma": '<|tool_call>call:rail.book-trip{code:<|"|>042<|"|>,late:false,seats:2,'
    'stops:[<|"|>Basel<|"|>,7],to:<|"|>Zürich, {a:1}<|"|>}<tool_call|>',
    "lfm": f"<|tool_call_start|>[{PYTHON}]<|tool_call_end|>",
    "olmo": f"<function_calls>{PYTHON}</function_calls>",
}


def grades(gold, *replies, **columns):
    rows = [{"prompt": "Q", "answer": gold, "completion": reply, **columns} for reply in replies]
    return [row["correct"] for row in offleash.grade(rows, verifier="tool-call").rows]


@pytest.mark.parametrize("family", FORMATS)
def test_each_familys_call_passes_and_no_near_miss_does(family):
    right = FORMATS[family]
    misses = [
        right.replace("042", "42"),
        right.replace("Basel", "Bern"),
        right.replace("book-trip", "book"),
        right.replace("seats", "places"),
        right + right,
        right + right[: len(right) * 3 // 4],
    ]
    assert grades([BOOK], right, *misses) == [True] + [False] * len(misses)
    assert grades([], right) == [False]


@pytest.mark.parametrize(
    "gold",
    [
        [BOOK],
        json.dumps([BOOK]),
        str([BOOK]),
        {"name": BOOK["name"], "parameters": ARGUMENTS},
        [{"id": "a", "type": "function", "function": {"name": BOOK["name"], "arguments": JSON}}],
        [BOOK | {"arguments": ARGUMENTS | {"of_another_tool": None}}],
        {"role": "assistant", "content": None, "tool_calls": [{"function": BOOK}]},
        f"<think> Book it. </think>\n{tagged(BOOK)}",
    ],
    ids=lambda gold: str(len(str(gold))),
)
def test_a_gold_in_any_form_chooses_the_verifier(gold):
    rows = [{"prompt": "Q", "answer": gold, "completion": text} for text in (tagged(BOOK), tagged(PING))]
    assert [row["correct"] for row in offleash.grade(rows).rows] == [True, False]


@pytest.mark.parametrize(
    "gold", [{"name": "Ada"}, {"name": "Ada", "age": 36}, {"name": "net", "parameters": {}, "year": 2}, "7"]
)
def test_other_json_is_no_call(gold):
    rows = [{"prompt": "Q", "answer": each, "completion": "No."} for each in (gold, [PING])]
    assert [row["correct"] for row in offleash.grade(rows, verifier="tool-call").rows] == [None, False]


def test_parallel_calls_come_in_any_order_with_none_extra_or_missing():
    calls = [{"name": "add", "arguments": {"n": n // 2}} for n in range(12)]
    in_one_block = "<tool_call>\n" + "\n".join(map(json.dumps, calls)) + "\n</tool_call>"
    replies = (
        tagged(*calls[::-1]),
        in_one_block,
        tagged(*calls[1:]),
        tagged(*calls, PING),
        tagged(*calls[::2]),
    )
    assert grades(calls, *replies) == [True, True, False, False, False]


@pytest.mark.parametrize(
    "extra",
    [
        '<tool_call>{"name": "ping", "arguments": {</tool_call>',
        "<tool_call>ping()</tool_call>",
        "<tool_call></tool_call>",
        '{"name": "ping", "arguments": "nothing"}',
        "{'name': 'ping', 'arguments': {}}",
        "<function=ping><parameter=a>1</function>",
        "[TOOL_CALLS]ping[ARGS]{}",
        f"{tagged(PING)}<think>No.</think>",
    ],
)
def test_an_extra_call_never_passes_however_it_is_written(extra):
    assert grades([BOOK], extra + tagged(BOOK), tagged(BOOK) + extra) == [False, False]
    assert grades([], extra) == [False]


def test_what_is_around_a_call_does_not_count():
    quoting = {"name": "say", "arguments": {"text": f"</tool_call>{json.dumps(PING)}"}}
    assert grades([quoting], tagged(quoting)) == [True]
    replies = f"<think>{tagged(PING)}</think>{tagged(BOOK)}", f'For {{"name": "Ada"}}: {tagged(BOOK)} Done.'
    assert grades([BOOK], *replies) == [True, True]


def test_a_reply_that_runs_away_is_only_wrong():
    deep = tagged(BOOK).replace("7", "[" * 700 + "]" * 700)
    floods = (mark * 20_000 for mark in ("<tool_call>", '{"name": ', "<function=a>", "a</think>b<think>"))
    assert not any(grades([BOOK], deep, f"<function_calls>f(n=0x{'f' * 9000})</function_calls>", *floods))


def test_json_has_types():
    replies = (tagged({"name": "f", "arguments": {"n": n}}) for n in (1.0, "1", True))
    assert grades([{"name": "f", "arguments": {"n": 1}}], *replies) == [True, False, False]


@pytest.mark.parametrize(
    "gold",
    [[], "[]", {"role": "assistant", "content": "Hi."}, "<think>Talk.</think><response>Hi.</response>"],
)
def test_where_no_call_is_right_a_reply_is_still_needed(gold):
    assert grades(gold, "Hello.", tagged(PING), "", "<think>Well") == [True, False, False, False]
    assert grades(gold, "Hello, I will", truncated=True) == [False]


def test_samples_of_a_conversation_are_graded_against_its_last_reply():
    asked = {"role": "user", "content": "Q"}
    calling = {"role": "assistant", "tool_calls": [{"type": "function", "function": BOOK}]}
    rows = [
        {"messages": [asked, gold], "tools": [{"name": BOOK["name"]}], "response": reply}
        for gold in (calling, {"role": "assistant", "content": "No need."})
        for reply in (calling, {"role": "assistant", "content": "Hello."})
    ]
    assert [row["correct"] for row in offleash.grade(rows).rows] == [True, False, False, True]
