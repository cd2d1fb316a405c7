"""Tools: reading calls, describing functions, and each chat template's way with both."""

import asyncio
import re

import pytest
import tiny

from offleash import OffleashError
from offleash.engine.models import find_model
from offleash.engine.prompts import Prompter
from offleash.environments.toolbox import Tool, calculator, python_runner
from offleash.environments.tools import Tools
from offleash.records.problem import Problem
from offleash.replies.tool_calls import MOST_CALLS, Call, calls_in, parsed_message
from offleash.sandbox.process import Sandbox
from offleash.settings import PromptSettings

CALL = '{"name": "add", "arguments": {"a": 1, "b": "}"}}'


@pytest.mark.parametrize(
    "reply",
    [
        f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>",
        f"[TOOL_CALLS] [{CALL}]",
        '[TOOL_CALLS]add[ARGS]{"a": 1, "b": "}"}',
        "<|tool_call_start|>[add(a=1, b='}')]<|tool_call_end|>",
        '<function_calls>add(a=1, b="}")</function_calls>',
        '<|python_tag|>{"name": "add", "parameters": {"a": 1, "b": "}"}}',
        '{"arguments": "{\\"a\\": 1, \\"b\\": \\"}\\"}", "name": "add"}',
        f'{{"name": broken {CALL}',
    ],
)
def test_calls_in_each_format(reply):
    assert calls_in(reply) == [Call("add", {"a": 1, "b": "}"})]


@pytest.mark.parametrize(
    "written",
    [
        '[TOOL_CALLS]look_up[ARGS]{"key": "a"}',
        '[TOOL_CALLS] [{"name": "look_up", "arguments": {"key": "a"}}]',
        "<|tool_call_start|>[look_up(key='a')]<|tool_call_end|>",
        '<function_calls>look_up(key="a")</function_calls>',
        '{"name": "look_up", "parameters": {"key": "a"}}',
        "<tool_call>look_up\n<arg_key>key</arg_key>\n<arg_value>a</arg_value>\n</tool_call>",
    ],
)
def test_a_call_in_any_format_leaves_the_content(written):
    assert parsed_message(f"{CALL}</think>So.\n{written}", True, []) == {
        "role": "assistant",
        "reasoning_content": CALL,
        "content": "So.",
        "tool_calls": [{"type": "function", "function": {"name": "look_up", "arguments": {"key": "a"}}}],
    }


