"""Files of tools and calls, from their layouts to the prompts, demonstrations and grades."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest
import tiny
from chat_server import chat_server, completion

import offleash
from offleash import OffleashError
from offleash.data.layouts.reader import Layout
from offleash.data.problems import load_problems


def schema(name, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"name": name, "description": "Does it.", "parameters": parameters}


RING, WAIT = schema("ring", who="string"), schema("wait", hours="integer")
TOOLS = [{"type": "function", "function": each} for each in (RING, WAIT)]
CALLS = {
    "Phone Ida": {"name": "ring", "arguments": {"who": "Ida"}},
    "Rest": {"name": "wait", "arguments": {"hours": 2}},
}


def user(text):
    return {"role": "user", "content": text}


def calling(*calls):
    return {"role": "assistant", "tool_calls": [{"type": "function", "function": call} for call in calls]}


def tagged(*calls):
    return "\n".join(f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls)


def as_text(call):
    return call | {"arguments": json.dumps(call["arguments"])}


def talk(question, call, write=calling):
    return [user(question), write(call) if call else {"role": "assistant", "content": "Hello."}]


def xlam(tool):
    properties = tool["parameters"]["properties"]
    return tool | {"parameters": {key: {"type": each["type"][:3]} for key, each in properties.items()}}


LAYOUTS = {
    "openai": lambda q, call: {"messages": talk(q, call), "tools": TOOLS},
    "all as text": lambda q, call: {
        "messages": talk(q, call and as_text(call)),
        "tools": json.dumps([RING, WAIT]),
    },
    "functions": lambda q, call: {
        "messages": talk(
            q, call, lambda call: {"role": "assistant", "content": None, "function_call": as_text(call)}
        ),
        "functions": [RING, WAIT],
    },
    "trl": lambda q, call: {"prompt": [user(q)], "completion": talk(q, call)[1:], "tools": TOOLS},
    "xlam": lambda q, call: {
        "query": q,
        "tools": json.dumps([xlam(RING), xlam(WAIT)]),
        "answers": json.dumps([call] if call else []),
    },
    "sharegpt": lambda q, call: {
        "conversations": [
            {"from": "human", "value": q},
            {"from": "function_call", "value": json.dumps(call)}
            if call
            else {"from": "gpt", "value": "Hello."},
        ],
        "tools": json.dumps([RING, WAIT]),
    },
    "a gold column": lambda q, call: {
        "prompt": q,
        "tools": TOOLS,
        "answer": tagged(call) if call else "Hello.",
    },
    "a column of calls": lambda q, call: {"prompt": q, "tools": TOOLS, "tool_calls": call and [call]},
}


def rows_in(layout="openai"):
    return [LAYOUTS[layout](*each) for each in (*CALLS.items(), ("Hi", None))]


def saved(rows, path):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            cells = ([json.dumps(v) if isinstance(v, list) else v for v in row.values()] for row in rows)
            csv.writer(file).writerows([rows[0], *cells])
    else:
        tiny.write_rows(path, rows)
    return path


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_problems(layout, suffix, tmp_path):
    problems = load_problems(saved(rows_in(layout), tmp_path / f"rows{suffix}"), Layout()).problems
    assert [each.id for each in problems] == [each.id for each in load_problems(rows_in(), Layout()).problems]
    assert all(list(each.tools) == TOOLS for each in problems)
    *calls, plain = (each.demonstration for each in problems)
    assert calls == list(map(tagged, CALLS.values()))
    assert plain in ("Hello.", "None of the tools suits this request.")
    samples = [
        {"prompt": each.prompt, "answer": each.answer, "completion": other.demonstration}
        for each in problems
        for other in problems
    ]
    assert [row["correct"] for row in offleash.grade(samples).rows] == [a == b for a in "abc" for b in "abc"]


@pytest.mark.parametrize("hours", ["2", 2.0])
def test_a_golds_numbers_have_the_type_that_its_tool_declares(hours):
    calls = [{"name": "wait", "arguments": {"hours": hours}}, {"name": "ring", "arguments": {"who": "112"}}]
    [problem] = load_problems([{"messages": [user("Q"), calling(*calls)], "tools": TOOLS}], Layout()).problems
    calls[0] = CALLS["Rest"]
    assert (problem.answer, problem.demonstration) == (calls, tagged(*calls))


def template(call, calls="m.tool_calls", end="<turn>"):
    return (
        "<start>{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
        f"{{% for m in messages %}}{{{{ m.role[0] }}}}:{{{{ m.content }}}}{{% for c in {calls} %}}{call}{{% endfor %}}"
        f"{{{{ {end!r} if m.tool_calls else '<turn>' }}}}"
        "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
    )


XML = template(
    "<function={{ c.function.name }}>{% for k, v in c.function.arguments.items() %}"
    "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function>"
)
# As in gpt-oss, a turn has one call and ends with a token of its own.
ONE_CALL = template(
    " to=functions.{{ c.function.name }} {{ c.function.arguments | tojson }}",
    "(m.tool_calls or [])[:1]",
    "<end>",
)
PHONE, REST = CALLS.values()
EARLIER = [
    user("Q"),
    {
        "role": "assistant",
        "tool_calls": [{"id": n, "function": as_text(c)} for n, c in (("a", PHONE), ("b", REST))],
    },
    {"role": "tool", "tool_call_id": "b", "content": "rested"},
    {"role": "tool", "tool_call_id": "a", "content": "rang"},
]


@pytest.fixture
def train(options, tmp_path):
    def run(data, chat_template=tiny.TEMPLATE, recipe="sft", **changes):
        model = tmp_path / "model"
        if not model.exists():
            tiny.save(model, template=chat_template)
        usual = {"model": model, "data": data, "steps": 1, "verifier": None, "no_eval": True}
        return offleash.train(recipe, **options | usual | {"prompts_per_step": len(data)} | changes).run

    return run


def trained(run):
    decode = tiny.tokenizer().decode
    return [
        (decode(row["prompt_ids"]), decode(row["turns"][0]["ids"]))
        for row in tiny.rows(run / "rollouts.jsonl")
    ]


@pytest.mark.parametrize(
    ("chat_template", "prompt", "reply"),
    [
        (
            XML,
            "<start>[ring][wait]u:Q<turn>a:<function=ring><parameter=who>Ida</parameter></function>"
            "<function=wait><parameter=hours>2</parameter></function><turn>t:rang<turn>t:rested<turn>a:",
            "<function=wait><parameter=hours>2</parameter></function><turn>",
        ),
        (
            ONE_CALL,
            '<start>[ring][wait]u:Q<turn>a: to=functions.ring {"who": "Ida"}<end>t:rang<turn>'
            'a: to=functions.wait {"hours": 2}<end>t:rested<turn>a:',
            ' to=functions.wait {"hours": 2}<end>',
        ),
        (
            tiny.TEMPLATE,
            f"final answer.<turn>a:{tagged(PHONE, REST)}<turn>"
            "u:<tool_response>\nrang\n</tool_response>\n<tool_response>\nrested\n</tool_response><turn>a:",
            f"{tagged(REST)}<turn>",
        ),
    ],
    ids=["xml", "one call a turn", "no tools"],
)
def test_tools_earlier_calls_and_the_demonstration_are_in_the_models_format(
    train, chat_template, prompt, reply
):
    [(shown, written)] = trained(
        train([{"messages": [*EARLIER, calling(REST)], "tools": TOOLS}], chat_template)
    )
    assert shown.endswith(prompt) and written == reply
    assert (json.dumps(RING) in shown) == (chat_template == tiny.TEMPLATE)


def test_a_template_with_one_call_a_turn_drops_none_of_a_demonstration(train):
    [(_, written)] = trained(
        train([{"messages": [user("Q"), calling(PHONE, REST)], "tools": TOOLS}], ONE_CALL)
    )
    assert written == f"{tagged(PHONE, REST)}<turn>"


def test_a_question_with_other_tools_is_another_problem_and_is_still_held_out(train, tmp_path):
    rows = [
        {"messages": talk("Phone Ida", PHONE), "tools": tools} for tools in (TOOLS, TOOLS[::-1], TOOLS[:1])
    ]
    model = train(rows[:1], XML)
    result = offleash.evaluate(
        model=model, data=rows, samples=1, max_new_tokens=2, out=tmp_path / "samples.jsonl"
    )
    assert [row["tools"] for row in tiny.rows(result.out)] == [TOOLS[:1]]


def test_a_tools_name_in_one_question_does_not_hide_the_tools():
    rows = [{"messages": talk(question, PHONE), "tools": TOOLS[:1]} for question in ("ring Ida", "Phone Ida")]
    assert all(each.tools for each in load_problems(rows, Layout()).problems)


def test_rl_samples_each_rows_tools(train):
    rows = tiny.rows(train(rows_in(), XML, "grpo") / "rollouts.jsonl")
    assert all(tiny.tokenizer().decode(row["prompt_ids"]).startswith("<start>[ring][wait]") for row in rows)
    assert {name for row in rows for name in row["scores"]} == {"tool-call"}


def test_rows_that_end_after_their_calls_are_pointed_out():
    rows = [{"messages": [*EARLIER, {"role": "assistant", "content": "Done."}], "tools": TOOLS}]
    assert "add a row that ends with it" in load_problems(rows, Layout()).notes[0]


def calls_something(completions, **_):
    return [float("tool_calls" in turns[-1]) for turns in completions]


def test_an_endpoint_gets_tools_and_its_calls_are_graded_as_they_are_later(tmp_path):
    def answer(body):
        asked = body["messages"][0]["content"]
        call = {"name": "wait", "arguments": '{"hours": 2'} if asked == "Rest" else as_text(PHONE)
        return completion("Hi.") if asked == "Hi" else completion(None, "tool_calls", **calling(call))

    data = [*rows_in(), {"messages": [*EARLIER, calling(PHONE)], "tools": TOOLS}]
    with chat_server(answer) as (url, requests):
        out = offleash.evaluate(model="adder", server=url, data=data, samples=1, out=tmp_path / "s.jsonl").out
    assert all(request["tools"] == TOOLS for request in requests)
    _, calls, *results = max((request["messages"] for request in requests), key=len)
    assert [call["function"] for call in calls["tool_calls"]] == [as_text(PHONE), as_text(REST)]
    assert [
        (call["id"], text) for call, text in zip(calls["tool_calls"], ("rang", "rested"), strict=True)
    ] == [(result["tool_call_id"], result["content"]) for result in results]

    def by_question(rows, column="correct"):
        return {row["prompt"][0]["content"]: row.get(column) for row in rows}

    grades = {"Phone Ida": True, "Rest": False, "Hi": True, "Q": True}
    assert by_question(tiny.rows(out)) == by_question(offleash.grade(out).rows) == grades
    assert by_question(tiny.rows(out), "feedback")["Rest"] == "A tool call could not be read."
    assert by_question(offleash.grade(out, verifier=calls_something).rows) == grades | {"Hi": False}


def test_toolrls_golds_are_their_own_demonstrations():
    golds = [f"<think> Call. </think>\n{tagged(PHONE)}", "<think> Talk. </think>\n<response>Hi.</response>"]
    rows = [{"prompt": [user(gold[8:12])], "reward_model": {"ground_truth": gold}} for gold in golds]
    assert [each.demonstration for each in load_problems(rows, Layout()).problems] == golds


@pytest.mark.parametrize("field", ["reasoning_content", "thinking"])
@pytest.mark.parametrize("column", ["messages", "completion"])
def test_a_demonstration_keeps_its_reasoning(train, field, column):
    reply = {"role": "assistant", field: "Add.", "content": "7"}
    row = {"messages": [user("Q"), reply]} if column == "messages" else {"prompt": "Q", "completion": [reply]}
    assert trained(train([row]))[0][1] == "<think>\nAdd.\n</think>\n\n7<turn>"


def test_rows_that_loaded_before_keep_their_ids_and_digest(train):
    call = {"role": "assistant", "content": None, "thinking": "Hm."} | calling(
        PHONE | {"arguments": {"who": "Zoë"}}
    )
    rows = [
        {"messages": [user("You have ring and wait. Phone Zoë."), call], "tools": TOOLS},
        {"messages": talk("Hi", None)},
    ]
    # The digest covers the ids. The first release gave this one.
    assert (
        json.loads((train(rows) / "config.json").read_text())["data"]["training"]["digest"]
        == "dca8f56f902605e7"
    )


REASONED = {"messages": [user("Q"), {"role": "assistant", "thinking": "Add.", "content": "7"}], "answer": "7"}


@pytest.mark.parametrize(
    ("row", "chat_template", "changes", "refusal"),
    [
        (REASONED, tiny.TEMPLATE, {}, "reasoning and tool calls"),
        (REASONED, tiny.TEMPLATE, {"recipe": "grpo"}, None),
        ({"prompt": "Q", "answer": "7"}, ONE_CALL, {"recipe": "grpo", "tool": "calculator"}, "gpt-oss"),
        ({"prompt": "Q", "answer": "7"}, XML, {"recipe": "grpo", "tool": "calculator"}, None),
    ],
    ids="abcd",
)
def test_an_earlier_run_is_refused_only_if_its_tokens_would_change(
    train, row, chat_template, changes, refusal
):
    config = train([row], chat_template, **changes) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"changes": []}))
    if refusal:
        with pytest.raises(OffleashError, match=refusal):
            train([row], chat_template, **changes, steps=2)
    else:
        assert tiny.rows(train([row], chat_template, **changes, steps=2) / "rollouts.jsonl")[-1]["step"] == 2


@pytest.mark.parametrize("length", [1, 3000, 30_000])
def test_samples_serve_as_the_same_problems_again(length, tmp_path):
    tools = [{"type": "function", "function": RING | {"description": "x" * length}}]
    data = [
        {"messages": [*EARLIER, calling(PHONE)], "tools": tools},
        {"messages": talk("Hi", None), "tools": tools},
    ]
    results = []
    with chat_server(lambda body: completion("Hi.")) as (url, requests):
        for name in "abc":
            data = offleash.evaluate(
                model="adder", server=url, data=data, samples=2, out=tmp_path / f"{name}.jsonl"
            ).out
            results.append({(row["id"], row["correct"]) for row in tiny.rows(data)})
    assert all(request["tools"] == tools for request in requests)
    assert results[0] == results[1] == results[2] and {correct for _, correct in results[0]} == {True, False}
