"""A run's model is the one that its figures describe, whatever happens to what it began from."""

import json
import shutil

import peft
import pytest
import tiny
import torch
import transformers
from resuming import contents
from safetensors.torch import load_file

import offleash
from offleash import OffleashError

IDS = torch.tensor([[5, 6, 7, 8]])


def logits(model):
    if not isinstance(model, torch.nn.Module):
        model = transformers.AutoModelForCausalLM.from_pretrained(model)
    return model.eval()(IDS).logits.detach()


def merged(model, out):
    return offleash.export(model, format="hf", out=out, quiet=True).out


def weights(folder):
    [file] = folder.glob("*model.safetensors")
    return {name: tensor.tolist() for name, tensor in load_file(file).items()}


def interrupt(_):
    raise KeyboardInterrupt


@torch.no_grad()
def change_all(model):
    for weight in model.parameters():
        weight.mul_(1.5)
    return model


@torch.no_grad()
def change_one_value(model):
    model.model.embed_tokens.weight[6, 1] += 3
    return model


@torch.no_grad()
def round_weights(model):
    for weight in model.parameters():
        weight.copy_(weight.bfloat16())
    return model


def pissa(model):
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights="pissa")
    )


def merge_and_unload(model):
    return change_and_adapt(model).merge_and_unload()


def change_config(model):
    model.config.rms_norm_eps = 0.5
    changed = transformers.AutoModelForCausalLM.from_config(model.config)
    changed.load_state_dict(model.state_dict())
    return changed


def change_and_adapt(model):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    return peft.get_peft_model(change_all(model), config)


@pytest.mark.parametrize(
    "change",
    [change_all, change_one_value, change_config, change_and_adapt, pissa, merge_and_unload, round_weights],
)
def test_an_adapter_on_a_model_that_was_changed_in_memory_exports_that_model(options, tmp_path, change):
    folder = tiny.save(tmp_path / "loaded", hidden_size=128)
    given = change(transformers.AutoModelForCausalLM.from_pretrained(folder))
    run = offleash.train("grpo", **options | {"model": given, "lr": 0, "steps": 1}, lora_rank=2).run
    shutil.rmtree(folder)
    exported = merged(run, tmp_path / "out")
    torch.testing.assert_close(logits(exported), logits(given), atol=1e-4, rtol=0)
    assert "`loaded`, as changed in memory" in (exported / "README.md").read_text()


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_run_on_a_model_in_memory_needs_that_object_no_more(options, tmp_path, lora_rank):
    given = change_all(transformers.AutoModelForCausalLM.from_pretrained(options["model"]))
    options |= {"model": given, "lora_rank": lora_rank}
    unbroken = offleash.train("grpo", **options | {"out": tmp_path / "unbroken"}).run
    with pytest.raises(KeyboardInterrupt):
        offleash.train("grpo", **options, callbacks=[interrupt])
    run = options["out"]
    assert merged(run / "checkpoints/step-000001", tmp_path / "early").is_dir()
    with pytest.raises(OffleashError, match=f"began from other weights than these: {run / 'base'}"):
        offleash.train("grpo", **options | {"model": given.name_or_path})
    offleash.train("grpo", **options | {"model": run / "base"})
    resumed, whole = (tiny.rows(each / "rollouts.jsonl") for each in (run, unbroken))
    assert [row["completion"] for row in resumed] == [row["completion"] for row in whole]


def test_a_model_in_memory_that_equals_its_files_is_not_written_again(options):
    given = transformers.AutoModelForCausalLM.from_pretrained(options["model"])
    run = offleash.train("grpo", **options | {"model": given, "steps": 1}, lora_rank=2)
    named = json.loads((run.model / "adapter_config.json").read_text())["base_model_name_or_path"]
    assert named == str(options["model"]) and not (run.run / "base").exists()


@pytest.mark.parametrize("part", [".", "checkpoints/step-000001"])
@pytest.mark.parametrize("first_rank", [0, 2])
def test_an_adapter_outlives_the_runs_that_it_began_from(options, tmp_path, part, first_rank):
    options |= {"steps": 1, "eval_every": 1}
    whole = offleash.train("grpo", **options | {"out": tmp_path / "whole"}).run
    a = offleash.train("grpo", **options | {"model": whole, "out": tmp_path / "a"}, lora_rank=first_rank).run
    options |= {"model": a / part, "lora_rank": 2 - first_rank}
    unbroken = offleash.train("grpo", **options | {"steps": 2, "out": tmp_path / "unbroken"}).run
    b = offleash.train("grpo", **options).run
    before = weights(merged(b, tmp_path / "before"))
    shutil.rmtree(whole)
    shutil.rmtree(a)
    assert weights(merged(b, tmp_path / "after")) == before
    assert contents(offleash.train("grpo", **options | {"steps": 2}).run) == contents(unbroken)


def test_an_adapter_trains_on_with_its_own_rank_and_alpha_at_an_adapters_rate(options, tmp_path):
    options = {name: value for name, value in options.items() if name not in ("data", "lr", "verifier")}
    options |= {"task": "sums", "task_size": 20, "steps": 1, "no_eval": True}
    a = offleash.train("grpo", **options | {"out": tmp_path / "a"}, lora_rank=2, lora_alpha=6)
    options["model"] = a.run
    with pytest.raises(OffleashError, match="Leave out --lora-alpha"):
        offleash.train("grpo", **options, lora_alpha=64)
    b = offleash.train("grpo", **options)
    assert b.metrics[0]["learning_rate"] == a.metrics[0]["learning_rate"] == pytest.approx(5e-5 / 3)
    stored = json.loads((b.run / "config.json").read_text())["settings"]
    assert (stored["lora_rank"], stored["lora_alpha"]) == (2, 6)
    assert "`lora_rank`: 2" in (merged(b.run, tmp_path / "out") / "README.md").read_text()


