"""A method is one file and one line, and everything else derives from the registry."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

import offleash
from offleash import OffleashError, kit
from offleash.cli.main import main
from offleash.methods.registry import LOSSES, RECIPES, AllSettings, _joined
from offleash.settings import Settings, flag

ROOT = Path(__file__).parents[2]


def help_of(capsys, monkeypatch, *arguments):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit):
        main(["train", *arguments])
    return capsys.readouterr().out


def test_the_help_is_short_and_grows_when_asked(capsys, monkeypatch):
    short = help_of(capsys, monkeypatch, "--help")
    assert len(short.splitlines()) <= 70 and max(map(len, short.splitlines())) <= 80
    assert all(f"\n  {name} " in short for name in RECIPES)
    assert "--discriminator-gate" not in short

    of_varl = help_of(capsys, monkeypatch, "VARL", "--help")
    assert "--discriminator-gate" in of_varl and "--lora-rank" in of_varl and "--rounds" not in of_varl

    listed = set(re.findall(r"^  (--[\w-]+)", help_of(capsys, monkeypatch, "--help-all"), re.MULTILINE))
    assert listed == {"--json", "--config", *map(flag, AllSettings.model_fields)} - {"--recipe"}


def test_the_registry_and_the_command_line_import_nothing_slow():
    program = "import sys, offleash.cli.main, offleash.kit; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "offleash.methods.varl" in imported
    assert not {"torch", "transformers", "scipy", "numpy", "sympy"} & set(imported)


def test_the_losses_of_released_logs_are_all_known():
    released = "LogLikelihood Unlikelihood Clipped SequenceClipped CappedImportance ReferenceKL"
    assert set(released.split()) <= set(LOSSES)


def test_a_method_cannot_take_the_name_of_another_setting():
    class Clashing(Settings):
        temperature: float = 0.1

    with pytest.raises(TypeError, match="temperature"):
        _joined([Clashing])


def test_the_typed_options_are_current():
    generated = subprocess.check_output([sys.executable, ROOT / "scripts/generate_options.py"], text=True)
    assert generated == (ROOT / "src/offleash/commands/options.py").read_text(), "Run `make options`."


@pytest.mark.parametrize(
    "recipe, given, message",
    [
        ("grpo", {"finetune_epochs": 1}, "--finetune-epochs is for expdis, swift, not grpo"),
        ("grpo", {"reward": "novelty", "novelty": "knn"}, "--novelty is for expdis"),
        ("dapo", {"pattern": "a=b"}, "--pattern is for swift, --reward overthinking"),
        ("expdis", {"student_recipe": "opsd", "teacher_kl": 1}, "--teacher-kl is for jolt, jolt-plus"),
    ],
)
def test_an_unused_flag_is_refused(options, recipe, given, message):
    with pytest.raises(OffleashError, match=message):
        offleash.train(recipe, **options | given, dry_run=True)


@pytest.mark.parametrize(
    "recipe, ignored", [("cispo", ["--clip-low"]), ("opsd", ["--clip-high", "--clip-low"]), ("gspo", [])]
)
def test_an_unused_clip_only_draws_a_warning(options, capsys, recipe, ignored):
    offleash.train(recipe, **options | {"quiet": False}, clip_low=0.1, clip_high=0.3, dry_run=True)
    assert re.findall(r"(--clip-\w+) is for .* It is ignored", capsys.readouterr().err) == ignored


def repeats(settings):
    """This recipe reads a method's flag, prepares itself, and collects in its own way."""
    known = {}

    def prepare(setup):
        known["first"] = setup.task.problems[0]

    def collect(step):
        step.record({"repeats": settings.finetune_epochs})
        return step.sample([known["first"]] * settings.finetune_epochs)

    def objective(groups):
        scored = kit.advantages(groups, by_std=False)
        return [kit.Term(rollout, kit.LogLikelihood(), advantage, 1) for rollout, advantage in scored]

    return kit.Stage("repeats", objective, collect, prepare)


def test_a_users_recipe_has_the_means_of_a_built_in_one(options):
    result = offleash.train(repeats, **options | {"steps": 1}, finetune_epochs=5)
    rows = tiny.rows(result.run / "rollouts.jsonl")
    assert len(rows) == 5 * options["group_size"] and len({row["id"] for row in rows}) == 1
    assert result.metrics[0]["repeats"] == 5


WITH_A_CLASS = """
from offleash import kit

class Collector:
    def __init__(self, settings):
        self.settings = settings

    def collect(self, step):
        return step.sample(step.next_problems(self.settings.queue_size))

def recipe(settings):
    return kit.Stage("own", lambda groups: [], Collector(settings).collect)
"""


def test_a_users_recipe_may_read_a_flag_anywhere(options, tmp_path):
    (tmp_path / "own.py").write_text(WITH_A_CLASS)
    run = offleash.train(f"{tmp_path}/own.py:recipe", **options | {"steps": 1}, queue_size=7).run
    assert len({row["id"] for row in tiny.rows(run / "rollouts.jsonl")}) == 7


TRIAL = """
import json, sys, offleash
from offleash.cli.main import main

options = json.loads(sys.argv[1])
offleash.train("raft", config="raft.toml", reward="repeats=0.1", repeats_allowed=1, **options | {"out": "toml"})
offleash.train("raft", raft_keep=1, **options | {"out": "python"})
for recipe, out in (("raft", "python"), ("grpo", "other")):
    try:
        offleash.train(recipe, raft_keep=3, **options | {"out": out})
    except offleash.OffleashError as error:
        print(error)
main(["train", "raft", "--reward", "repeats", "--help"])
"""


def test_the_method_of_the_architecture_page_needs_one_file_and_one_line(options, tmp_path):
    package = shutil.copytree(ROOT / "src/offleash", tmp_path / "src/offleash")
    sources = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    for name, source in zip(("raft", "repeats"), sources, strict=True):
        (package / f"methods/{name}.py").write_text(source)
    registry = package / "methods/registry.py"
    registry.write_text(
        registry.read_text().replace('    "length",\n', '    "length",\n    "raft",\n    "repeats",\n')
    )
    (tmp_path / "raft.toml").write_text("raft_keep = 3")

    given = options | {"verifier": f"{tiny.__file__}:has_digit", "steps": 2}
    printed = subprocess.check_output(
        [sys.executable, "-c", TRIAL, json.dumps(given, default=str)],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(package.parent), str(ROOT / "tests")])},
        text=True,
    )
    assert "--raft-keep was 1 and is now 3" in printed and "--raft-keep is for raft, not grpo" in printed
    assert "\n  raft " in printed and "\n  --raft-keep N" in printed
    assert "\n  repeats " in printed and "\n  --repeats-allowed N" in printed
    assert "rewards/repeats/mean" in tiny.rows(tmp_path / "toml/metrics.jsonl")[0]
    kept = {name: tiny.rows(tmp_path / name / "metrics.jsonl")[0]["raft/kept"] for name in ("toml", "python")}
    assert 0 < kept["python"] <= options["prompts_per_step"] < kept["toml"]
    assert '<section id="raft">' in (tmp_path / "toml/report.html").read_text()


def test_a_recipes_file_is_run_once_for_each_command(options, tmp_path):
    file, runs = tmp_path / "mine.py", tmp_path / "runs.txt"
    example = (ROOT / "examples/rejection_sampling.py").read_text()
    file.write_text(f"{example}\nwith open({str(runs)!r}, 'a') as log:\n    log.write('.')\n")
    for steps in (1, 2):
        offleash.train(f"{file}:best_of_n", **options | {"steps": steps}, kl=0.1)
        assert runs.read_text() == "." * steps
