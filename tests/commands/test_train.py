import json
import statistics
from pathlib import Path

import datasets
import peft
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import offleash
from offleash import OffleashError
from offleash.methods.registry import RECIPES


def logged(result):
    return tiny.rows(result.run / "rollouts.jsonl")


@pytest.fixture(scope="module")
def finishing_model(tmp_path_factory):
    """A third of its tokens end a reply. ExpDis learns nothing from the replies that the limit cuts off."""
    return tiny.save(tmp_path_factory.mktemp("finishing"), eos_token_id=[tiny.END, *range(70, 102)])


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name not in tiny.UNREWARDED])
def test_each_recipe_learns_from_reward(options, finishing_model, recipe):
    options["model"] = finishing_model
    options["reward"] = [
        (lambda completions: tiny.has_digit(completions), 2)
    ]  # It outweighs a length penalty.
    result = offleash.train(
        recipe,
        **options | {"steps": 15, "group_size": 8, "max_new_tokens": 3, "eval_samples": 50, "minibatches": 2},
        **(
            {"discriminator": "policy", "demonstrations": [{"demonstration": "=7"}]}
            if recipe == "varl"
            else {}
        ),
    )
    before, *_, after = (tally.pass_at_k[1] for tally in result.evaluations["held-out"].values())
    assert before < 0.5 < 0.8 < after


def test_sft_learns_its_demonstrations_and_to_stop_though_the_stop_token_is_also_padding(options, tmp_path):
    model = tiny.save(tmp_path / "base", template=None)
    data = [{"prompt": f"Q{n}", "completion": "It is 7", "answer": "7"} for n in range(20)]
    changes = {
        "model": model,
        "data": data,
        "verifier": None,
        "steps": 30,
        "max_new_tokens": 20,
        "eval_temperature": 0,
    }
    result = offleash.train("sft", **options | changes)
    assert {
        (row["completion"], row["truncated"])
        for row in tiny.rows(result.run / "evals/held-out/step-000030.jsonl")
    } == {("It is 7", False)}


def test_the_log_holds_every_rollout_and_the_metrics_follow_from_it(options):
    result = offleash.train("dapo", **options | {"temperature": 0.6})
    rows, model = logged(result), tiny.model()
    assert len({row["key"] for row in rows}) == len(rows) <= round(result.metrics[-1]["epoch"] * 18) * 4
    for metrics in result.metrics:
        of_step = [row for row in rows if row["step"] == metrics["step"]]
        assert sum(bool(row["terms"]) for row in of_step) >= 12
        assert metrics["reward"] == pytest.approx(statistics.mean(row["reward"] for row in of_step))
        assert metrics["accuracy"] == pytest.approx(statistics.mean(row["correct"] for row in of_step))
        assert (
            metrics["sampling/sampling_logp_difference/max"] < 1e-4
        )  # So the first ratio is 1, on fresh weights.
    for row in rows[:12]:
        [turn] = row["turns"]
        assert turn["logprobs"] == pytest.approx(
            tiny.ordinary_logprobs(model, row["prompt_ids"], turn["ids"], 0.6).tolist(), abs=1e-4
        )


def test_no_two_rollouts_share_a_random_stream(options):
    result = offleash.train(
        "grpo", **options | {"data": [{"prompt": "Q"}], "no_eval": True, "lr": 0, "max_new_tokens": 12}
    )
    long_ones = [row["completion"] for row in logged(result) if row["tokens"] > 4]
    assert len(set(long_ones)) == len(long_ones) > 25


