import shutil

import pytest
import tiny
from huggingface_hub import constants

import offleash
from offleash import OffleashError
from offleash.loading.trained_on import RECORD


def ids(file):
    return {row["id"] for row in tiny.rows(file)}


@pytest.fixture
def trained(options, tmp_path):
    def train(name, **changes):
        usual = {"out": tmp_path / name, "steps": 1, "prompts_per_step": 6, "no_eval": True}
        return offleash.train("grpo", **options | usual | changes).run

    return train


@pytest.fixture
def evaluated(options, tmp_path):
    def evaluate(model, **changes):
        (out := tmp_path / "samples.jsonl").unlink(missing_ok=True)
        usual = {name: options[name] for name in ("data", "verifier", "max_new_tokens")}
        return offleash.evaluate(**usual | changes, model=model, out=out)

    return evaluate


def test_what_a_model_was_trained_on_follows_it_everywhere(trained, evaluated, tmp_path):
    first = trained("a")
    seen = ids(first / "rollouts.jsonl")
    copy = shutil.copytree(first / "model", tmp_path / "copy")
    assert "+1" not in (copy / RECORD).read_text()
    for model in (first, first / "model", copy):
        asked = ids(evaluated(model).out)
        assert len(asked) == 14 and not asked & seen

    second = trained("b", model=copy, lora_rank=2, no_eval=False, eval_limit=8, seed=1)
    held_out = ids(second / "evals/held-out/step-000000.jsonl")
    assert len(held_out) == 8 and not held_out & seen
    seen |= ids(second / "rollouts.jsonl")
    for format in ("hf", "peft"):
        asked = ids(evaluated(offleash.export(second, format=format, out=tmp_path / format).out).out)
        assert len(asked) == 20 - len(seen) and not asked & seen


def test_without_a_record_the_logs_of_a_chain_of_runs_tell(trained, evaluated):
    first = trained("a")
    second = trained("b", model=first, seed=1)
    for run in (first, second):
        (run / "model" / RECORD).unlink()
    seen = ids(first / "rollouts.jsonl") | ids(second / "rollouts.jsonl")
    reworded = [{"prompt": f"{n}+1\nThink step by step.", "answer": str(n + 1)} for n in range(20)]
    assert 6 < len(seen) == 20 - evaluated(second, data=reworded).problems


def test_with_no_problem_left_it_is_refused_unless_training_accuracy_is_asked_for(
    options, trained, evaluated
):
    trained("a")
    run = trained("a", steps=4)
    for attempt in (
        lambda: evaluated(run),
        lambda: trained("b", model=run, no_eval=False),
        lambda: trained("b", model=run, no_eval=False, eval_data=options["data"]),
    ):
        with pytest.raises(OffleashError, match=r"trained on every problem.*--include-trained"):
            attempt()
    result = evaluated(run, include_trained=True)
    assert result.problems == 20 and "not held-out accuracy" in result.warnings[0]
    second = trained("b", model=run, no_eval=False, include_trained=True)
    assert "unseen problems" not in (second / "report.html").read_text()


class Game:
    def step(self, reply):
        return None

    def score(self):
        return 1


class Levels(Game):
    def reset(self, level, seed):
        return None


class AnyColumns(Game):
    def reset(self, **row):
        return None


@pytest.mark.parametrize(("env", "kept"), [(Game, 0), (Levels, 3), (AnyColumns, 3)])
def test_in_an_environment_only_what_reset_is_told_makes_another_problem(options, env, kept):
    rows = [{"id": n, "prompt": "Play.", "level": n} for n in range(5)]
    test = [row | {"id": row["id"] + 10, "prompt": "PLAY."} for row in rows[:2]]
    changes = {"data": [*rows, {"id": 5, "prompt": "Other.", "level": 0}], "verifier": None, "env": env}
    planned = offleash.train("grpo", **options | changes, eval_data=[test], dry_run=True)
    assert planned.problems["training"] == kept + 1


def test_rows_that_only_number_an_environments_seeds_stay_apart(options):
    changes = {"data": [{"id": n, "prompt": "Play.", "level": 1} for n in range(20)], "verifier": None}
    planned = offleash.train("grpo", **options | changes, env=Levels, dry_run=True)
    assert planned.problems == {"training": 18, "held-out": 2}


def test_eval_finds_the_users_own_verifier_from_another_folder(trained, evaluated, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path / "cache")
    for folder, score in (("home", 0.5), ("elsewhere", 0.0)):
        (tmp_path / folder).mkdir()
        source = f"def f(completions, **_):\n    return [{score}] * len(completions)"
        (tmp_path / folder / "v.py").write_text(source)
    monkeypatch.chdir(tmp_path / "home")
    run = trained("a", verifier="v.py:f", verifier_threshold=0.5)
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert evaluated(run, verifier=None).pass_at_k == {1: 1.0}
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path / "another user's")
    with pytest.raises(OffleashError, match="name it yourself"):
        evaluated(run, verifier=None)


@pytest.mark.parametrize(
    "line",
    [
        "grade s --out",
        "grade s --verifier",
        "audit r --base-model",
        "overthinking s --tokenizer",
        "report r --html",
    ],
)
def test_every_command_refuses_a_second_value(cli, line):
    status, _, error = cli(*line.split(), "a", line.split()[-1], "b")
    assert status == 2 and "takes one value" in error
