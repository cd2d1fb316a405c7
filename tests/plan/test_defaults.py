import json
from dataclasses import replace

import pytest
import tiny

import offleash
from offleash.cli.main import main
from offleash.data import generated
from offleash.lab.worlds import WORLDS
from offleash.methods.registry import RECIPES, AllSettings
from offleash.plan.defaults import with_defaults
from offleash.plan.recipes import stages_for
from offleash.settings import read_settings


@pytest.fixture
def supply(monkeypatch):
    """A function that sets the defaults of the arithmetic task."""
    plain = generated._TASKS["arithmetic"]
    return lambda **defaults: monkeypatch.setitem(
        generated._TASKS, "arithmetic", replace(plain, defaults=defaults)
    )


@pytest.fixture
def small(model_folder):
    return {
        "model": str(model_folder),
        "task": "arithmetic",
        "task_size": 20,
        "verifier": f"{tiny.__file__}:has_digit",
        "device": "cpu",
    }


def stored(run):
    return json.loads((run / "config.json").read_text())["settings"]


def taken(recipe, **given):
    given = read_settings(AllSettings, None, {"recipe": recipe, "dry_run": True, **given})
    chosen = with_defaults(given, None, None).layer()
    return {name: value for name, (value, origin) in chosen.items() if origin.startswith("the task")}


def test_flags_beat_the_file_which_beats_the_recipes_and_then_the_tasks_defaults(
    supply, small, tmp_path, capsys
):
    own = {"grpo": {"lr": 3e-3, "kl": 0}, "dapo": {"lr": 7.0}}
    supply(max_new_tokens=3, group_size=5, prompts_per_step=5, lr=1e-3, unlikelihood=0.2, recipes=own)
    (config := tmp_path / "run.toml").write_text("group_size = 3\nprompts_per_step = 3")
    run = offleash.train(
        "grpo", config=config, **small, prompts_per_step=2, steps=1, no_eval=True, out=tmp_path / "run"
    ).run
    names = ("prompts_per_step", "group_size", "lr", "kl", "max_new_tokens")
    assert [stored(run)[name] for name in names] == [2, 3, 3e-3, 0, 3]
    assert "Defaults for arithmetic: --max-new-tokens 3 --lr 0.003 --kl 0." in "".join(capsys.readouterr())


def test_a_resumed_run_keeps_the_defaults_that_it_began_with(supply, small, tmp_path):
    options = {**small, "no_eval": True, "out": tmp_path / "run", "quiet": True}
    supply(max_new_tokens=3, group_size=2, lr=1e-3)
    offleash.train("grpo", steps=1, **options)
    supply(max_new_tokens=4, prompts_per_step=2)
    for steps in (2, 3):
        now = stored(offleash.train("grpo", steps=steps, **options).run)
    assert [now[name] for name in ("max_new_tokens", "group_size", "lr", "prompts_per_step")] == [
        3,
        2,
        1e-3,
        8,
    ]


def test_a_studys_further_runs_keep_them_and_a_new_arm_sits_the_same_evaluation(supply, small, tmp_path):
    design = {
        "seeds": 1,
        "budget": {"steps": 1},
        "primary": {"arm": "grpo", "against": "dr-grpo"},
        "settings": {**small, "eval_limit": 2, "eval_samples": 2, "prompts_per_step": 2},
        "arms": {"grpo": {}, "dr-grpo": {}},
    }
    supply(max_new_tokens=3, lr=1e-3)
    offleash.study(design, out=tmp_path, workers=1, quiet=True)
    supply(max_new_tokens=4, lr=2e-3)
    wider = design | {"seeds": 2, "arms": {**design["arms"], "gspo": {}}}
    offleash.study(wider, out=tmp_path, workers=1, quiet=True)
    runs = [stored(run) for run in tmp_path.glob("runs/*/seed-*")]
    assert len(runs) == 6
    assert {(run["recipe"], run["max_new_tokens"], run["lr"]) for run in runs} == {
        ("grpo", 3, 1e-3),
        ("dr-grpo", 3, 1e-3),
        ("gspo", 3, 2e-3),
    }


def test_eval_takes_them_too_and_a_begun_file_keeps_its_own(supply, small, tmp_path):
    def limits(name, **options):
        offleash.evaluate(**small, limit=2, out=tmp_path / name, quiet=True, **options)
        return {row["max_new_tokens"] for row in tiny.rows(tmp_path / name)}

    supply(max_new_tokens=3, lr=1e-3)
    assert limits("first.jsonl") == {3}
    supply(max_new_tokens=4)
    assert limits("first.jsonl", samples=2) == {3}
    assert limits("second.jsonl") == {4}


