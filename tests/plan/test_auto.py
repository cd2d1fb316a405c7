import json
import shlex

import pytest
import tiny
from resuming import contents, kill_during
from transformers import AutoModelForCausalLM, TrainerCallback

import offleash
from offleash import OffleashError
from offleash.cli.main import main

NUMBERS = range(40)
LABELS = [{"prompt": f"Is {n} odd or even?", "answer": ["even", "odd"][n % 2]} for n in NUMBERS]
SUMS = [{"prompt": f"{n}+1", "answer": str(n + 1)} for n in NUMBERS]
WORKED = [row | {"answer": f"We count on by one from there.\n#### {row['answer']}"} for row in SUMS]
SOLVED = [row | {"solution": f"We count on by one from there, to {row['answer']}."} for row in SUMS]
OBJECTS = [{"prompt": f"{n} as JSON", "answer": json.dumps({"n": n})} for n in NUMBERS]
REPLIES = [{"prompt": f"Say {n}", "completion": f"Here it is, as you asked: {n}."} for n in NUMBERS]


def is_gold(completions, answer, **_):
    return [float(reply == gold) for reply, gold in zip(completions, answer, strict=True)]


def never(completions, **_):
    return [0.0] * len(completions)


@pytest.mark.parametrize(
    ("data", "given", "stages"),
    [
        (LABELS, {}, ["sft"]),
        (LABELS, {"verifier": is_gold}, ["sft"]),
        (LABELS, {"reward": tiny.has_digit}, ["maxrl"]),
        (OBJECTS, {}, ["sft"]),
        (SUMS, {}, ["maxrl"]),
        (SUMS, {"verifier": is_gold}, ["maxrl"]),
        (SUMS, {"verifier": "none", "reward": tiny.has_digit}, ["dapo-loss"]),
        (WORKED, {}, ["warm start", "maxrl"]),
        (REPLIES, {}, ["sft"]),
        (REPLIES, {"verifier": tiny.has_digit}, ["warm start", "maxrl"]),
        (REPLIES, {"verifier": never}, ["maxrl"]),
    ],
)
def test_the_problems_decide_the_method(data, given, stages, model_folder):
    planned = offleash.train(model=model_folder, data=data, max_new_tokens=48, **given, dry_run=True)
    assert list(planned.stages) == stages and planned.defaults["auto"]["lr"] == "auto"


@pytest.mark.parametrize(
    ("data", "verifier", "stages", "kl_in_reward"),
    [
        (SOLVED, lambda completions, **_: [float("count" in each) for each in completions], 2, None),
        (SOLVED, tiny.has_digit, 1, None),
        (REPLIES, tiny.has_digit, 2, 0.05),
    ],
    ids=["seldom right", "often right", "no golds"],
)
def test_worked_solutions_are_imitated_only_by_a_model_that_seldom_succeeds(
    data, verifier, stages, kl_in_reward, model_folder
):
    planned = offleash.train(
        model=model_folder, data=data, verifier=verifier, max_new_tokens=8, dry_run=True, probe=True
    )
    assert len(planned.stages) == stages and planned.defaults["auto"].get("kl_in_reward") == kl_in_reward


def test_a_flag_wins_over_the_probe(options):
    given = {name: options[name] for name in ("model", "data", "verifier", "max_new_tokens")}
    assert offleash.train(**given, dry_run=True, probe=True).defaults["auto"]["group_size"] == 8
    chosen = offleash.train(**given, group_size=5, lr=1e-3, steps=7, dry_run=True, probe=True)
    assert (
        chosen.stages == {"maxrl": 7} and not {"group_size", "lr", "steps"} & chosen.defaults["auto"].keys()
    )


def test_with_nothing_to_learn_from_it_stops_before_it_makes_a_run(model_folder, tmp_path):
    with pytest.raises(
        OffleashError, match=r"None of 320 replies to 40 problems was right.*worked solutions"
    ):
        offleash.train(model=model_folder, data=SUMS, verifier=never, max_new_tokens=4, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(OffleashError, match="no answers and no replies"):
        offleash.train(model=model_folder, data=[{"prompt": "Hi"}], max_new_tokens=4, out=tmp_path / "run")


def test_the_printed_flags_repeat_the_run(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    file = tiny.write_rows(tmp_path / "odd numbers.jsonl", LABELS)
    own = ["--model", str(model_folder), "--data", str(file), "--steps", "30", "--max-new-tokens", "6"]
    assert main(["train", *own]) == 0
    [run], printed = (tmp_path / "runs").iterdir(), capsys.readouterr()
    assert run.name == f"odd-numbers-{model_folder.name}-auto"
    [command] = (line.partition(": offleash ")[2] for line in printed.err.splitlines() if "To repeat" in line)
    assert main([*shlex.split(command), *own, "--out", "again"]) == 0
    assert contents(tmp_path / "again") == contents(run)

    rows = tiny.rows(run / "greedy" / "held-out" / "after.jsonl")
    assert f"to {sum(row['correct'] for row in rows) / len(rows):.1%} on held-out" in printed.out
    model, tokenizer = AutoModelForCausalLM.from_pretrained(run / "model"), tiny.tokenizer()
    for row in rows:
        asked = [{"role": "user", "content": row["prompt"]}]
        inputs = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
        assert row["completion"] == tokenizer.decode(ids).partition("<")[0]


@pytest.mark.slow
def test_a_killed_run_goes_on_with_its_choices_and_does_not_probe_again(model_folder, tmp_path, capsys):
    options = {"model": model_folder, "data": REPLIES, "verifier": tiny.has_digit, "max_new_tokens": 8}
    options |= {"steps": 12, "save_every": 2, "eval_every": 4}
    unbroken = offleash.train(**options, out=tmp_path / "unbroken")
    kill_during("auto", options | {"out": tmp_path / "run"}, "offleash.training.loop:train_on", 8)
    capsys.readouterr()
    assert contents(offleash.train(**options, out=tmp_path / "run").run) == contents(unbroken.run)
    assert "probe" not in capsys.readouterr().err


def test_a_stored_run_cannot_name_code_for_auto_to_run(options):
    offleash.train("grpo", **options)
    with pytest.raises(OffleashError, match="began with the recipe grpo"):
        offleash.train(**options)
    config = json.loads((file := options["out"] / "config.json").read_text())
    config["settings"]["recipe"], config["origins"]["recipe"] = "theirs.py:run", "auto"
    file.write_text(json.dumps(config))
    with pytest.raises(OffleashError, match=r"began with the recipe theirs\.py:run"):
        offleash.train(**options)


def test_a_trainer_callback_is_refused_before_anything_runs(options):
    with pytest.raises(OffleashError, match=r"use offleash\.trl"):
        offleash.train(**options, callbacks=[TrainerCallback()], dry_run=True)
