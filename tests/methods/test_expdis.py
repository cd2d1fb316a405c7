"""ExpDis's stages, against the paper's algorithm."""

import json
import random
import signal
from collections import defaultdict
from itertools import groupby
from pathlib import Path

import pytest
import tiny
import torch
from resuming import assert_resumes, checkpoint_steps, contents, kill_during, on_call
from safetensors.torch import load_file

import offleash
from offleash import OffleashError
from offleash.engine.learner import Learner
from offleash.methods.registry import AllSettings
from offleash.plan.defaults import with_defaults
from offleash.plan.recipes import stages_for
from offleash.records.run import RunFolder
from offleash.settings import read_settings, read_toml
from offleash.training import loop, optimising

CONFIGS = Path(__file__).parents[2] / "configs"
# Two rounds of: two explorers with two steps each, two epochs, and two steps for the student.
STAGES = [f"{name} {n}{part}" for n in (1, 2) for name, part in
          (("explorer", ".1"), ("explorer", ".2"), ("fine-tuning", ""), ("student", ""))]  # fmt: skip


@pytest.fixture
def options(options):
    return options | {
        "steps": 16,
        "rounds": 2,
        "explorers": 2,
        "lr": 2e-3,
        "finetune_batch": 2,
        "quiet": True,
    }


def layout(**options):
    stages = stages_for(
        read_settings(AllSettings, options.pop("config", None), options | {"out": "o", "recipe": "expdis"})
    )
    weights = [reward.weight for stage in stages for reward in stage.rewards if reward.name == "novelty"]
    return [stage.steps for stage in stages], weights


def test_the_papers_config_gives_the_papers_allocation():
    steps, weights = layout(config=CONFIGS / "expdis-paper.toml")
    assert steps == [17, 17, 16, 2, 25] * 4
    assert weights == [weight for weight in (0.75, 0.5, 0.35, 0.25) for _ in range(3)]
    assert layout(model="m", task="t", steps=302, rounds=1, explorers=1) == ([200, 2, 100], [0.5])


def test_the_papers_two_configs_differ_only_in_the_method():
    ours, baseline = (read_toml(CONFIGS / f"expdis-paper{part}.toml") for part in ("", "-baseline"))
    assert {name for name in baseline if baseline[name] != ours[name]} == {"steps", "lr"}
    assert baseline["lr"] == pytest.approx(ours["lr"] * ours["explorer_lr_factor"])
    assert stages_for(read_settings(AllSettings, None, baseline | {"out": "o", "recipe": "expdis-dapo"}))


def test_the_baselines_gradient_has_no_std_a_constant_denominator_and_no_truncated_rollout():
    given = {"recipe": "expdis-dapo", "model": "m", "task": "t", "out": "o", "max_new_tokens": 10}
    [stage], model = stages_for(read_settings(AllSettings, None, given)), tiny.model()
    generator = random.Random(0)
    group = [
        tiny.rollout(str(length), ids=tiny.words(length, generator), stop=stop, reward=reward)
        for length, stop, reward in ((3, "end", 1.0), (5, "end", -1.0), (10, "length", -2.0))
    ]
    assert [each.truncated for each in group] == [False, False, True]
    learner = Learner(tiny.policy())
    learner.accumulate(stage.objective([tuple(group)]))
    first, second = (tiny.ordinary_logprobs(model, each.prompt_ids, each.ids).sum() for each in group[:2])
    mean = -2 / 3
    (-((1 - mean) * first + (-1 - mean) * second) / (3 * 10)).backward()
    torch.testing.assert_close(
        tiny.gradients(learner.policy.model), tiny.gradients(model), atol=1e-5, rtol=1e-3
    )


def test_the_baseline_is_an_explorer_without_novelty_and_has_the_papers_optimiser(options, tmp_path):
    shared = {
        name: options[name] for name in options.keys() - {"rounds", "explorers", "finetune_batch", "lr"}
    }
    baseline = offleash.train("expdis-dapo", **shared | {"steps": 3})
    lone = {"rounds": 1, "explorers": 1, "novelty_weight": 0, "steps": 8, "out": tmp_path / "explorer"}
    explorer = offleash.train("expdis", **shared | lone)
    for name in ("learning_rate", "loss", "grad_norm", "reward"):
        first, second = ([row[name] for row in run.metrics[:3]] for run in (baseline, explorer))
        assert first == pytest.approx(second)
    assert baseline.metrics[0]["learning_rate"] == 5e-6
    assert [RunFolder(run.run).config().settings["adam_beta2"] for run in (baseline, explorer)] == [0.95] * 2
    [tuned] = [row for row in explorer.metrics if "pool/kept" in row]
    assert tuned["optimiser_steps"] == tuned["pool/kept"] > 1


def test_other_recipes_keep_their_own_batch_and_beta2():
    swift = with_defaults(AllSettings(recipe="swift", model="m", data="d", out="o"), None, None)
    assert (swift.finetune_batch, swift.adam_beta2) == (8, 0.999)


