"""A run keeps what it has made and what its user has put in it, and never passes old weights off as new ones."""

import json
import shutil
import signal
from datetime import date
from itertools import pairwise

import peft
import pytest
import tiny
import torch
from resuming import assert_resumes, contents, on_call
from safetensors.torch import load_file

import offleash
from offleash import OffleashError
from offleash.engine import prompts
from offleash.engine.learner import Learner
from offleash.engine.models import find_model
from offleash.engine.weights import save_pretrained
from offleash.training.selection import CheckpointSelector


def files(folder):
    return {
        file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.suffix != ".html"
    }


def train_until_update(number, options):
    with (
        on_call(Learner, "step", number, lambda: signal.raise_signal(signal.SIGINT)),
        pytest.raises(KeyboardInterrupt),
    ):
        offleash.train("grpo", **options)


def zero_second_half(file):
    data = file.read_bytes()
    file.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


def exported(model, out):
    return load_file(offleash.export(model, format="hf", out=out).out / "model.safetensors")


def test_a_finished_run_without_its_checkpoints_stays_as_it_is_and_is_not_extended(options):
    first = offleash.train("grpo", **options)
    shutil.rmtree(first.run / "checkpoints")
    before = files(first.run)
    assert offleash.train("grpo", **options).evaluations == first.evaluations
    with pytest.raises(OffleashError, match=f"optimiser's state.*--model {first.model}"):
        offleash.train("grpo", **options | {"steps": 5})
    with pytest.raises(OffleashError, match="has taken 3 steps"):
        offleash.train("grpo", **options | {"steps": 2})
    assert files(first.run) == before


def test_an_unfinished_run_without_its_checkpoints_does_not_start_over(options):
    options |= {"steps": 6, "save_every": 2}
    train_until_update(4, options)
    shutil.rmtree(options["out"] / "checkpoints")
    before = files(options["out"])
    with pytest.raises(OffleashError, match="its checkpoints are gone"):
        offleash.train("grpo", **options)
    assert files(options["out"]) == before


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_extending_a_run_replaces_the_weights_in_its_model_and_nothing_else(options, lora_rank):
    options |= {"lora_rank": lora_rank, "eval_every": 3}
    model = offleash.train("grpo", **options).model
    own = {"README.md": "My card.", "notes/plan.txt": "More steps.", "chat_template.jinja": "{{ 1 }}"}
    (model / "notes").mkdir()
    for name, text in own.items():
        (model / name).write_text(text)
    assert_resumes(options | {"steps": 5}, "grpo")
    assert {name: (model / name).read_text() for name in own} == own


def test_an_adapter_keeps_its_base_when_that_run_is_extended(options, tmp_path):
    base = offleash.train("grpo", **options).run
    adapting = options | {"model": base, "lora_rank": 2, "eval_every": 3, "out": tmp_path / "b"}
    unbroken = offleash.train("grpo", **adapting | {"steps": 4, "out": tmp_path / "unbroken"}).run
    before = exported(offleash.train("grpo", **adapting).run, tmp_path / "before")
    offleash.train("grpo", **options | {"steps": 6})
    torch.testing.assert_close(exported(tmp_path / "b", tmp_path / "after"), before, atol=0, rtol=0)
    named = json.loads((tmp_path / "b/model/adapter_config.json").read_text())["base_model_name_or_path"]
    assert named == str(tmp_path / "b/base")
    assert contents(offleash.train("grpo", **adapting | {"steps": 4}).run) == contents(unbroken)
    shutil.rmtree(base)
    assert exported((tmp_path / "b").rename(tmp_path / "moved"), tmp_path / "last").keys() == before.keys()


@pytest.mark.parametrize("has_its_own_record", [True, False])
def test_an_adapter_is_refused_on_other_weights(options, tmp_path, has_its_own_record):
    base = tiny.save(tmp_path / "base")
    run = offleash.train("grpo", **options | {"model": base, "lora_rank": 2}).run
    if not has_its_own_record:
        (run / "model/base_weights.json").unlink()
    adapter = offleash.export(run, format="peft", out=tmp_path / "adapter").out
    tiny.save(base, seed=1)
    for model in (run, adapter):
        with pytest.raises(OffleashError, match="an adapter for other weights"):
            offleash.export(model, format="hf", out=tmp_path / "merged")