def test_a_worlds_defaults_are_for_its_own_model_and_can_be_declined():
    lab = {"model": "lab:countdown", "task": "lab:countdown"}
    assert taken("sft", **lab, lora_rank=2)["lr"] == pytest.approx(10 * taken("sft", **lab)["lr"])
    assert not taken("grpo", **lab | {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"})
    assert not taken("grpo", **lab | {"model": "lab:chain"})
    assert not taken("grpo", **lab, no_task_defaults=True)


@pytest.mark.parametrize("name", [*WORLDS, *generated._TASKS])
def test_every_built_in_default_is_a_valid_setting_of_a_known_recipe(name):
    defaults = dict(generated.defaults_of(name, name))
    by_recipe = defaults.pop("recipes", {})
    assert by_recipe.keys() <= RECIPES.keys()
    for own in ({}, *by_recipe.values()):
        read_settings(AllSettings, None, {"model": name, "task": name, "dry_run": True, **defaults, **own})


def test_a_dry_run_says_where_each_value_that_was_not_given_comes_from(supply, small, tmp_path, capsys):
    supply(max_new_tokens=3, lr=1e-3)
    (config := tmp_path / "run.toml").write_text("group_size = 3")
    options = {"config": config, **small, "lora_rank": 2, "epochs": 2, "clip_low": 0.1, "no_eval": True}
    assert offleash.train("grpo", **options, dry_run=True).defaults == {
        "the task": {"max_new_tokens": 3},
        "the task, × 10 for a LoRA": {"lr": pytest.approx(1e-2)},
        "the recipe": {"kl": 0.04, "clip_high": 0.2},
        "the model and machine": {"precision": "float32"},
        "--epochs": {"steps": 5},
        "the job's size": {"torch_compile": False},
        "the plain default": {"prompts_per_step": 8},
    }
    assert (
        main(
            [
                "train",
                "sft",
                "--model",
                small["model"],
                "--task",
                "arithmetic",
                "--no-task-defaults",
                "--dry-run",
            ]
        )
        == 0
    )
    assert "From the recipe: --lr 2e-05" in capsys.readouterr().out


def test_a_dry_run_of_a_stored_run_shows_what_that_keeps(supply, small, tmp_path):
    options = {**small, "no_eval": True, "out": tmp_path / "run", "max_new_tokens": 3}
    offleash.train("grpo", **options, steps=1, precision="bfloat16", quiet=True)
    assert offleash.train("grpo", **options, dry_run=True).defaults["the stored run"] == {
        "precision": "bfloat16"
    }


def test_a_nested_recipe_has_its_own_clip_and_kl_unless_they_are_given():
    def losses(**given):
        options = {
            "recipe": "expdis",
            "student_recipe": "grpo",
            "model": "m",
            "data": "d",
            "out": "o",
            **given,
        }
        explorer, *_, student = stages_for(with_defaults(AllSettings(**options), None, None))
        group = [tiny.rollout(reward=reward, key=str(reward)) for reward in (0.0, 1.0)]
        return [
            (stage.objective([group])[0].loss.high, stage.needs_reference) for stage in (explorer, student)
        ]

    assert losses() == [(0.28, False), (0.2, True)]
    assert losses(clip_high=0.5, kl=0) == [(0.5, False), (0.5, False)]


def test_a_run_keeps_a_tasks_text_defaults_and_a_ratio_in_place_of_its_warm_up(supply, small, tmp_path):
    supply(max_new_tokens=3, warmup_steps=3, stop_token=["a"], schedule="linear")
    options = {**small, "no_eval": True, "out": tmp_path / "run", "warmup_ratio": 0.5, "quiet": True}
    file = offleash.train("grpo", **options, steps=1).run / "config.json"
    config = json.loads(file.read_text()) | {"format_version": 1, "anchor": 0}
    config["settings"]["warmup_steps"] = 3
    file.write_text(json.dumps(config))
    now = stored(offleash.train("grpo", **options, steps=2, no_task_defaults=True).run)
    assert (now["stop_token"], now["schedule"], now["warmup_steps"]) == (["a"], "linear", 0)


def test_a_set_may_switch_the_runs_instruction_off(options):
    own = {"name": "plain", "data": [{"prompt": "Q", "answer": "1"}], "instruction": None}
    run = offleash.train("grpo", **options | {"steps": 1}, instruction="Be brief.", eval_data=[own]).run
    assert not tiny.rows(run / "evals/plain/step-000000.jsonl")[0]["prompt_style"].get("instruction")


def test_an_instruction_is_compared_whole_although_it_ends_like_a_path(small, tmp_path):
    options = {**small, "limit": 1, "max_new_tokens": 2, "out": tmp_path / "samples.jsonl", "quiet": True}
    offleash.evaluate(**options, instruction="Write to out/main.py")
    with pytest.raises(offleash.OffleashError, match="--instruction was"):
        offleash.evaluate(**options, instruction="Leave src/main.py")