def test_xml_calls_data_that_is_no_call_and_floods():
    xml = "<tool_call>\n<function=add>\n<parameter=a>\n1\n2\n</parameter>\n</function>\n</tool_call>"
    assert calls_in(xml) == [Call("add", {"a": "1\n2"})]
    assert calls_in('The record is {"name": "Ada", "age": 36}.') == calls_in('{"name": ' * 100_000) == []
    keyed = "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"
    assert calls_in(keyed) == [Call("add", {"a": "1"})] and calls_in("Use add(a=1).") == []
    assert len(calls_in(CALL * 1000)) == MOST_CALLS


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("0.1 + 0.2", "0.3"),
        ("2^70", str(2**70)),
        ("-(7 // 2) × 3 % 5", "1"),
        ("1/3", "0.333333333333"),
        (" 9 ** 0.5", "3"),
    ],
)
def test_the_calculator(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("9**9**9**9", "too large"),
        ("1/0", "division by zero"),
        ("__import__('os')", "only numbers"),
        ("'a' * 9", "only numbers"),
        ("(" * 400, "SyntaxError"),
        ("-" * 999 + "x", "RecursionError|only numbers"),
        ("1e999", "ValueError"),
        ("(-8)**0.5", "TypeError"),
        ("1000 + " * 150 + "1", "too long"),
        (True, "valid string"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_calculator_refuses_the_rest(expression, reason):
    assert re.match(f"Error: .*({reason})", Tool(calculator)({"expression": expression}).text)


async def weather(city: str, days: int = 1, unit=None):
    """The forecast."""
    await asyncio.sleep(0)
    return {"Oslo": {"rain": days}}[city]


def test_a_plain_function_is_described_checked_and_called():
    tool = Tool(weather)
    described = tool.schema["function"]
    assert (described["name"], described["description"]) == ("weather", "The forecast.")
    assert described["parameters"]["required"] == ["city"]
    assert described["parameters"]["properties"]["days"] == {"type": "integer", "default": 1}
    assert tool({"city": "Oslo", "days": "3"}).text == '{"rain": 3}'
    assert tool({"city": "Rome"}).text == "Error: KeyError: 'Rome'"
    assert tool({"town": "Oslo"}).text.startswith("Error: city: Missing required argument; town: Unexpected")


def test_a_result_that_json_cannot_hold_is_still_text():
    def grid():
        return {(0, 1): "x"}

    assert Tool(grid)({}).text == "{(0, 1): 'x'}"


def test_a_list_may_come_as_text():
    def total(numbers: list[int]):
        return sum(numbers)

    assert Tool(total)({"numbers": "[1, 2]"}).text == Tool(total)({"numbers": [1, 2]}).text == "3"


def test_the_python_runner_is_in_the_sandbox(sandbox, tmp_path):
    run = Tool(python_runner(sandbox))
    assert run({"code": "x = 6\nprint('a')\nx * 7"}).text == "a\n42"
    assert (
        "NameError" in run({"code": "x"}).text
        and "FileNotFoundError" in run({"code": f"import os; os.listdir('{tmp_path}')"}).text
    )


def test_what_an_episode_answers():
    episode = Tools(["Calculator", weather], Sandbox()).open(None, 0)
    calls = '{"name": "calculator", "arguments": {"expression": 5}} {"name": "nope", "arguments": {}}'
    assert [each["content"] for each in episode.step(calls)] == [
        "5",
        "Error: there is no such tool. Choose from calculator, weather.",
    ]
    assert "could not be read" in episode.step("<tool_call>{calculator}")[0]["content"]
    assert episode.step("It is 5.") == []


def takes_a_model(model: tiny.Rollout | type(tiny)): ...


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        (["search"], "no tool 'search'"),
        (["calculator", calculator], "Two tools are called calculator"),
        ([lambda: 1], "needs a name"),
        ([takes_a_model], "plain types"),
    ],
)
def test_mistakes_are_named(tools, message):
    with pytest.raises(OffleashError, match=message):
        Tools(tools, Sandbox())


def template(call):
    """It lists tools in a turn of their own, and has a role for their results."""
    return (
        "<start>{% if tools %}s:{{ tools | tojson }}<turn>{% endif %}"
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% for c in m.tool_calls %}"
        + call
        + "{% endfor %}<turn>\n{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
    )


AS_JSON = template("<tool_call>{{ c.function | tojson }}</tool_call>")
AS_XML = template(
    "<function={{ c.function.name }}>{% for k, v in c.function.arguments.items() %}"
    "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function>"
)
RESULTS = [{"role": "tool", "name": "calculator", "content": text} for text in ("5", "6")]
RESPONSES = "<tool_response>\n5\n</tool_response>\n<tool_response>\n6\n</tool_response>"


@pytest.mark.parametrize(
    ("chat_template", "native", "between"),
    [
        (AS_JSON, True, "\nt:5<turn>\nt:6<turn>\na:"),
        (AS_XML, True, "\nt:5<turn>\nt:6<turn>\na:"),
        (template("call {{ c.function.name }} somehow"), False, f"\nu:{RESPONSES}<turn>\na:"),
        (tiny.TEMPLATE, False, f"u:{RESPONSES}<turn>a:"),
        (None, False, f"\n{RESPONSES}\n"),
    ],
    ids=["json", "xml", "a format that we cannot read", "no tools", "no template"],
)
def test_the_templates_own_format_where_it_has_one(chat_template, native, between):
    tokenizer = tiny.tokenizer(chat_template)
    prompter = Prompter(
        find_model(tiny.model(), tokenizer), PromptSettings(), tools=[Tool(calculator).schema]
    )
    prompt = prompter.render(Problem("", "Q")).text
    assert prompt.count("Evaluates arithmetic") == 1 and ("s:[" in prompt) == native != (
        "To call one" in prompt
    )
    assert tokenizer.decode(prompter.dialogue.between_turns(RESULTS)[0]) == between