def test_a_run_from_before_the_present_novelty_is_not_resumed(options):
    run = RunFolder(offleash.train("expdis", **options).run)
    config = run.config().model_dump()
    config["changes"].remove("novelty 1")
    run.config_file.write_text(json.dumps(config))
    with pytest.raises(OffleashError, match="novelty now leaves out"):
        offleash.train("expdis", **options | {"steps": 17})


@pytest.mark.parametrize("share", [0.01, 2 / 3, 0.99, 1])
def test_any_number_of_steps_is_spent_in_full(share):
    for total in range(4, 60):
        steps, _ = layout(model="m", task="t", steps=total, explorer_share=share)
        assert sum(steps) == total
        assert min(steps) > 0


def test_a_run_follows_the_algorithm(options):
    run = offleash.train("expdis", **options)
    assert [row["stage"] for row in run.metrics] == [stage for stage in STAGES for _ in range(2)]
    assert [row["learning_rate"] for row in run.metrics[:8]] == pytest.approx([1e-2] * 6 + [2e-3] * 2)
    assert list(run.evaluations["held-out"]) == [0, 8, 16]
    rows = tiny.rows(run.run / "rollouts.jsonl")
    by_key = {row["key"]: row for row in rows}
    assert len(by_key) == len(rows)
    assert not {row["id"] for row in rows if row["step"] <= 8} & {
        row["id"] for row in rows if row["step"] > 8
    }

    for row in rows:
        novelty = row["scores"].get("novelty")
        assert (novelty is not None) == (row["role"] == "explorer") == row["stage"].startswith("explorer")
        assert bool(novelty) == (row["role"] == "explorer" and row["correct"])
        if row["role"] != "demonstration":
            weight = 0.75 if row["step"] <= 8 else 0.25
            parts = row["scores"]["has_digit"] + row["scores"]["overlong"] + weight * (novelty or 0)
            assert row["reward"] == pytest.approx(parts)
        if row["truncated"]:
            assert not any(term["weight"] for term in row["terms"])

    for first in (5, 13):
        pool = [row for row in rows if first - 4 <= row["step"] < first and row["terms"]]
        lengths = defaultdict(list)
        for row in pool:
            if row["correct"] and not row["truncated"]:
                lengths[row["id"]].append(row["tokens"])
        assert lengths
        for epoch in (first, first + 1):
            copies = [row for row in rows if row["step"] == epoch]
            assert sorted((row["id"], row["tokens"]) for row in copies) == sorted(
                (name, min(each)) for name, each in lengths.items()
            )
            assert all(by_key[row["copy_of"]] in pool for row in copies)
            assert all(by_key[row["copy_of"]]["turns"] == row["turns"] for row in copies)
        assert (run.metrics[first - 1]["pool/size"], run.metrics[first - 1]["pool/kept"]) == (
            len(pool),
            len(lengths),
        )
        assert run.metrics[first]["generated_tokens"] == run.metrics[first - 2]["generated_tokens"]
    assert "dropped: unfinished" in run.report.read_text()
    assert all(("novelty/length_correlation" in row) == (row["role"] == "explorer") for row in run.metrics)
    assert "Correlation with 1/length" in run.report.read_text()


@pytest.fixture(autouse=True)
def finishing_model(options, tmp_path_factory):
    """A random model seldom stops by itself, and the filter keeps only what does."""
    model, folder = tiny.model(), tmp_path_factory.mktemp("finishing")
    model.generation_config.eos_token_id = [tiny.END, *range(70, 100)]
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    options["model"] = folder


def test_each_stage_starts_from_the_student_with_a_fresh_optimiser_in_the_one_model(options, monkeypatch):
    starts, learners, original = [], set(), optimising.optimise

    def watched(learner, *arguments):
        learners.add(id(learner.policy.model))
        weights = {name: weight.detach().clone() for name, weight in learner.trained.items()}
        starts.append((weights, len(learner.optimiser.state)))
        return original(learner, *arguments)

    monkeypatch.setattr(optimising, "optimise", watched)
    run = offleash.train("expdis", **options, keep_checkpoints=0).run
    assert len(learners) == 1
    for step, origin in {1: 0, 3: 0, 5: 0, 7: 6, 9: 8, 11: 8, 13: 8, 15: 14}.items():
        weights, moments = starts[step - 1]
        torch.testing.assert_close(
            weights, load_file(run / f"checkpoints/step-{origin:06d}/weights.safetensors"), atol=0, rtol=0
        )
        assert moments == 0 < starts[step][1]


def test_the_student_learns_only_from_text(options):
    """With nothing to fine-tune on and no RL of its own, it ends as it began, however far the explorers went."""
    run = offleash.train(
        "expdis", **options, explorer_share=1, filter_rule=lambda completions: [0] * len(completions)
    )
    assert any(row["optimiser_steps"] for row in run.metrics)
    files = (folder / "model.safetensors" for folder in (run.model, options["model"]))
    torch.testing.assert_close(*map(load_file, files), atol=0, rtol=0)


def test_without_its_filter_it_imitates_wrong_answers_too(options):
    run = offleash.train("expdis", **options, no_filter=True, finetune_limit=20).run
    copies = [row for row in tiny.rows(run / "rollouts.jsonl") if row["step"] == 5]
    assert len(copies) == 20
    assert {row["correct"] for row in copies} == {True, False}