def test_an_alpha_without_an_adapter_is_refused(options):
    with pytest.raises(OffleashError, match="--lora-alpha is for an adapter"):
        offleash.train("grpo", **options, lora_alpha=8, dry_run=True)


@pytest.fixture
def peaked(options, tmp_path):
    """Options for a run whose evaluations are best at step 2."""
    sign = tmp_path / "at the peak"

    def graded(completions, **_):
        return [1.0] * len(completions) if sign.exists() else tiny.ends_in_a_digit(completions)

    return options | {
        "verifier": graded,
        "callbacks": [lambda metrics: metrics["step"] == 2 and sign.touch()],
        "eval_callbacks": [lambda _: sign.unlink(missing_ok=True)],
        "metric_for_best_model": "pass@1",
        "eval_every": 1,
        "eval_samples": 8,
        "steps": 4,
    }


def lose(checkpoint, how):
    if how == "deleted":
        shutil.rmtree(checkpoint)
    else:
        (checkpoint / "weights.safetensors").write_bytes(b"\0" * 64)


@pytest.mark.parametrize("how", ["deleted", "damaged"])
def test_the_best_step_stays_the_model_when_its_checkpoint_is_lost(peaked, how):
    first = offleash.train("grpo", **peaked)
    kept = weights(first.model)
    for step in (0, 2):
        lose(first.run / f"checkpoints/step-{step:06d}", how)
    extended = offleash.train("grpo", **peaked | {"steps": 6})
    assert (first.kept_step, extended.kept_step, extended.steps) == (2, 2, 6)
    assert weights(extended.model) == kept and extended.audit.verdict == first.audit.verdict


def test_a_run_says_so_if_its_best_step_is_lost_for_good(peaked):
    def stop(metrics):
        if metrics["step"] == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        offleash.train("grpo", **peaked | {"callbacks": [*peaked["callbacks"], stop]})
    lose(peaked["out"] / "checkpoints/step-000002", "deleted")
    result = offleash.train("grpo", **peaked)
    assert result.kept_step != 2 and "Step 2 had the best pass@1" in result.summaries[0]
    assert "No step beat" not in result.summaries[0]


def test_an_extension_that_is_stopped_leaves_the_kept_step_and_the_verdict(peaked, tmp_path):
    first = offleash.train("grpo", **peaked)
    with pytest.raises(KeyboardInterrupt):
        offleash.train("grpo", **peaked | {"steps": 6, "eval_callbacks": [interrupt]})
    assert offleash.audit(first.run).pass_at_k == first.audit.pass_at_k
    assert "Steps: 2" in (merged(first.run, tmp_path / "out") / "README.md").read_text()
    assert offleash.train("grpo", **peaked).kept_step == 2


@pytest.mark.parametrize("how", ["deleted", "damaged"])
def test_step_0_is_the_starting_model_although_a_warm_start_is_the_reference(options, tmp_path, how):
    options |= {"data": tiny.HINTED["data"], "sft_steps": 1, "kl": 0.1, "eval_every": 2, "steps": 4}
    options |= {"metric_for_best_model": "pass@1"}
    unbroken = offleash.train("grpo", **options | {"out": tmp_path / "unbroken"}).run
    with pytest.raises(KeyboardInterrupt):
        offleash.train("grpo", **options, callbacks=[lambda row: row["step"] == 2 and interrupt(row)])
    lose(options["out"] / "checkpoints/step-000000", how)
    assert contents(offleash.train("grpo", **options).run) == contents(unbroken)


@pytest.mark.parametrize("finished", [True, False])
def test_a_copy_of_a_checkpoints_model_knows_what_it_was_trained_on(options, tmp_path, finished):
    run = offleash.train("grpo", **options)
    if not finished:
        shutil.rmtree(run.model)
    merged(run.run / "checkpoints/step-000003", tmp_path / "out")
    copy = shutil.copytree(run.run / "models/step-000003", tmp_path / "copy")
    asked = offleash.evaluate(model=copy, data=options["data"], max_new_tokens=2, out=tmp_path / "s.jsonl")
    trained = {row["id"] for row in tiny.rows(run.run / "rollouts.jsonl")}
    assert asked.problems == 20 - len(trained) and not trained & {row["id"] for row in tiny.rows(asked.out)}


def test_an_adapter_in_memory_that_could_not_be_saved_is_refused(options):
    def loaded():
        return transformers.AutoModelForCausalLM.from_pretrained(options["model"])

    config = peft.LoraConfig(r=2, target_modules=["q_proj"])
    by_transformers, merged_in = loaded(), peft.get_peft_model(loaded(), config)
    by_transformers.add_adapter(config)
    merged_in.merge_adapter()
    named = peft.get_peft_model(loaded(), config, adapter_name="sft")
    for model, remedy in (
        (by_transformers, "AutoPeftModel"),
        (merged_in, "unmerge_adapter"),
        (named, "'default'"),
    ):
        with pytest.raises(OffleashError, match=remedy):
            offleash.train("grpo", **options | {"model": model})
