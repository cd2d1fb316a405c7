"""A TRL function gets tool calls and columns as TRL 1.20 gives them."""

import json

import pytest
import tiny

import offleash
from offleash import OffleashError
from offleash.engine.sampling.base import Completion
from offleash.engine.sampling.fast import FastSampler

ASKED = [{"prompt": [{"role": "user", "content": "Q"}], "answer": "7"}]


def look_up(key: str, most: int = 1, exact: bool = False):
    return {"rows": [(1, "a")], "record": {"a": True}, "text": "[7]"}[key]


def tagged(name="look_up", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def call(name="look_up", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


class Recorder:
    def __init__(self):
        self.seen = []

    def __call__(self, completions, **_):
        self.seen.append(completions[0])
        return [float(any(turn.get("tool_calls") for turn in turns)) for turns in completions]


@pytest.fixture
def play(model_folder, tmp_path, monkeypatch):
    """Evaluates a model that gives these replies. Gives the turns that the verifier last saw."""

    def run(*replies, **changes):
        remaining, verifier = iter(replies), Recorder()

        def work(self, requests, sampling):
            ids = [*tiny.tokenizer().encode(next(remaining), add_special_tokens=False), tiny.TURN]
            yield [Completion(requests[0], ids, [0.0] * len(ids), 0.0, "end")]

        monkeypatch.setattr(FastSampler, "work", work)
        usual = {"tool": look_up, "max_new_tokens": 900, "out": tmp_path / "samples.jsonl"}
        offleash.evaluate(model=model_folder, data=ASKED, verifier=verifier, **usual | changes)
        return verifier.seen[-1]

    return run


def test_an_episode_has_trls_shape_also_when_it_is_graded_again(play, tmp_path):
    keys = ("rows", "record", "text", "absent")
    first = "<think>\nR\n</think>\n\nSo.\n" + "\n".join([*(tagged(key=key) for key in keys), tagged("other")])
    results = [[[1, "a"]], "{'a': True}", "[7]", str({"error": "'absent'"})]
    expected = [
        {
            "role": "assistant",
            "reasoning_content": "R",
            "content": "So.",
            "tool_calls": [*(call(key=key) for key in keys), call("other")],
        },
        *({"role": "tool", "name": "look_up", "content": result} for result in results),
        {"role": "tool", "name": "other", "content": "{'error': 'Tool other not found.'}"},
        {"role": "assistant", "content": "<answer>7</answer>"},
    ]
    assert play(first, "<answer>7</answer>") == expected
    samples, verifier = tmp_path / "samples.jsonl", Recorder()
    [row] = tiny.rows(samples)
    assert row["correct"] and row["history"][0]["content"] == first
    assert play(verifier_threshold=2) == expected and not tiny.rows(samples)[0]["correct"]
    offleash.grade(samples, verifier=verifier, out=tmp_path / "graded.jsonl")
    assert verifier.seen[-1] == expected


def test_a_last_call_that_is_never_run_is_shown_with_its_parameters_types(play):
    values = {"key": "7", "most": "7", "exact": "True"}
    written = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    turns = play(f"<tool_call>\n<function=look_up>\n{written}</function>\n</tool_call>", max_turns=1)
    assert turns == [{"role": "assistant", "content": "", "tool_calls": [call(key="7", most=7, exact=True)]}]


def test_without_tools_a_reply_stays_whole(play):
    reply = f"<think>R</think>{tagged(key='rows')}"
    assert play(reply, tool=None) == [{"role": "assistant", "content": reply}]


def calls_a_tool(completions, **_):
    return [float("tool_calls" in turns[0]) for turns in completions]


def compute_score(solution_str):
    return len(solution_str) % 2


@pytest.mark.parametrize(("verifier", "is_refused"), [(calls_a_tool, True), (compute_score, False)])
def test_an_earlier_run_with_tools_is_refused_only_if_its_functions_would_see_more(
    options, verifier, is_refused
):
    options |= {"data": ASKED, "tool": look_up, "verifier": verifier, "no_eval": True, "prompts_per_step": 1}
    config = offleash.train("grpo", **options | {"steps": 1}).run / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"changes": []}))
    if is_refused:
        with pytest.raises(OffleashError, match="tool calls and reasoning apart"):
            offleash.train("grpo", **options)
    else:
        assert len(offleash.train("grpo", **options).metrics) == 3


def rows(start, **columns):
    return [{"prompt": f"{n}+1", "answer": "1", **columns} for n in range(start, start + 3)]


def by_name(completions, bonus, **_):
    return list(bonus)


def by_key(completions, **columns):
    return columns["bonus"]


def doubled(completions, bonus, **_):
    return [2 * each for each in bonus]


@pytest.fixture(params=["one file", "the first source", "the second source"])
def ragged(request, options, tmp_path):
    """Options for a run that takes one problem a step, and in which half of the rows have a `bonus`."""
    parts = [rows(0, bonus=2), rows(10)]
    if request.param == "the second source":
        parts.reverse()
    if request.param == "one file":
        parts = [parts[0] + parts[1]]
    files = [tiny.write_rows(tmp_path / f"part{place}.jsonl", part) for place, part in enumerate(parts)]
    data = files if len(files) > 1 else files[0]
    return options | {"data": data, "prompts_per_step": 1, "steps": 6, "no_eval": True}


@pytest.mark.parametrize("reward", [by_name, by_key])
def test_a_column_that_some_rows_lack_is_none_for_them(ragged, reward):
    logged = tiny.rows(offleash.train("grpo", **ragged, reward=[reward]).run / "rollouts.jsonl")
    assert {(len(row["prompt"]), row["scores"][reward.__name__]) for row in logged} == {(3, 2), (4, None)}


def test_a_function_that_fails_on_a_missing_cell_is_found_before_the_model_loads(ragged):
    with pytest.raises(
        OffleashError, match=r"doubled raised TypeError: unsupported.*part\d.jsonl, line [14]"
    ):
        offleash.train("grpo", **ragged, reward=[doubled], dry_run=True)


def test_a_column_that_no_row_has_is_still_an_error(options):
    with pytest.raises(OffleashError, match=r"by_name raised TypeError.*bonus"):
        offleash.train("grpo", **options, reward=[by_name], dry_run=True)
