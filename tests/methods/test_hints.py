"""Hinted runs are checked against their logs, and their gradient against the stock forward pass."""

import statistics
from collections import defaultdict
from itertools import groupby

import pytest
import tiny
import torch
from resuming import assert_resumes, kill_during
from transformers import AutoModelForCausalLM

import offleash
from offleash.methods.registry import RECIPES

HINTS = ["a", "a b", "a b c"]


@pytest.fixture
def options(options):
    return options | tiny.HINTED | {"lr": 1e-4}


def groups_in(run):
    rows = tiny.rows(run / "rollouts.jsonl")
    return [list(group) for _, group in groupby(rows, lambda row: row["key"].rpartition("-")[0])]


def solved(group):
    return any(row["correct"] for row in group)


def test_an_unsolved_problem_gets_the_shortest_hint_that_works(options):
    result = offleash.train("maxrl", **options | {"prompts_per_step": 6})
    tries, tokenizer = defaultdict(list), tiny.tokenizer()
    for group in groups_in(result.run):
        tries[group[0]["step"], group[0]["id"]].append(group)
    for groups in tries.values():
        assert [group[0].get("hint") for group in groups] == [None, *HINTS][: len(groups)]
        assert not any(map(solved, groups[:-1])) and (solved(groups[-1]) or len(groups) == 4)
        trained = [group for group in groups if group[0]["terms"]]
        assert trained == [groups[-1] if solved(groups[-1]) else groups[0]]
        for row in (row for group in groups[1:] for row in group):
            hint, own = row["turns"]
            assert tokenizer.decode(hint["ids"]) == row["hint"] and not hint["by_policy"]
            assert (
                row["completion"].startswith(row["hint"]) and row["prompt_ids"] == groups[0][0]["prompt_ids"]
            )
            assert row["tokens"] == len(own["ids"]) <= options["max_new_tokens"] - len(hint["ids"])
    assert len({len(groups) for groups in tries.values()}) > 2
    tokens = 0
    for metrics in result.metrics:
        own = [groups for (step, _), groups in tries.items() if step == metrics["step"]]
        plain = [row["correct"] for groups in own for row in groups[0]]
        hinted = [row["correct"] for groups in own for group in groups[1:] for row in group]
        tokens += sum(row["tokens"] for groups in own for group in groups for row in group)
        assert metrics["accuracy"] == metrics["reward"] == pytest.approx(statistics.fmean(plain))
        assert metrics["hints/accuracy"] == pytest.approx(statistics.fmean(hinted))
        assert metrics["hints/solved_without"] == sum(solved(groups[0]) for groups in own) / 6
        assert metrics["hints/solved_with"] == sum(solved(each[-1]) for each in own if each[1:]) / 6
        assert metrics["generated_tokens"] == tokens
    assert "Tokens of the shortest hint that worked" in (result.run / "report.html").read_text()


def test_no_evaluation_has_a_hint(options):
    """At a learning rate of 0, hints must leave every evaluation as it would be without them."""
    runs = [
        offleash.train("maxrl", **options | {"lr": 0, "hints": hints, "out": options["out"] / str(hints)}).run
        for hints in (True, False)
    ]
    hinted, plain = ([file.read_bytes() for file in sorted(run.glob("evals/*/*"))] for run in runs)
    assert hinted == plain and len(plain) == 2


def test_the_gradient_is_that_of_the_policys_own_tokens_after_the_hint(options, model_folder):
    result = offleash.train("dr-grpo", **options | {"steps": 1, "prompts_per_step": 8, "no_eval": True})
    model, loss, groups = AutoModelForCausalLM.from_pretrained(model_folder), 0, groups_in(result.run)
    assert any("hint" in group[0] and solved(group) for group in groups)
    for group in filter(solved, groups):
        mean = statistics.fmean(row["correct"] for row in group)
        for row in group:
            hint, own = row["turns"][0]["ids"] if "hint" in row else [], row["turns"][-1]["ids"]
            logprobs = tiny.ordinary_logprobs(model, row["prompt_ids"] + hint, own)
            assert logprobs.tolist() == pytest.approx(row["turns"][-1]["logprobs"], abs=1e-4)
            loss -= (row["correct"] - mean) * logprobs.sum() / (8 * 4 * options["max_new_tokens"])
    loss.backward()
    norm = torch.cat([each.flatten() for each in tiny.gradients(model).values()]).norm()
    assert result.metrics[0]["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


def test_a_hint_shrinks_as_the_problem_gets_solved(options):
    def ever_easier(completions, trainer_state):
        needed = ["a b c", "a b", "a", ""][trainer_state.global_step]
        return [float(text.startswith(needed) and len(text) > 5) for text in completions]

    changes = {"verifier": ever_easier, "prompts_per_step": 1}
    result = offleash.train("maxrl", **options | changes | {"steps": 4, "no_eval": True, "lr": 0})
    assert [row["hints/mean_length"] for row in result.metrics] == [5, 3, 1, None]


def test_a_hint_that_would_fill_the_length_limit_is_not_given(options):
    run = offleash.train("maxrl", **options | {"max_new_tokens": 5}).run
    assert {group[0].get("hint") for group in groups_in(run)} == {None, *HINTS[:2]}


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_takes_hints_or_says_why_not(options, recipe, model_folder):
    options |= {"steps": 4, "no_eval": True, **tiny.needs_of(recipe, model_folder)}
    if recipe in tiny.UNREWARDED:
        with pytest.raises(offleash.OffleashError, match=f"compare rewards, and {recipe} does not"):
            offleash.train(recipe, **options)
    else:
        rows = tiny.rows(offleash.train(recipe, **options).run / "rollouts.jsonl")
        assert any("hint" in row and row["terms"] for row in rows)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": [{"prompt": f"{n}+1", "answer": n + 1} for n in range(20)]}, "--demonstration-column"),
        ({"max_new_tokens": 1}, "within --max-new-tokens"),
        ({"env": f"{tiny.__file__}:Echo", "verifier": None, "max_new_tokens": 40}, "--sft-steps"),
    ],
)
def test_what_cannot_work_is_refused_with_the_remedy(options, changes, message):
    with pytest.raises(offleash.OffleashError, match=message):
        offleash.train("grpo", **options | changes, dry_run=True)


@pytest.mark.parametrize(("recipe", "adaptive"), [("maxrl", False), ("dapo", True)])
def test_a_killed_run_goes_on_as_an_unbroken_one(options, recipe, adaptive):
    options |= {"adaptive_sampling": adaptive, "steps": 4, "save_every": 2, "group_size": 2}
    kill_during(recipe, options, "offleash.training.loop:append_rows", 5)
    assert_resumes(options, recipe)
    assert any("hint" in group[0] and group[0]["step"] > 2 for group in groups_in(options["out"]))
