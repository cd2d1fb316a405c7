"""The examples as their page gives them, recipes of a user's own, and the methods together."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from resuming import contents

import offleash
from offleash import OffleashError
from offleash.kit import Clipped, LogLikelihood, Stage, Term, advantages
from offleash.methods.registry import AllSettings
from offleash.settings import flag

ROOT = Path(__file__).parents[2]


def test_every_example_runs(cli, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(
        shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("runs"))
    )
    for line in re.findall(r"^(?:offleash|python) .*", Path("README.md").read_text(), re.MULTILINE):
        program, *arguments = shlex.split(line.replace("$MODEL", str(model_folder)))
        if program == "python":
            runpy.run_path(*arguments)
        else:
            assert cli(*arguments)[0] == 0, line
    assert {row["answer"] for row in tiny.rows(Path("runs/quiz.jsonl"))} == {"1/2", "144", "7", "007", "8"}
    trl, verl, recipe, guess = (
        tiny.rows(Path("runs", name, "rollouts.jsonl")) for name in ("trl", "verl", "recipe", "guess")
    )
    assert all(row["reward"] == pytest.approx(row["correct"] - len(row["completion"]) / 200) for row in trl)
    assert all(row["scores"].keys() == {"compute_score"} and int(row["answer"]) >= 17 for row in verl)
    groups = [recipe[start : start + 8] for start in range(0, len(recipe), 8)]
    chosen = [
        (row["reward"], max(each["reward"] for each in group))
        for group in groups
        for row in group
        if row["terms"]
    ]
    assert chosen and all(own == best for own, best in chosen)
    assert any(row.get("history") for row in guess)


def test_a_users_copy_of_a_recipe_trains_the_same_weights(options):
    def mine(settings):
        def objective(groups):
            for rollout, advantage in advantages(groups, by_std=False):
                yield Term(rollout, Clipped(0.2, 0.2), np.float64(advantage), settings.max_new_tokens)

        return Stage("dr-grpo", objective)

    theirs = offleash.train("dr-grpo", **options | {"out": options["out"].with_name("theirs")}, kl=0.1)
    model = Path("model/model.safetensors")
    assert contents(offleash.train(mine, **options, kl=0.1).run)[-1][model] == contents(theirs.run)[-1][model]


def weighing(weight):
    return lambda settings: Stage("s", lambda groups: [Term(groups[0][0], LogLikelihood(), weight, 1)])


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (lambda: None, "raised TypeError"),
        (lambda settings: None, "must return a Stage"),
        (lambda settings: [Stage("a", list), Stage("b", list)], "its `steps`"),
        (lambda settings: [Stage("a", list, start="b")], "an earlier stage"),
        (lambda settings: Stage("a", list), "is no Term"),
        (weighing(float("nan")), "a finite number"),
        (weighing([1.0] * 99), "one for each"),
        ("missing.py:mine", "names no Python file"),
    ],
)
def test_a_mistake_in_a_users_recipe_is_named(options, recipe, message):
    with pytest.raises(OffleashError, match=message):
        offleash.train(recipe, **options, no_eval=True)


def test_the_combined_config_runs_every_part_where_it_belongs(options):
    rows = [{"prompt": f"{n}+1", "answer": str(n + 1), "solution": f"It is {n + 1}."} for n in range(20)]
    small = {
        "data": rows,
        "steps": 8,
        "rounds": 1,
        "explorers": 2,
        "max_new_tokens": 60,
        "discriminator": "policy",
    }
    run = offleash.train("expdis", config=ROOT / "configs/combined.toml", **options | small).run
    logged = tiny.rows(run / "rollouts.jsonl")
    scores = {
        role: {name for row in logged if row["role"] == role for name in row["scores"]}
        for role in ("explorer", "student", "teacher")
    }
    assert all({"overthinking", "discriminator"} <= own for own in scores.values())
    assert [role for role, own in scores.items() if "novelty" in own] == ["explorer"]
    assert all(("It is" in row.get("privileged", "")) == (row["role"] == "teacher") for row in logged)
    stages = json.loads((run / "config.json").read_text())["stages"]
    assert any(
        row["optimiser_steps"]
        for row in tiny.rows(run / "metrics.jsonl")
        if row["stage"] == stages[0]["name"]
    )
    assert (
        {row["stage"] for row in logged if row["role"] == "teacher"} == {stages[-1]["name"]} == {"student 1"}
    )


@pytest.mark.parametrize(
    ("recipe", "student", "message"),
    [
        ("dapo", "jolt", "is for expdis"),
        ("dapo", "expdis", "is for expdis"),
        ("expdis", "swift", "one stage"),
    ],
)
def test_a_students_recipe_must_fit(options, recipe, student, message):
    with pytest.raises(OffleashError, match=message):
        offleash.train(recipe, **options | {"steps": 8}, student_recipe=student)


def test_the_table_of_settings_names_only_real_flags():
    named = set(re.findall(r"`(--[a-z0-9-]+)", (ROOT / "docs/migrating.md").read_text()))
    assert len(named) > 20 and named <= set(map(flag, AllSettings.model_fields))
