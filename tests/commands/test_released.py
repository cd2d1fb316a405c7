"""What a released version stored opens, resumes and audits. tests/released/make.py wrote the archives."""

import json
import shutil
import tarfile
from contextlib import nullcontext
from pathlib import Path

import pytest
import tiny

import offleash
from offleash.errors import OffleashError
from offleash.records.run import RunFolder

ARCHIVES = Path(__file__).parents[1] / "released"
EARLY, FIRST = "version-1-early", "version-1"
CHANGED = {
    EARLY: {
        **dict.fromkeys(["dapo", "expdis", "math"], "dynamic sampling now"),
        **dict.fromkeys(["opd", "opsd", "jolt", "jolt-plus"], "asked to check its work"),
        "swift": "spans cut out",
        "varl": "bare answers",
    },
    FIRST: {},
}
"""The methods of these runs have changed since, and the refusal says so in these words."""


def commands_of(version):
    with tarfile.open(ARCHIVES / f"{version}.tar.xz") as archive:
        return json.load(archive.extractfile("./commands.json"))


COMMANDS = {version: commands_of(version) for version in CHANGED}
RUNS = [(version, name) for version, commands in COMMANDS.items() for name in commands["runs"]]
each_version = pytest.mark.parametrize("version", COMMANDS)


@pytest.fixture(autouse=True)
def commands(version, tmp_path, monkeypatch):
    with tarfile.open(ARCHIVES / f"{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return COMMANDS[version]


@pytest.mark.parametrize(("version", "name"), [run for run in RUNS if run[1] in CHANGED[run[0]]])
def test_a_stopped_run_of_a_changed_method_is_refused_and_still_opens(commands, version, name):
    options = commands["runs"][name]
    run = Path(options["out"])
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    with pytest.raises(OffleashError, match=CHANGED[version][name]):
        offleash.train(**options)
    assert {file: file.read_bytes() for file in before} == before
    assert offleash.report(run).report.is_file()


@pytest.mark.parametrize(("version", "name"), [run for run in RUNS if run[1] not in CHANGED[run[0]]])
def test_a_stopped_run_goes_on_as_it_began(commands, name):
    options = commands["runs"][name]
    log = Path(options["out"], "rollouts.jsonl")
    before = log.read_bytes()
    assert offleash.report(options["out"]).report.is_file()
    result = offleash.train(**options)
    assert log.read_bytes().startswith(before) and len(result.metrics) == 8
    assert [row["completion"] for row in tiny.rows(log) if row["step"] == 6] == commands["next_completions"][
        name
    ]
    assert offleash.audit(result.run).problems == 2
    assert offleash.export(result.run, format="hf", out="exported").bytes


@each_version
def test_a_finished_run_opens_stays_as_it_is_and_can_be_extended(commands):
    options = commands["finished"]
    run = Path(options["out"])
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    assert offleash.audit(run).problems == 2 and offleash.overthinking(run).traces
    assert offleash.export(run, format="hf", out="exported").bytes
    assert offleash.train(**options).steps == 2
    assert {file: file.read_bytes() for file in before} == before
    assert [row["step"] for row in offleash.train(**options | {"steps": 3}).metrics] == [1, 2, 3]


@pytest.mark.parametrize("version", [FIRST])
def test_a_run_that_picked_its_model_keeps_it_without_the_checkpoint(commands):
    run, kept = Path(commands["picked"]["out"]), commands["kept_step"]
    weights = (run / "model/model.safetensors").read_bytes()
    shutil.rmtree(run / f"checkpoints/step-{kept:06d}")
    assert offleash.train(**commands["picked"] | {"steps": 9}).kept_step == kept
    assert (run / "model/model.safetensors").read_bytes() == weights


@each_version
def test_a_samples_file_is_audited_graded_and_extended(commands):
    options = commands["eval"]
    before = tiny.rows(Path(options["out"]))
    assert offleash.audit(before, options["out"]).problems == 20
    assert offleash.grade(options["out"]).samples == 40
    after = tiny.rows(offleash.evaluate(**options | {"samples": 3}).out)
    assert len(after) == 60
    assert [row["completion"] for row in after[:40]] == [row["completion"] for row in before]
    assert offleash.audit(before, after).problems == 20


@each_version
def test_a_study_keeps_its_outcomes_and_takes_another_arm_but_no_seed_of_a_changed_method(commands, version):
    outcomes = {file: file.read_bytes() for file in Path("study/outcomes").rglob("*.json")}
    change = CHANGED[version].get("dapo")
    with pytest.raises(OffleashError, match=change) if change else nullcontext():
        offleash.study(commands["study"] | {"seeds": [0, 1]}, out="study", workers=1, quiet=True)
    arms = commands["study"]["arms"] | {"gspo": {}, "cispo": {}}
    offleash.study(commands["study"] | {"arms": arms}, out="study", workers=1, quiet=True)
    assert len(outcomes) == 2 and {file: file.read_bytes() for file in outcomes} == outcomes
    assert len(list(Path("study/outcomes").rglob("*.json"))) == (4 if change else 6)
    assert {offleash.audit(run).problems for run in Path("study/runs").glob("*/seed-*")} == {2}


@each_version
def test_every_config_opens_whole_and_is_rewritten_as_version_2(commands):
    renamed = {"anchor": "reference_step"}
    for options in commands["runs"].values():
        run = RunFolder(Path(options["out"]))
        stored = json.loads(run.config_file.read_text())
        run.update_config()
        now = json.loads(run.config_file.read_text())
        assert (stored.pop("format_version"), now["format_version"]) == (1, 2)
        assert stored.pop("demonstrations", None) == now["files"]["demonstrations"]
        assert {*stored.pop("changes", ())} <= {*now["changes"]}
        settings = {name: value for name, value in stored.pop("settings").items() if value is not None}
        assert settings.items() <= now["settings"].items()
        assert stored == {name: now[renamed.get(name, name)] for name in stored}
        assert run.config().model_dump() == now


@each_version
def test_self_distillation_that_began_as_its_paper_has_it_stays_so(commands):
    for name in ("opsd", "jolt-plus"):
        assert RunFolder(Path(commands["runs"][name]["out"])).config().settings["sign_from_reward"] is False


@each_version
def test_a_flag_that_is_left_out_on_resuming_is_named(commands):
    options = {name: value for name, value in commands["runs"]["grpo"].items() if name != "group_size"}
    with pytest.raises(OffleashError, match="--group-size was 4 and is now 8"):
        offleash.train(**options)


@each_version
def test_a_stored_run_has_the_settings_of_the_same_run_today(commands):
    today = offleash.train(**commands["finished"] | {"out": "today"}).run
    before, now = (RunFolder(Path(each)).config().settings for each in (commands["finished"]["out"], today))
    assert {name for name in before if before[name] != now[name]} <= {
        "out",
        "judge_timeout",
        "activation_checkpointing",
        *(f"discriminator_{name}" for name in ("lr", "gate", "steps", "batch")),
    }
