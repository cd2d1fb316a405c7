"""Demonstrations and hints are written as the model's chat template writes a turn."""

import json

import pytest
import tiny

import offleash
from offleash import OffleashError


def template(turn, prompt="a:", end="<turn>"):
    """`turn` writes a reply from `thought` and `answer`."""
    return (
        "<start>{% for m in messages %}{% if m.role == 'assistant' %}"
        "{% set thought = m.reasoning_content or m.thinking or '' %}{% set answer = m.content %}"
        f"a:{turn}{end}"
        "{% else %}{{ m.role[0] }}:{{ m.content }}<turn>{% endif %}{% endfor %}"
        f"{{% if add_generation_prompt %}}{{{{ {prompt!r} }}}}{{% endif %}}"
    )


BLOCK = "<think>\n{{ thought }}\n</think>\n\n{{ answer }}"
OPENS = template(BLOCK, "a:<think>\n")  # As Qwen3.5 does.
HYBRID = template(BLOCK)  # Qwen3
CLOSES = template(BLOCK, "a:<think>\n\n</think>\n\n")  # Qwen3 with thinking off
STRIPS = template("{{ answer.split('</think>')[-1] }}", "a:<think>\n")  # R1's distils
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
THEN = "<|end|><|start|>assistant"
CHANNELS = template(
    f"{{% if thought %}}{ANALYSIS}{{{{ thought }}}}{THEN}{{% endif %}}{FINAL}{{{{ answer }}}}"
)
REASONED = "<think>\nR\n</think>\n\n7"


@pytest.fixture
def train(options, tmp_path):
    def run(chat_template, demonstration, recipe="sft", prompt="Q", config=None, **changes):
        model = tmp_path / "model"
        if not model.exists():
            tiny.save(model, template=chat_template, **config or {})
        data = [{"prompt": prompt, "answer": "7", "demonstration": demonstration}]
        usual = {"model": model, "data": data, "steps": 1, "prompts_per_step": 1, "no_eval": True}
        return offleash.train(recipe, **options | usual | changes).run

    return run


def rows_of(run):
    return tiny.rows(run / "rollouts.jsonl")


def turns_of(row):
    return [tiny.tokenizer().decode(turn["ids"]) for turn in row["turns"]]


@pytest.mark.parametrize(
    ("chat_template", "demonstration", "trained"),
    [
        (OPENS, "7", "\n</think>\n\n7"),
        (OPENS, "<think>R</think>7", "R\n</think>\n\n7"),
        (OPENS, "R\n</think>\n\n7", "R\n</think>\n\n7"),
        (OPENS, "<reasoning>R</reasoning>7", "\n</think>\n\n<reasoning>R</reasoning>7"),
        (HYBRID, "7", "<think>\n\n</think>\n\n7"),
        (HYBRID, REASONED, REASONED),
        (CLOSES, "7", "7"),
        (CLOSES, REASONED, REASONED),
        (STRIPS, "7", "\n</think>\n\n7"),
        (STRIPS, REASONED, "R\n</think>\n\n7"),
        (template("<think>{{ answer }}", "a:<think>"), "7", "</think>7"),
        (CHANNELS, "7", f"{FINAL}7"),
        (CHANNELS, REASONED, f"{ANALYSIS}R{THEN}{FINAL}7"),
        (CHANNELS, f"{ANALYSIS}R{THEN}{FINAL}7", f"{ANALYSIS}R{THEN}{FINAL}7"),
        (template(" to=user:{{ answer }}"), " to=user:7", " to=user:7"),
        (template(" {{ answer | trim }}"), "7\n", " 7"),
        (tiny.TEMPLATE, "7<turn>", "7"),
        (tiny.TEMPLATE, REASONED, REASONED),
    ],
    ids=lambda value: str(len(value)),
)
def test_a_demonstration_is_a_finished_turn(train, chat_template, demonstration, trained):
    [row] = rows_of(train(chat_template, demonstration))
    assert turns_of(row) == [f"{trained}<turn>"]


@pytest.mark.parametrize(("start", "trained"), [("So", "7"), ("<think>", "</think>7")])
def test_a_reply_that_the_prompt_has_begun_gets_no_second_start(train, start, trained):
    prompt = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": start}]
    [row] = rows_of(train(CHANNELS, "7", prompt=prompt, verifier=None))
    assert turns_of(row) == [f"{trained}<turn>"]


def test_a_thinking_model_still_answers_after_sft(options, tmp_path):
    data = [{"prompt": f"Q{n}", "completion": "7", "answer": "7"} for n in range(20)]
    options |= {"model": tiny.save(tmp_path / "model", template=OPENS), "data": data, "verifier": None}
    result = offleash.train("sft", **options | {"steps": 40, "max_new_tokens": 9}, eval_temperature=0)
    assert result.evaluations["held-out"][40].pass_at_k[1] == 1


