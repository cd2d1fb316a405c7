"""What users' functions log, and the KL penalty of their recipes."""

import json
import math
import sys
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

import offleash
from offleash import OffleashError
from offleash.engine.terms import ReferenceKL
from offleash.kit import Clipped, Stage, Term, advantages
from offleash.methods.registry import METRICS, AllSettings
from offleash.plan.recipes import stages_for
from offleash.training.kl_penalty import logged_another_penalty
from offleash.training.metrics import logged_metrics


def test_logged_metrics_are_means_of_a_steps_calls_and_overwrite_nothing(options):
    def noisy(completions, log_metric, trainer_state):
        log_metric("step", 99)
        log_metric("accuracy", 7)
        log_metric("kl/mine", 5)
        log_metric("nothing", math.nan)
        for value in (np.float32(1), torch.tensor(3.0), math.inf):
            log_metric("mine", value)
        if len(completions) != 12:
            log_metric("outside of steps", 1)
        return tiny.has_digit(completions)

    rows = offleash.train("grpo", **options | {"verifier": noisy, "eval_every": 1}).metrics
    assert [row["step"] for row in rows] == [1, 2, 3]
    for row in rows:
        assert row["accuracy"] <= 1 and "outside of steps" not in row
        assert (row["functions/noisy/step"], row["functions/noisy/accuracy"]) == (99, 7)
        assert (row["mine"], row["kl/mine"], row["nothing"]) == (2, 5, None)


def test_every_call_of_a_step_counts_and_every_column_is_protected(options):
    calls = []

    def counting(completions, log_metric, trainer_state):
        if len(completions) >= 12:  # Before the run, the function is tried on fewer.
            calls.append(len(calls))
            log_metric("call", calls[-1])
        return [0] * len(completions) if len(calls) == 1 else tiny.has_digit(completions)

    changes = {"verifier": counting, "steps": 1, "kl": 0.1, "no_eval": True}
    [row] = offleash.train("dapo", **options | changes).metrics
    assert len(calls) > 1 and row["call"] == np.mean(calls)
    groups = [(tiny.rollout(scores={"counting": 1, "overlong": 0}),)]
    renamed = logged_metrics([("f", {name: [1] for name in row})], groups, METRICS)
    assert renamed.keys() & row.keys() == {"call"}


def test_what_functions_report_besides_scores_stays_with_the_rollouts(options):
    def trl(completions, log_extra):
        log_extra("size", np.array([len(text) for text in completions]))
        log_extra("text", completions)
        return [0] * len(completions)

    def verl(solution_str):
        return {"score": tiny.has_digit([solution_str])[0], "pred": solution_str, "part": torch.tensor(0.5)}

    result = offleash.train("grpo", **options | {"verifier": verl, "reward": trl, "steps": 1})
    rows = tiny.rows(result.run / "rollouts.jsonl")
    for row in rows:
        text = row["completion"]
        assert row["extra"] == {"verl": {"pred": text, "part": 0.5}, "trl": {"size": len(text), "text": text}}
    assert {name: value for name, value in result.metrics[0].items() if name.startswith("extra/")} == {
        "extra/verl/part": 0.5,
        "extra/trl/size": pytest.approx(np.mean([len(row["completion"]) for row in rows])),
    }


def penalties(recipe):
    """Return the KL's weight on a token of each of two rollouts, over the step's denominator."""
    [stage] = stages_for(AllSettings(recipe=recipe, model="m", task="arithmetic", dry_run=True, kl=0.04))
    group = (tiny.rollout("a", ids=[6] * 256, reward=1), tiny.rollout("b", ids=[6] * 7, reward=0))
    terms = stage.objective([group])
    denominator = sum(term.size for term in terms)
    return [term.weight / denominator for term in terms if isinstance(term.loss, ReferenceKL)]


def copy_of(size, second_size=None):
    def objective(groups):
        terms = [
            Term(rollout, Clipped(0.2, 0.2), advantage, size(rollout))
            for rollout, advantage in advantages(groups, by_std=True)
        ]
        if second_size is None:
            return terms
        return terms + [replace(term, size=second_size * term.size) for term in terms]

    return lambda settings: Stage("mine", objective)


@pytest.mark.parametrize("second_size", [None, 0, 1])
@pytest.mark.parametrize(
    ("built_in", "size", "expected"),
    [
        ("grpo", lambda rollout: 1, [0.04 / 256 / 2, 0.04 / 7 / 2]),
        ("dapo", lambda rollout: rollout.length, [0.04 / 263] * 2),
        ("dr-grpo", lambda rollout: 256, [0.04 / 512] * 2),
    ],
)
def test_a_copy_of_a_recipe_has_its_kl_penalty_once(built_in, size, expected, second_size):
    assert penalties(copy_of(size, second_size)) == penalties(built_in) == expected


@pytest.mark.parametrize(("sizes", "differs"), [([8], False), ([8, 99], False), ([1], True), ([8, 0], True)])
def test_a_log_shows_whether_a_penalty_on_each_term_was_another(sizes, differs):
    terms = [{"loss": "Clipped", "weight": 1, "size": size} for size in sizes]
    terms += [{"loss": "ReferenceKL", "weight": 0.04, "size": 0}] * len(sizes)
    assert logged_another_penalty([{"tokens": 8, "terms": terms}], 0.04) == differs


class Leaving:
    def step(self, reply):
        sys.exit(0)


@pytest.mark.parametrize(
    ("recipe", "settings", "named"),
    [
        (lambda settings: sys.exit(0), {}, "The recipe"),
        (lambda settings: Stage("mine", lambda groups: sys.exit(0)), {}, "The objective of mine"),
        ("grpo", {"env": Leaving, "env_workers": 2, "max_new_tokens": 60}, "Leaving.step"),
    ],
)
def test_sys_exit_in_a_recipe_or_an_environment_is_an_error(options, recipe, settings, named):
    with pytest.raises(OffleashError, match=f"{named}.* tried to end the program"):
        offleash.train(recipe, **options | settings)


def test_a_dry_run_shows_the_formula_of_the_reward(options, cli):
    flags = ["--model", options["model"], "--data", options["data"], "--max-new-tokens", 6, "--dry-run"]
    flags += ["--reward", "length=0.5", "--reward", "overthinking=0.25"]
    formula = (
        "math × (1 - 0.25 × overthinking penalty) + 0.5 × length + overlong, "
        "where math is 1 if correct and -1 if not, and only a correct answer is scaled"
    )
    assert f"Reward: {formula}\n" in cli("train", "dapo", *flags)[1]
    assert json.loads(cli("train", "dapo", *flags, "--json")[1])["rewards"] == {"dapo": formula}
