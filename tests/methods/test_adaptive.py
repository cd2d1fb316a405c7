"""Adaptive sampling is checked against exact enumerations of all that a problem can draw, and against runs' logs."""

import math
import statistics
from collections import Counter, defaultdict
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from resuming import assert_resumes, kill_during

import offleash
from offleash.kit import Clipped, Stage, Term, advantages
from offleash.methods.adaptive import balanced_subset, top_up
from offleash.methods.registry import RECIPES, AllSettings
from offleash.plan.recipes import stages_for
from offleash.training.task import Task

# A policy of three replies, of which the first is right. Row i is the gradient of ln π(i) in the logits.
POLICY = np.array([0.15, 0.25, 0.6])
SCORES = np.eye(3) - POLICY
P = POLICY[0]
ADVANTAGES = {
    "dr-grpo": lambda right, mean, n: right - mean,
    "maxrl": lambda right, mean, n: (right - mean) / mean,
    "grpo": lambda right, mean, n: (right - mean) / (math.sqrt(mean * (1 - mean) * n / (n - 1)) + 1e-4),
}


def stage_of(recipe, **settings):
    settings |= {"recipe": recipe, "adaptive_sampling": True, "kl": 0, "max_new_tokens": 1}
    [stage] = stages_for(AllSettings.model_construct(**settings))
    return stage


def group_of(replies):
    return tuple(
        tiny.rollout(f"1-0-{place}", ids=(reply,), correct=reply == 0, reward=float(reply == 0))
        for place, reply in enumerate(replies)
    )


def gradient(terms):
    return sum(term.weight * SCORES[term.rollout.ids[0]] for term in terms) / sum(term.size for term in terms)


def endings(size, p):
    """Return the chance that a problem ends with n rollouts and c successes, from the binomial distribution."""
    ended, still_open = Counter(), {0: 1.0}
    for n in range(size, 5 * size, size):
        reached = Counter()
        for (before, chance), new in product(still_open.items(), range(size + 1)):
            reached[before + new] += chance * math.comb(size, new) * p**new * (1 - p) ** (size - new)
        still_open = {c: chance for c, chance in reached.items() if min(c, n - c) < 2 and n < 4 * size}
        ended.update({(n, c): chance for c, chance in reached.items() if c not in still_open})
    return ended


def weight_of(recipe, ended, p):
    """Return w, where the mean of A·∇ln π over ALL of a problem's rollouts has the expectation w·∇p."""
    advantage = ADVANTAGES[recipe]
    return sum(
        chance * (c / n * advantage(1, c / n, n) / p - (1 - c / n) * advantage(0, c / n, n) / (1 - p))
        for (n, c), chance in ended.items()
        if 0 < c < n
    )


@pytest.mark.parametrize("recipe", ADVANTAGES)
def test_the_subset_has_the_expected_gradient_of_all_rollouts(recipe):
    stage, expected = stage_of(recipe, group_size=2, adaptive_subset=3), np.zeros(3)
    for replies in product(range(3), repeat=8):
        every = group_of(replies)
        step = SimpleNamespace(extend=lambda groups, every=every: [every[: len(g) + 2] for g in groups])
        terms = stage.objective(top_up(step, [every[:2]]))
        assert sum(term.matters for term in terms) in (0, 3)
        assert sum(term.size for term in terms) == pytest.approx(2)
        expected += POLICY[list(replies)].prod() * gradient(terms)
    assert expected == pytest.approx(weight_of(recipe, endings(2, P), P) * P * SCORES[0], rel=1e-5)


@pytest.mark.parametrize("rounds", [1, 2, 3, 4])
def test_a_problem_weighs_the_same_however_many_rollouts_it_needed(rounds):
    terms = stage_of("maxrl", group_size=8).objective([group_of([0, 0, 1, 1, 1, 1, 1, 1] * rounds)])
    assert Counter(term.rollout.correct for term in terms if term.matters) == {True: 2, False: 2}
    assert gradient(terms) == pytest.approx(0.75 * (SCORES[0] - SCORES[1]))


def test_a_rare_success_still_weighs_most_under_maxrl():
    stage = stage_of("maxrl", group_size=8)
    groups = [[0] + [1] * 31, [0, 0] + [1] * 14, [0, 1] * 4, [0] * 31 + [1]]
    heaviest = [max(term.weight for term in stage.objective([group_of(each)])) for each in groups]
    assert heaviest == sorted(heaviest, reverse=True) and heaviest[0] == pytest.approx(8 * 31 / 32)


