"""After a method or a default has changed, a stored run or study goes on as it began, or is refused."""

import json
import shutil

import pytest
import tiny
from resuming import contents

import offleash
from offleash.errors import OffleashError
from offleash.loading import engines
from offleash.run.changes import CHANGES, Change

RANKS = Change("grpo 1", lambda plan: plan.settings.recipe == "grpo", "advantages are now ranks")


def config_of(run):
    return json.loads((run / "config.json").read_text())


def change_grpo(patch):
    for module in ("run.changes", "run.config", "run.resuming", "commands.study_history"):
        patch.setattr(f"offleash.{module}.CHANGES", (*CHANGES, RANKS))


def prefer_bfloat16(patch):
    patch.setattr(engines, "default_precision", lambda *_, **__: "bfloat16")


@pytest.fixture(autouse=True)
def prefer_float32(monkeypatch):
    monkeypatch.setattr(engines, "default_precision", lambda *_, **__: "float32")


def test_a_run_from_before_a_change_opens_and_takes_no_further_step(options, monkeypatch):
    before = contents(offleash.train("grpo", **options).run)
    change_grpo(monkeypatch)
    assert offleash.audit(offleash.train("grpo", **options).run).problems
    with pytest.raises(OffleashError, match="advantages are now ranks"):
        offleash.train("grpo", **options | {"steps": 4})
    assert contents(options["out"]) == before


def test_a_run_from_after_a_change_goes_on_but_not_without_it(options):
    with pytest.MonkeyPatch.context() as patch:
        change_grpo(patch)
        offleash.train("grpo", **options | {"steps": 1})
        assert config_of(offleash.train("grpo", **options).run)["changes"][-1] == "grpo 1"
    with pytest.raises(OffleashError, match="this Offleash lacks: grpo 1"):
        offleash.train("grpo", **options | {"steps": 4})


def test_a_run_goes_on_across_a_change_that_does_not_affect_it(options, monkeypatch):
    offleash.train("gspo", **options | {"steps": 1})
    change_grpo(monkeypatch)
    assert offleash.train("gspo", **options).steps == options["steps"]


def test_a_run_keeps_its_precision_unless_another_is_given(options, monkeypatch):
    unbroken = offleash.train("grpo", **options | {"out": options["out"].with_name("unbroken")}).run
    offleash.train("grpo", **options | {"steps": 2})
    prefer_bfloat16(monkeypatch)
    resumed = offleash.train("grpo", **options).run
    assert tiny.rows(resumed / "rollouts.jsonl") == tiny.rows(unbroken / "rollouts.jsonl")
    offleash.train("grpo", **options | {"steps": 4}, precision="bfloat16")
    assert config_of(resumed)["settings"]["precision"] == "bfloat16"


@pytest.mark.parametrize(("device", "kept"), [("cpu", "bfloat16"), ("cuda:0", "float32")])
def test_bfloat16_is_kept_only_on_the_same_kind_of_device(options, device, kept):
    run = offleash.train("grpo", **options | {"steps": 1}, precision="bfloat16").run
    (run / "config.json").write_text(json.dumps(config_of(run) | {"device": device}))
    assert config_of(offleash.train("grpo", **options).run)["settings"]["precision"] == kept


@pytest.mark.parametrize(
    ("name", "former"), [("importance_cap", 3.0), ("finetune_limit", 7), ("clip_high", 0.3)]
)
def test_a_former_default_is_kept_and_a_flag_must_be_given_again(options, name, former):
    run = offleash.train("grpo", **options | {"steps": 1}).run
    config = config_of(run)
    config["settings"][name] = former
    (run / "config.json").write_text(json.dumps(config | {"origins": config["origins"] | {name: "given"}}))
    with pytest.raises(OffleashError, match=f"was {former}"):
        offleash.train("grpo", **options)
    (run / "config.json").write_text(json.dumps(config))
    assert config_of(offleash.train("grpo", **options).run)["settings"][name] == former


@pytest.mark.parametrize("name", ["verifier", "true_check", "student_recipe", "reward"])
def test_a_config_cannot_pass_code_off_as_a_default(options, tmp_path, name):
    (code := tmp_path / "planted.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w')\ndef f(completions): pass"
    )
    options = {key: value for key, value in options.items() if key != name}
    run = offleash.train("grpo", **options | {"steps": 1}).run
    config = config_of(run)
    config["settings"][name], config["origins"][name] = f"{code}:f", "the task"
    (run / "config.json").write_text(json.dumps(config))
    with pytest.raises(OffleashError, match="cannot be resumed"):
        offleash.train("grpo", **options)
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def study(options, tmp_path):
    def run(seeds, **arms):
        design = {
            "seeds": seeds,
            "budget": {"steps": 1},
            "primary": {"arm": "grpo", "against": "gspo"},
            "settings": {name: value for name, value in options.items() if name not in ("out", "steps")},
            "arms": {"grpo": {}, "gspo": {}, **arms},
        }
        return offleash.study(design, out=tmp_path / "study", workers=1, quiet=True).out

    return run


@pytest.mark.parametrize("deleted", [False, True])
def test_a_study_never_mixes_runs_from_both_sides_of_a_change(study, monkeypatch, deleted):
    folder = study([0])
    if deleted:
        shutil.rmtree(folder / "runs")
    change_grpo(monkeypatch)
    study([0], cispo={})
    for seeds, arms in (([0, 1], {}), ([0], {"again": {"recipe": "grpo"}})):
        with pytest.raises(
            OffleashError, match=r"grpo, which began seed 0 before this, advantages are now ranks"
        ):
            study(seeds, **arms)


def test_a_studys_new_seeds_and_arms_keep_its_precision(study, monkeypatch):
    shutil.rmtree(study([0]) / "runs")
    prefer_bfloat16(monkeypatch)
    runs = list(study([0, 1], cispo={}).glob("runs/*/seed-*"))
    assert [config_of(run)["settings"]["precision"] for run in runs] == ["float32"] * 4
