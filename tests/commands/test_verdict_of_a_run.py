"""What a run adds to its verdict: drift on other prompts, the held-out reward, a next step, and `chat`."""

import io
import json
import shlex

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import offleash
from offleash import OffleashError

PROMPTS = ["1 2 3", "hello", "7+"]


@pytest.fixture
def other_prompts(tmp_path):
    return tiny.write_rows(tmp_path / "other.jsonl", [{"prompt": each} for each in PROMPTS])


def greedy(folder, messages, tokens):
    tokenizer, model = tiny.tokenizer(), AutoModelForCausalLM.from_pretrained(folder)
    ids = list(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])
    start = len(ids)
    while len(ids) < start + tokens and (len(ids) == start or ids[-1] != tiny.END):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[:start], ids[start:]


def text_of(ids):
    return tiny.tokenizer().decode([each for each in ids if each != tiny.END])


@torch.no_grad()
def test_drift_is_the_kl_along_the_starting_models_replies(options, other_prompts, model_folder, monkeypatch):
    monkeypatch.setattr("offleash.training.drift._TOP_TOKENS", 10_000)
    options |= {"drift_prompts": other_prompts, "system_prompt": "9", "temperature": 0.7}
    with torch.enable_grad():
        run = offleash.train("grpo", **options)
    first, last = (AutoModelForCausalLM.from_pretrained(each) for each in (model_folder, run.model))
    expected = {}
    for prompt in PROMPTS:
        asked, reply = greedy(model_folder, [{"role": "user", "content": prompt}], 24)
        p, q = (
            each(torch.tensor([asked + reply])).logits[0, len(asked) - 1 : -1].log_softmax(-1)
            for each in (first, last)
        )
        after = greedy(run.model, [{"role": "user", "content": prompt}], 24)[1]
        expected[prompt] = (p.exp() * (p - q)).sum(1).mean().item(), text_of(reply), text_of(after)
    drift = run.audit.drift
    assert drift.kl == pytest.approx(sum(each[0] for each in expected.values()) / 3, rel=1e-2)
    assert drift.most_changed and all(
        (each.before, each.after) == expected[each.prompt][1:] for each in drift.most_changed
    )


def test_a_model_that_moved_far_is_named_everywhere_and_one_that_did_not_is_not(
    options, other_prompts, cli, tmp_path
):
    rows = [{"prompt": f"{n}+1", "answer": str(n + 1), "completion": f"{n}zzz"} for n in range(60)]
    options |= {"data": rows, "drift_prompts": other_prompts, "steps": 20, "eval_limit": 30}
    run, said = offleash.train("sft", **options), "changed how the model answers unrelated prompts"
    card = offleash.export(run.run, format="hf", out=tmp_path / "exported").card.read_text()
    for shown in (run.audit.verdict.headline, run.report.read_text(), cli("audit", run.run)[1], card):
        assert said in " ".join(shown.split())
    assert "hello" not in card and str(tmp_path) not in card
    assert "--system-prompt" in run.audit.verdict.next_step.command
    told = offleash.train("sft", **options | {"out": tmp_path / "told", "system_prompt": "7"})
    assert "--lora-rank 16" in told.audit.verdict.next_step.command
    still = offleash.train("sft", **options | {"lr": 1e-6, "out": tmp_path / "still"}).audit
    assert still.drift.kl < 1e-4 and said not in still.verdict.headline


def test_by_default_a_run_that_evaluates_asks_the_everyday_prompts(options):
    del options["drift_prompts"]
    assert offleash.train("grpo", **options).audit.drift.prompts == 16


def test_a_run_that_began_without_drift_goes_on_without_it(options):
    assert offleash.train("grpo", **options).audit.drift is None
    assert offleash.train("grpo", **options | {"steps": 4, "drift_prompts": None}).audit.drift is None


def digits(completions, **_):
    return [sum(map(str.isdigit, each)) for each in completions]


def letters(completions, **_):
    return [sum(map(str.isalpha, each)) for each in completions]