@pytest.mark.parametrize(
    "name", ["weights.safetensors", "optimiser.safetensors", "position.json", "checksums.json"]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(options, name, capsys):
    options |= {"steps": 6, "save_every": 2}
    train_until_update(4, options)
    zero_second_half(options["out"] / "checkpoints/step-000004" / name)
    assert_resumes(options, "grpo")
    assert "goes on from step 2, since the checkpoint" in " ".join(capsys.readouterr().err.split())


def test_a_run_whose_only_checkpoint_is_damaged_is_left_alone(options):
    train_until_update(2, options)
    zero_second_half(options["out"] / "checkpoints/step-000002/weights.safetensors")
    before = files(options["out"])
    with pytest.raises(
        OffleashError, match=r"step-000002 is damaged, in weights\.safetensors, and no earlier one"
    ):
        offleash.train("grpo", **options)
    assert files(options["out"]) == before


def test_a_run_that_has_trained_on_does_not_stand_for_its_earlier_model(options, tmp_path):
    first = offleash.train("grpo", **options)
    train_until_update(2, options | {"steps": 8})
    with pytest.raises(OffleashError, match=f"has trained on.*{first.model}"):
        exported(first.run, tmp_path / "out")
    with pytest.raises(OffleashError, match="has trained on"):
        offleash.evaluate(model=first.run, data=[{"prompt": "7*7", "answer": "49"}], dry_run=True)
    earlier = exported(first.model, tmp_path / "earlier")
    later = exported(offleash.train("grpo", **options | {"steps": 8}).run, tmp_path / "later")
    assert any(not torch.equal(earlier[name], later[name]) for name in earlier)


def test_a_model_folder_with_a_metrics_file_is_no_run(options, tmp_path):
    model = tiny.save(tmp_path / "model")
    (model / "metrics.jsonl").write_text('{"loss": 1}\n')
    assert offleash.train("grpo", **options | {"model": model}, dry_run=True).model == str(model)


def test_a_function_may_be_named_by_another_path(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "r.py").write_text("def f(completions):\n    return list(map(len, completions))\ng = f")
    offleash.train("grpo", **options | {"steps": 1}, reward="r.py:f=0.5")
    for steps, typed in enumerate(("./r.py:f=0.5", f"{tmp_path}/r.py:f=0.5"), 2):
        assert len(offleash.train("grpo", **options | {"steps": steps}, reward=typed).metrics) == steps
    for other in ("r.py:g=0.5", "r.py:f=0.7"):
        with pytest.raises(OffleashError, match="--reward was"):
            offleash.train("grpo", **options | {"steps": 4}, reward=other)


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_the_learning_rate_never_rises_when_a_run_is_extended(options, schedule):
    options |= {"schedule": schedule, "no_eval": True}
    train_until_update(2, options | {"steps": 4})
    offleash.train("grpo", **options | {"steps": 6})
    train_until_update(1, options | {"steps": 9})
    rates = [row["learning_rate"] for row in offleash.train("grpo", **options | {"steps": 9}).metrics]
    assert all(later < earlier for earlier, later in pairwise(rates))
    if schedule == "linear":
        # It falls to 3/4, by fifths of that to 3/20, and by quarters of that.
        assert rates == pytest.approx(
            [0.01 * each for each in (1, 0.75, 0.6, 0.45, 0.3, 0.15, 0.1125, 0.075, 0.0375)]
        )


def test_the_chosen_step_is_reported_from_other_samples_than_those_that_chose_it(options, monkeypatch):
    options |= {"steps": 4, "eval_every": 2, "eval_samples": 8}
    plain = offleash.train("grpo", **options | {"out": options["out"].with_name("plain")}).run
    monkeypatch.setattr(CheckpointSelector, "best_saved", lambda self: 2)
    result = offleash.train("grpo", **options, max_accuracy_loss=100)
    for name in ("held-out/step-000000.jsonl", "held-out/step-000002.jsonl"):
        chose, reported = (tiny.rows(result.run / folder / name) for folder in ("selection", "evals"))
        assert chose == tiny.rows(plain / "evals" / name)
        assert len(reported) == len(chose) and {row["completion"] for row in reported}.isdisjoint(
            row["completion"] for row in chose if row["tokens"] > 4
        )
    assert "other samples than those that chose it" in result.concision.remarks[0]


def test_a_template_that_prints_the_date_keeps_the_day_on_which_the_run_began(options, tmp_path, monkeypatch):
    def on(day):
        today = type("Today", (date,), {"today": staticmethod(lambda: date(2031, 5, day))})
        monkeypatch.setattr(prompts, "date", today)

    model = tiny.save(tmp_path / "dated", template="{{ strftime_now('%d %b') }}" + tiny.TEMPLATE)
    options |= {"model": model, "steps": 1}
    asked = {
        "data": [{"prompt": "7*7", "answer": "49"}],
        "out": tmp_path / "samples.jsonl",
        "max_new_tokens": 2,
    }
    on(1)
    offleash.train("grpo", **options)
    offleash.evaluate(model=model, **asked)
    on(2)
    run = offleash.train("grpo", **options | {"steps": 2}).run
    logged = {tiny.tokenizer().decode(row["prompt_ids"][:6]) for row in tiny.rows(run / "rollouts.jsonl")}
    assert logged == {"01 May"}
    assert offleash.evaluate(model=run, data=asked["data"], dry_run=True).prompt.startswith("01 May")
    extended = tiny.rows(offleash.evaluate(model=model, **asked, samples=2).out)
    assert [row["prompt_style"] for row in extended] == [{"template_date": "2031-05-01"}] * 2
    assert offleash.evaluate(model=model, data=asked["data"], dry_run=True).prompt.startswith("02 May")


def test_saving_an_adapter_asks_the_hub_nothing(model_folder, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "peft.utils.save_and_load.check_file_exists_on_hf_hub", lambda *names: asked.append(names)
    )
    adapted = peft.get_peft_model(tiny.model(), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    adapted.peft_config["default"].base_model_name_or_path = "someone/model"
    save_pretrained(adapted, find_model(model_folder), tmp_path)
    assert not asked and all("lora_" in name for name in load_file(tmp_path / "adapter_model.safetensors"))