@pytest.mark.parametrize(
    ("successes", "failures", "drawn"), [(9, 7, (2, 2)), (1, 31, (1, 3)), (31, 1, (3, 1)), (0, 8, (0, 4))]
)
def test_the_subset_is_as_balanced_as_it_can_be_and_stands_for_all(successes, failures, drawn):
    group = group_of([0] * successes + [1] * failures)
    subset = balanced_subset(group, 4)
    kinds = [[subset[each.key] for each in group if each.key in subset and each.correct == k] for k in (1, 0)]
    assert tuple(map(len, kinds)) == drawn and list(map(sum, kinds)) == pytest.approx([successes, failures])


def test_a_weight_for_each_token_is_scaled_too():
    def own(settings):
        return Stage("own", lambda groups: [Term(each, Clipped(1, 1), (3.0,), 1) for each in groups[0]])

    terms = stage_of(own, group_size=4).objective([group_of([0] * 4 + [1] * 12)])
    assert sorted(term.weight for term in terms if term.matters) == [(1.5,), (1.5,), (4.5,), (4.5,)]


def first_is_a_letter(completions, log_metric):
    log_metric("called_with", len(completions))
    return [float(text[:1].islower()) for text in completions]


def groups_in(run):
    groups = defaultdict(list)
    for row in tiny.rows(run / "rollouts.jsonl"):
        groups[row["key"].rpartition("-")[0]].append(row)
    return list(groups.values())


def test_a_run_stops_by_the_rule_logs_everything_and_measures_the_first_round(options, monkeypatch):
    batches, generate = Counter(), Task.generate

    def counted(task, *arguments, **labels):
        batches[labels["policy_version"]] += 1
        return generate(task, *arguments, **labels)

    monkeypatch.setattr(Task, "generate", counted)
    options |= {"verifier": first_is_a_letter, "prompts_per_step": 8, "no_eval": True, "lr": 1e-4}
    result = offleash.train("dr-grpo", **options, adaptive_sampling=True)
    groups, tokens = groups_in(result.run), 0
    for group in groups:
        verdicts = [row["correct"] for row in group]
        enough = (n for n in (4, 8, 12) if 2 <= sum(verdicts[:n]) <= n - 2)
        assert [row["sample"] for row in group] == list(range(next(enough, 16)))
        assert sum(row["terms"][0]["weight"] != 0 for row in group) == (4 if len(set(verdicts)) > 1 else 0)
    assert len(set(map(len, groups))) > 2 and max(batches.values()) == 4
    for metrics in result.metrics:
        own = [group for group in groups if group[0]["step"] == metrics["step"]]
        tokens += sum(row["tokens"] for group in own for row in group)
        first = statistics.fmean(row["correct"] for group in own for row in group[:4])
        assert metrics["accuracy"] == metrics["reward"] == pytest.approx(first)
        assert metrics["generated_tokens"] == tokens and metrics["called_with"] == 32
        assert metrics["adaptive/group_size"] == statistics.fmean(map(len, own))


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_samples_adaptively_or_says_why_not(options, recipe, model_folder):
    rows = [{"prompt": f"{n}+1", "answer": str(n + 1), "completion": f"={n + 1}"} for n in range(20)]
    options |= {"data": rows, "steps": 4, "no_eval": True, "adaptive_sampling": True, "lr": 1e-4}
    options |= tiny.needs_of(recipe, model_folder)
    if recipe in tiny.UNREWARDED:
        with pytest.raises(offleash.OffleashError, match=f"compare rewards, and {recipe} does not"):
            offleash.train(recipe, **options)
    else:
        result = offleash.train(recipe, **options)
        assert max(map(len, groups_in(result.run))) > 4
        assert any(row["optimiser_steps"] for row in result.metrics)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"verifier": "none", "reward": "length"}, "needs to know what is correct"),
        ({"verifier_weight": 0, "reward": "length"}, "only measures"),
        ({"adaptive_sampling": False, "adaptive_subset": 8}, "is for --adaptive-sampling"),
    ],
)
def test_what_cannot_work_is_refused(options, changes, message):
    with pytest.raises(offleash.OffleashError, match=message):
        offleash.train("grpo", **options | {"adaptive_sampling": True} | changes)


def reinforce(settings):
    def objective(groups):
        pairs = advantages(groups, by_std=False)
        return [Term(rollout, Clipped(0.2, 0.2), advantage, rollout.length) for rollout, advantage in pairs]

    return Stage("reinforce", objective)


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("dapo", {}),
        (f"{__file__}:reinforce", {"kl": 0.1}),
        ("grpo", {"env": f"{tiny.__file__}:Echo", "verifier": None, "max_new_tokens": 40}),
    ],
)
def test_a_killed_run_goes_on_as_an_unbroken_one(options, recipe, changes):
    options |= {"adaptive_sampling": True, "steps": 4, "save_every": 2, "lr": 1e-4} | changes
    kill_during(recipe, options, "offleash.training.loop:append_rows", 5)
    assert_resumes(options, recipe)
    assert max(map(len, groups_in(options["out"]))) > 4