def test_a_group_of_correct_answers_trains_an_explorer_and_not_the_student(options):
    run = offleash.train(
        "expdis", **options | {"verifier": lambda completions: [1] * len(completions), "max_new_tokens": 200}
    )
    stepped = {
        role: [row["optimiser_steps"] for row in rows]
        for role, rows in groupby(run.metrics[:8], lambda row: row["stage"])
    }
    assert (stepped["explorer 1.1"], stepped["student 1"]) == ([1, 1], [0, 0])


@pytest.mark.parametrize("kind", ["rnd", "knn", "elliptical"])
def test_dapo_with_novelty_is_a_config_and_resumes(options, kind):
    options = {name: options[name] for name in options.keys() - {"rounds", "explorers", "finetune_batch"}}
    options |= {"steps": 4, "reward": f"novelty:{kind}=0.5"}
    offleash.train("dapo", **options | {"steps": 2})
    options["eval_every"] = 2
    assert_resumes(options)
    assert all(row["rewards/novelty/mean"] > 0 for row in tiny.rows(options["out"] / "metrics.jsonl")[1:])
    assert "novelty" not in (options["out"] / "evals/held-out/step-000004.jsonl").read_text()


@pytest.mark.parametrize("more", [{}, {"lora_rank": 2, "kl": 0.1, "novelty": "knn", "schedule": "cosine"}])
def test_a_run_stopped_after_every_single_step_resumes_to_the_same_weights(options, more):
    def stop(metrics):
        raise KeyboardInterrupt

    options |= more | {"keep_checkpoints": 1}
    for step in range(1, 17):
        with pytest.raises(KeyboardInterrupt):
            offleash.train("expdis", **options, callbacks=[stop])
        pinned = [0] if step < 5 else [8] if 8 < step < 13 else []
        assert checkpoint_steps(options) == [*pinned, step]
    assert_resumes(options, "expdis")


def test_a_signal_while_a_new_stage_samples_leaves_the_last_ones_checkpoint(options):
    with (
        on_call(loop, "LoopStep", 3, lambda: signal.raise_signal(signal.SIGINT)),
        pytest.raises(KeyboardInterrupt),
    ):
        offleash.train("expdis", **options)
    assert checkpoint_steps(options) == [0, 2]
    assert_resumes(options, "expdis")


@pytest.mark.slow
def test_kill_9_in_every_kind_of_stage(options):
    options |= {"save_every": 1}
    for step in (2, 3, 6, 8, 11):
        # Each step logs its rollouts, and then its metrics.
        call = 2 * (step - max(checkpoint_steps(options), default=0)) - 1
        kill_during("expdis", options, "offleash.training.loop:append_rows", call)
    assert checkpoint_steps(options)[-1] == 10
    assert_resumes(options, "expdis")


def test_more_steps_go_to_the_last_stage_and_fewer_are_refused(options):
    with (
        on_call(Learner, "step", 2, lambda: signal.raise_signal(signal.SIGINT)),
        pytest.raises(KeyboardInterrupt),
    ):
        offleash.train("expdis", **options)
    with pytest.raises(OffleashError, match="laid over 16 steps"):
        offleash.train("expdis", **options | {"steps": 12})
    before = contents(offleash.train("expdis", **options).run)[0]
    after = contents(offleash.train("expdis", **options | {"steps": 30}).run)[0]
    assert after[:16] == before
    assert [row["stage"] for row in after[16:]] == ["student 2"] * 14


def test_the_starting_weights_that_a_later_stage_needs_are_written_again_if_they_are_gone(options):
    with (
        on_call(loop, "LoopStep", 4, lambda: signal.raise_signal(signal.SIGINT)),
        pytest.raises(KeyboardInterrupt),
    ):
        offleash.train("expdis", **options)
    (options["out"] / "checkpoints/step-000000").rename(options["out"] / "elsewhere")
    assert_resumes(options, "expdis")


@pytest.mark.parametrize(
    ("recipe", "changes", "message"),
    [
        ("expdis", {"steps": 9}, "--steps 10 or more"),
        ("expdis", {"novelty_weight": [1, 2, 3]}, "3 values for --rounds 2"),
        ("expdis", {"novelty": "count"}, "--novelty cannot be 'count'"),
        ("expdis", {"reward": "novelty"}, "two rewards called novelty"),
        ("expdis", {"reward": "novelty:count"}, "novelty:rnd, novelty:knn"),
        ("expdis", {"rounds": 19, "steps": 500}, "problems of its own"),
        ("expdis", {"filter_rule": lambda completions: [1]}, "returned 1 scores for 2"),
        ("expdis", {"verifier": "none", "reward": tiny.has_digit}, "Only correct answers earn novelty"),
        ("dapo", {}, "is for expdis, swift, not dapo"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(options, recipe, changes, message):
    with pytest.raises(OffleashError, match=message):
        offleash.train(recipe, **options | changes)
    assert not options["out"].exists()
