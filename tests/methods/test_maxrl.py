"""MaxRL's advantages against its paper's formula, and its expected gradient against an exact enumeration."""

import itertools
import math

import pytest
import tiny
import torch

import offleash
from offleash.methods.registry import AllSettings
from offleash.plan.recipes import stages_for


def weights(*outcomes, **changes):
    """Each outcome is (correct, reward, text)."""
    [stage] = stages_for(AllSettings(recipe="maxrl", model="m", task="t", out="o", **changes))
    group = tuple(
        tiny.rollout(str(index), text=text, correct=correct, reward=reward)
        for index, (correct, reward, text) in enumerate(outcomes)
    )
    return [term.weight for term in stage.objective([group])]


def binary(*texts, right="abc"):
    return [(text.strip() in right, float(text.strip() in right), text) for text in texts]


@pytest.mark.parametrize("size", [2, 3, 7, 32])
def test_the_advantage_is_the_papers(size):
    for successes in range(size + 1):
        rewards, rate = [1] * successes + [0] * (size - successes), successes / size
        expected = [(reward - rate) / rate if rate else 0 for reward in rewards]
        found = weights(*binary(*"a" * successes, *"x" * (size - successes)))
        assert found == pytest.approx(expected) and (0 < successes < size) == any(found)


@pytest.mark.parametrize("size", [2, 3, 5])
def test_the_expected_gradient_is_that_of_the_truncated_log_likelihood(size):
    """ln p = −Σ (1 − p)^k / k. Groups of n give its first n − 1 terms, since a group with no success is left out."""
    logits = torch.tensor([-1.0, 0.3, 0.9, 0.0], dtype=torch.float64, requires_grad=True)
    chances = logits.softmax(0)
    surrogate = 0
    for drawn in itertools.product(range(4), repeat=size):
        found = weights(*binary(*("abxy"[index] for index in drawn)))
        chance = math.prod(chances[index].item() for index in drawn)
        surrogate += (
            chance * sum(w * chances[index].log() for w, index in zip(found, drawn, strict=True)) / size
        )
    truth = -sum((1 - chances[:2].sum()) ** k / k for k in range(1, size))
    ours, expected = (torch.autograd.grad(each, logits, retain_graph=True) for each in (surrogate, truth))
    torch.testing.assert_close(ours, expected)


def test_another_reward_is_centred_and_not_divided():
    penalties = [-0.1, -0.4, -0.2, -0.3]
    outcomes = [(index == 0, (index == 0) + penalty, "") for index, penalty in enumerate(penalties)]
    assert weights(*outcomes) == pytest.approx([3 + 0.15, -1 - 0.15, -1 + 0.05, -1 - 0.05])
    assert weights((False, 0.2, ""), (False, 0.0, "")) == pytest.approx([0.1, -0.1])
    assert weights((True, 0.5, ""), (True, 1.0, "")) == pytest.approx([-0.25, 0.25])


def test_a_rollout_without_a_reward_is_left_out():
    assert weights(*binary("a", "x"), (None, None, ""), (True, None, "")) == [1, -1]


def test_distinct_shares_the_credit_among_solutions_and_then_among_copies():
    found = weights(*binary("a", "a ", " a", "b", "x", "y"), distinct=True)
    assert found == pytest.approx([0, 0, 0, 2, -1, -1])
    assert weights(*binary("a", "a", "b"), distinct=True) == pytest.approx([-0.25, -0.25, 0.5])
    assert weights(*binary("a", "b", "x"), distinct=True) == pytest.approx(weights(*binary("a", "b", "x")))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"verifier": "none", "reward": tiny.has_digit}, "nothing says which answers are correct"),
        ({"verifier_weight": 2}, "Leave out --verifier-weight"),
    ],
)
def test_it_needs_a_plain_verifier(options, changes, message):
    with pytest.raises(offleash.OffleashError, match=message):
        offleash.train("maxrl", **options | changes, dry_run=True)