def test_a_warm_start_is_written_so_too_and_the_models_own_rollouts_are_left_as_sampled(train):
    run = train(OPENS, "7", "expdis", steps=5, sft_steps=1, lr=1e-4, group_size=16)
    rows = {row["key"]: row for row in rows_of(run)}
    assert turns_of(rows["1-0-0"]) == ["\n</think>\n\n7<turn>"]
    copies = [row for row in rows.values() if row["copy_of"]]
    assert copies and all(turns_of(row) == turns_of(rows[row["copy_of"]]) for row in copies)


CALLS = (
    "{% for call in m.tool_calls %}<function={{ call.function.name }}>"
    "{% for name, value in call.function.arguments.items() %}<parameter={{ name }}>{{ value }}</parameter>"
    "{% endfor %}</function>{% endfor %}"
)


def test_every_reply_of_an_episode_is_a_finished_turn_with_its_calls_in_the_models_format(train):
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": "3+4"}}}
    conversation = [
        {"role": "assistant", "content": "<think>R</think>", "tool_calls": [call]},
        {"role": "tool", "content": "7"},
        {"role": "assistant", "content": "7"},
    ]
    run = train(template(BLOCK + CALLS, "a:<think>\n"), conversation, tool="calculator", max_new_tokens=200)
    assert turns_of(rows_of(run)[0]) == [
        "R\n</think>\n\n<function=calculator><parameter=expression>3+4</parameter></function><turn>",
        "t:7<turn>a:<think>\n",
        "\n</think>\n\n7<turn>",
    ]


HEADERS = (  # As in GLM, the next turn's header ends a reply.
    "{% for m in messages %}{{ '<start>' if m.role == 'assistant' else '<turn>' }}{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<start>{% endif %}"
)
LAST_DIFFERS = template("{{ answer }}", end="{{ '<end>' if loop.last else '<turn>' }}")  # OLMo 3


@pytest.mark.parametrize(("chat_template", "last"), [(HEADERS, "<turn>"), (LAST_DIFFERS, "<end>")], ids="ab")
def test_each_reply_ends_in_the_token_that_the_template_has_there(train, chat_template, last):
    config = {"eos_token_id": [tiny.END, tiny.TURN]}
    run = train(
        chat_template, ["a", "b", "7"], config=config, env=tiny.Echo, verifier=None, max_new_tokens=60
    )
    assert turns_of(rows_of(run)[0])[::2] == ["a<turn>", "b<turn>", f"7{last}"]


def wins_with_a_hint(completions, **_):
    return [float("a b" in text and not text.endswith(("a b", "a b c"))) for text in completions]


HINTS = {"recipe": "grpo", "hints": True, "verifier": wins_with_a_hint, "max_new_tokens": 50}


@pytest.mark.parametrize("solution", ["a b c d 7", "<think>a b c d</think> 7"])
@pytest.mark.parametrize(
    ("chat_template", "start"), [(OPENS, ""), (HYBRID, "<think>\n"), (CHANNELS, ANALYSIS)], ids="abc"
)
def test_a_hint_starts_the_reasoning_of_a_model_that_reasons(train, chat_template, start, solution):
    hints = {row["hint"] for row in rows_of(train(chat_template, solution, **HINTS)) if "hint" in row}
    assert hints == {f"{start}a", f"{start}a b"}


def test_a_stop_string_in_a_hint_ends_nothing(train):
    rows = [row for row in rows_of(train(tiny.TEMPLATE, "a b c d 7", **HINTS, stop=" ")) if "hint" in row]
    for row in rows:
        hint, own = turns_of(row)
        assert row["hint"] == hint
        assert row["completion"] == hint + own.partition(" ")[0].removesuffix("<turn>").removesuffix("<end>")
    assert any(row["correct"] for row in rows)


@pytest.mark.parametrize(
    ("chat_template", "demonstration", "changes", "refusal"),
    [
        (OPENS, "7", {}, "finished turn"),
        (OPENS, REASONED, {}, None),
        (CLOSES, "7", {}, None),
        (CHANNELS, "7", {"recipe": "grpo"}, None),
        (CHANNELS, "7", {"recipe": "grpo", "sft_steps": 1}, "finished turn"),
        (LAST_DIFFERS, ["a", "b", "7"], {"env": tiny.Echo, "verifier": None}, "finished turn"),
        (CHANNELS, "a b c d 7", HINTS, "a hint now begins"),
        (OPENS, "a b c d 7", HINTS | {"stop": "7"}, None),
        (OPENS, "a b c d 7", HINTS | {"stop": "b"}, "within a hint"),
    ],
    ids=lambda value: str(len(value or "")),
)
def test_an_earlier_run_is_refused_only_if_its_tokens_would_change(
    train, chat_template, demonstration, changes, refusal
):
    changes = changes | {"config": {"eos_token_id": [tiny.END, tiny.TURN]}}
    config = train(chat_template, demonstration, **changes, steps=2) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"changes": []}))
    if refusal:
        with pytest.raises(OffleashError, match=refusal):
            train(chat_template, demonstration, **changes, steps=3)
    else:
        assert rows_of(train(chat_template, demonstration, **changes, steps=3))[-1]["step"] == 3