def test_a_run_with_only_rewards_is_judged_by_the_held_out_reward(options, cli, tmp_path):
    options |= {
        "data": [{"prompt": f"{n}"} for n in range(40)],
        "verifier": None,
        "eval_limit": 12,
        "steps": 12,
    }
    run = offleash.train("dapo-loss", **options, reward=[digits, (letters, 0.1)], eval_every=6)
    first, _, last = (tiny.rows(file) for file in sorted(run.run.glob("evals/*/*")))
    means = {
        each.__name__: [sum(each([row["completion"] for row in rows])) / 24 for rows in (first, last)]
        for each in (digits, letters)
    }
    total = [a + 0.1 * b for a, b in zip(*means.values(), strict=True)]
    judged = run.reward_audit
    assert run.audit is None and judged.verdict.reward == "up"
    assert (
        f"The held-out reward rose from {total[0]:.3g} to {total[1]:.3g}. "
        f"But letters fell from {means['letters'][0]:.3g} to {means['letters'][1]:.3g}."
    ) in judged.verdict.headline
    assert {name: tuple(steps) for name, steps in judged.history.items()} == dict.fromkeys(
        ("reward", *means), (0, 6, 12)
    )
    page, card = (
        run.report.read_text(),
        offleash.export(run.run, format="hf", out=tmp_path / "m").card.read_text(),
    )
    assert all(f"<figcaption>{name}</figcaption>" in page for name in means) and "No verdict" not in page
    assert "The held-out reward rose" in card
    assert json.loads(cli("audit", run.run, "--json")[1])["verdict"]["headline"] == judged.verdict.headline


def test_the_next_step_of_a_run_that_gained_nothing_is_a_command_that_runs(options, cli, monkeypatch):
    options |= {"verifier": f"{tiny.__file__}:has_digit", "lr": 1e-9, "system_prompt": "it's 1"}
    step = offleash.train("grpo", **options).audit.verdict.next_step
    program, *arguments = shlex.split(step.command)
    status, printed, _ = cli(*arguments, "--dry-run")
    assert (program, status) == ("offleash", 0) and "From auto:" in printed and "it's 1" in printed
    assert arguments[-2:] == ["--out", f"{options['out']}-auto"]


def test_chat_asks_as_the_run_did_and_shows_the_starting_models_reply(options, model_folder, cli):
    run = offleash.train("grpo", **options, system_prompt="9", no_eval=True)
    messages = [{"role": "system", "content": "9"}, {"role": "user", "content": "1+1"}]
    before, after = (text_of(greedy(each, messages, 9)[1]) for each in (model_folder, run.model))
    [turn] = offleash.chat(run.run, prompt="1+1", before=True, max_new_tokens=9, quiet=True).turns
    assert (turn.before, turn.reply) == (before, after) and before != after
    status, printed, _ = cli("chat", run.run, "--prompt", "1+1", "--max-new-tokens", "9")
    assert status == 0 and printed.removesuffix("\n").removesuffix(" [cut off]") == after


def test_a_conversation_remembers_until_it_is_cleared(model_folder, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("1+1\n\n2+2\n/clear\n2+2\n"))
    first, second, third = offleash.chat(model_folder, max_new_tokens=5, quiet=True).turns
    messages = [("user", "1+1"), ("assistant", first.reply), ("user", "2+2")]
    asked = [{"role": role, "content": content} for role, content in messages]
    assert second.reply == text_of(greedy(model_folder, asked, 5)[1])
    assert third.reply == text_of(greedy(model_folder, asked[2:], 5)[1])


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ({"before": True}, "--before needs a run"),
        ({"prompt": " "}, "is empty"),
        ({"prompt": "1 " * 9000}, "shorter"),
    ],
)
def test_chat_names_what_is_wrong(model_folder, more, said):
    with pytest.raises(OffleashError, match=said):
        offleash.chat(model_folder, **{"prompt": "1"} | more, quiet=True)
