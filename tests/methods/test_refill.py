"""The refill's draws are checked against the binomial distribution, and against what whole runs log."""

import random
from collections import Counter
from itertools import groupby
from types import SimpleNamespace

import pytest
import tiny
from resuming import assert_resumes, kill_during
from scipy import stats

import offleash
from offleash.methods.refill import problems_for, with_refill
from offleash.training.stage import Stage


def simulate(shares, groups, problems=10_000):
    """Return each step's draws and the number of groups that it kept. A group is the fact of whether it is useful."""
    chance, collect = random.Random(0), with_refill(Stage("", list), bool, groups).collect
    step = SimpleNamespace(carried={}, next_draw=groups, next_problems=range, progress=tiny.Quiet())
    step.task, steps = SimpleNamespace(problems=range(problems)), []
    for share in shares:
        draws, announced = [], step.next_draw

        def sample(drawn, share=share, draws=draws):
            draws.append([chance.random() < share for _ in drawn])
            return draws[-1]

        step.sample = sample
        kept = len(collect(step))
        assert kept == sum(map(sum, draws)) and len(draws[0]) == announced
        steps.append((list(map(len, draws)), kept))
    return steps, step.progress


@pytest.mark.parametrize("groups", [1, 4, 16, 512])
@pytest.mark.parametrize("share", [0.15, 0.5, 0.8, 0.97])
def test_a_draw_usually_fills_the_step_and_is_hardly_larger_than_that_takes(groups, share):
    size = problems_for(groups, share)
    assert stats.binom.sf(groups - 1, size, share) > 0.75
    assert stats.binom.sf(groups - 1, size - 1, share) < 0.85


def test_the_first_draw_follows_a_share_that_changes():
    steps, notes = simulate([0.25] * 200 + [0.8] * 200, groups=16)
    for settled in (steps[10:200], steps[210:]):
        assert sum(len(draws) for draws, _ in settled) / len(settled) < 1.35
        assert sum(kept for _, kept in settled) / len(settled) < 16 * 1.25
    assert min(kept for _, kept in steps) == 16 and not notes


def test_nothing_is_overdrawn_where_all_groups_are_useful():
    assert simulate([1] * 3, groups=8)[0] == [([8], 8)] * 3


def test_a_step_gives_up_after_ten_problems_for_each_group_and_says_so():
    steps, notes = simulate([0] * 3, groups=4)
    assert [sum(draws) for draws, _ in steps] == [40] * 3 and steps[-1] == ([40], 0) and len(notes) == 3


def test_the_margin_is_no_reason_to_draw_a_problem_twice():
    steps, _ = simulate([0.5] * 50, groups=8, problems=16)
    assert max(draws[0] for draws, _ in steps) == 16


def seldom(completions):
    return [float(text[:1].isdigit()) for text in completions]


@pytest.mark.parametrize("problems", [2, 7])
def test_a_step_repeats_no_problem_before_it_has_had_them_all(options, problems):
    options |= {"data": [{"prompt": f"{n}+1"} for n in range(problems)], "no_eval": True, "steps": 8, "lr": 0}
    rows = tiny.rows(offleash.train("dapo", **options | {"verifier": seldom}).run / "rollouts.jsonl")
    for _, of_step in groupby(rows, lambda row: row["step"]):
        groups = list(zip(*[iter(list(of_step))] * 4, strict=True))
        counts = Counter(group[0]["id"] for group in groups)
        assert len(counts) == min(problems, len(groups)) and max(counts.values()) - min(counts.values()) <= 1
        for group in groups:
            assert all(bool(row["terms"]) == (len({each["correct"] for each in group}) > 1) for row in group)


def test_a_killed_run_draws_as_an_unbroken_one(options):
    options |= {"group_size": 2, "steps": 6, "save_every": 3, "lr": 1e-4}
    kill_during("dapo", options, "offleash.training.loop:append_rows", 9)
    assert_resumes(options)