def test_each_epoch_draws_every_problem_once_and_never_a_held_out_one(options):
    data = [{"prompt": f"Q{n % 20}" + " " * (n // 20), "answer": "1"} for n in range(100)]
    result = offleash.train(
        "grpo", **options | {"data": data, "steps": 4, "prompts_per_step": 9, "eval_every": 3}
    )
    held_out = {row["id"] for row in tiny.rows(result.run / "evals/held-out/step-000000.jsonl")}
    drawn = [row["id"] for row in logged(result) if row["sample"] == 0]
    assert len(held_out) == 2 and len(set(drawn) - held_out) == 18
    assert sorted(drawn[:18]) == sorted(drawn[18:]) and drawn[:18] != drawn[18:]
    assert list(result.evaluations["held-out"]) == [0, 3, 4]


def test_named_sets_have_their_own_settings_and_are_not_trained_on(options, tmp_path):
    overlap = tiny.write_rows(
        tmp_path / "overlap.jsonl", [{"question": f"{n}+1", "gold": "1", "level": n} for n in range(15)]
    )
    config = tmp_path / "run.toml"
    config.write_text(
        f'steps = 50\neval-top-k = 7\n[[eval_data]]\ndata = "{overlap}"\nlimit = 3\nsamples = 5\ntemperature = 0.5\n'
        '[[eval_data]]\ntask = "countdown"\nlimit = 2\nverifier = "countdown"\n'
    )
    result = offleash.train("grpo", config=config, **options)
    assert {name: tallies[3].samples for name, tallies in result.evaluations.items()} == {
        "overlap": 15,
        "countdown": 4,
    }
    row = tiny.rows(result.run / "evals/overlap/step-000003.jsonl")[-1]
    assert (row["temperature"], row["top_k"], row["level"]) == (0.5, 7, 2)
    assert {row["prompt"] for row in logged(result)} == {f"{n}+1" for n in range(15, 20)}


def test_the_saved_model_loads_by_itself_and_is_the_trained_one(options):
    first = offleash.train("grpo", **options)
    model = AutoModelForCausalLM.from_pretrained(first.model)
    assert AutoTokenizer.from_pretrained(first.model).chat_template == tiny.TEMPLATE
    row = logged(offleash.train("grpo", **options | {"steps": 4}))[-1]
    assert row["turns"][0]["logprobs"] == pytest.approx(
        tiny.ordinary_logprobs(model, row["prompt_ids"], row["turns"][0]["ids"]).tolist(), abs=1e-4
    )


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_lora_leaves_the_base_alone_and_a_trained_adapter_is_its_own_reference(
    options, tmp_path, architecture
):
    options |= {"model": tiny.save(tmp_path / "base", architecture), "activation_checkpointing": True}
    first = offleash.train("grpo", **options, lora_rank=2)
    assert first.metrics[0]["kl"] == pytest.approx(0, abs=1e-9) and first.metrics[-1]["kl"] > 1e-4
    second = offleash.train("grpo", **options | {"model": first.run, "out": tmp_path / "second"})
    assert second.metrics[0]["kl"] == pytest.approx(0, abs=1e-9) and second.metrics[-1]["kl"] > 1e-4
    adapted, row = peft.AutoPeftModelForCausalLM.from_pretrained(first.model), logged(second)[0]
    assert row["turns"][0]["logprobs"] == pytest.approx(
        tiny.ordinary_logprobs(adapted, row["prompt_ids"], row["turns"][0]["ids"]).tolist(), abs=1e-4
    )


def test_in_a_notebook_with_a_bfloat16_model_a_dataset_a_function_and_a_callback(options, capsys):
    model, seen = tiny.model().to(torch.bfloat16), []
    data = datasets.Dataset.from_list([{"prompt": f"Q{n}"} for n in range(10)])
    changes = {"model": model, "data": data, "verifier": None, "lr": 1e-6}
    result = offleash.train(
        "grpo",
        **options | changes,
        tokenizer=tiny.tokenizer(),
        reward=tiny.has_digit,
        callbacks=[seen.append],
    )
    assert seen == result.metrics and result.metrics[0]["accuracy"] is None
    assert "correctness is unknown" in capsys.readouterr().err
    assert result.evaluations["held-out"][3].mean_reward is not None
    torch.testing.assert_close(
        model.state_dict(), tiny.model().to(torch.bfloat16).state_dict(), atol=0, rtol=0
    )
    moved = AutoModelForCausalLM.from_pretrained(result.model).model.norm.weight - model.model.norm.weight
    assert 0 < moved.abs().max() < 1e-5  # In bfloat16 this would have been rounded away.


def test_the_plain_path_trains_and_says_so(options, tmp_path, capsys):
    result = offleash.train("grpo", **options | {"model": tiny.save(tmp_path / "base", "mamba")})
    assert "plain path" in capsys.readouterr().err
    assert result.metrics[-1]["kl"] > 0 and result.metrics[-1]["sampling/sampling_logp_difference/max"] < 1e-3
    assert json.loads((result.run / "config.json").read_text())["model"]["fast_path"] is False


def test_a_step_without_signal_says_why(options, capsys):
    result = offleash.train("dr-grpo", **options | {"verifier": "math", "steps": 1})
    assert (result.metrics[0]["frac_reward_zero_std"], result.metrics[0]["optimiser_steps"]) == (1, 0)
    assert "Raise --max-new-tokens" in capsys.readouterr().err


def test_the_revision_of_a_hub_model_is_recorded(options, tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository, commit = tmp_path / "hub/models--org--tiny", "a" * 40
    tiny.save(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    result = offleash.train("grpo", **options | {"model": "org/tiny"})
    assert json.loads((result.run / "config.json").read_text())["model"]["revision"] == commit


def test_metrics_reach_tensorboard_and_wandb(options, tmp_path, monkeypatch):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))
    sent, log = [], wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda run, values: sent.append(values) or log(run, values))
    result = offleash.train("grpo", **options, log_to=["tensorboard", "wandb"])
    wandb.teardown()
    events, rewards = (
        EventAccumulator(str(result.run / "tensorboard")).Reload(),
        [row["reward"] for row in result.metrics],
    )
    assert [event.value for event in events.Scalars("reward")] == pytest.approx(rewards)
    assert [event.step for event in events.Scalars("eval/held-out/pass@1")] == [0, 3]
    assert [values["reward"] for values in sent if "reward" in values] == rewards
    assert list(result.run.glob("wandb/offline-run-*/*.wandb"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"temperature": 0}, "--temperature cannot be 0"),
        ({"top_p": 0.9}, "top_p is not a setting"),
        ({"group_size": 1}, "--group-size of 2"),
        ({"task": "arithmetic"}, "either --task or --data"),
        ({"model": "no/such-model"}, "Cannot load the model no/such-model"),
        ({"model": "/no/such/folder"}, "Cannot load the model /no/such/folder"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
        ({"data": "absent.jsonl"}, "Cannot read absent.jsonl"),
        ({"data": [{"prompt": "Q"}], "verifier": None}, "usable gold.*--answer-column"),
        (
            {"data": [{"prompt": "Q" * 3000}], "no_eval": True},
            "row 1: a prompt of 3,006 tokens.*--max-prompt-tokens 2042",
        ),
        ({"eval_limit": 20}, "leaves none to train on"),
        ({"reward": lambda completions: [1]}, "returned 1 scores for 2"),
        ({"reward": tiny.has_digit}, "Two rewards are called has_digit"),
        ({"verifier": "maths!"}, "no verifier called"),
    ],
)
def test_mistakes_are_named_before_the_model_loads(options, monkeypatch, changes, message):
    monkeypatch.delattr("offleash.loading.engines.load_model")
    with pytest.raises(OffleashError, match=message):
        offleash.train("grpo", **options | changes)
    assert not Path(options["out"]).exists()
