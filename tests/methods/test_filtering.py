import random
import re

import pytest
import tiny

from offleash.grading.verifiers.functions import UserFunction
from offleash.methods.filtering import CORRECT, FINISHED, NOT_LOOPING, filter_rollouts, loops, users_rule


def attempt(key, problem, length=3, text="fine", correct=True, **fields):
    return tiny.rollout(str(key), (problem,), (6,) * length, text, correct=correct, **fields)


def test_each_rule_counts_what_it_was_the_first_to_drop():
    def polite(completions, **_):
        return [None if text == "?" else "rude" not in text for text in completions]

    pool = [
        attempt("wrong", 1, length=1, correct=False, stop="length"),
        attempt("ungraded", 1, length=1, correct=None),
        attempt("cut off", 1, length=1, stop="length"),
        attempt("loops", 1, length=1, text="again and " * 16),
        attempt("rude", 1, length=1, text="rude"),
        attempt("unscored", 1, length=1, text="?"),
        attempt("long", 1, length=5),
        attempt("short", 1, length=2),
        attempt("alone", 2, length=9),
    ]
    rules = [CORRECT, FINISHED, NOT_LOOPING, users_rule(UserFunction(polite))]
    kept, counts = filter_rollouts(pool, rules, shortest=True, limit=500)
    assert {rollout.key for rollout in kept} == {"short", "alone"}
    assert counts == {
        "pool/size": 9,
        "pool/dropped/incorrect": 2,
        "pool/dropped/unfinished": 1,
        "pool/dropped/looping": 1,
        "pool/dropped/by polite": 2,
        "pool/dropped/not the shortest": 1,
        "pool/dropped/over the limit": 0,
        "pool/kept": 2,
    }


@pytest.mark.parametrize("shortest", [True, False])
def test_ties_and_the_limit_favour_neither_early_nor_late_rollouts(shortest):
    pool = [attempt(index, index % 1000) for index in range(4000)]
    kept, counts = filter_rollouts(pool, [], shortest=shortest, limit=500)
    assert len(kept) == counts["pool/kept"] == 500
    assert counts["pool/dropped/over the limit"] == (500 if shortest else 3500)
    assert 200 < sum(int(rollout.key) < 2000 for rollout in kept) < 300
    assert filter_rollouts(reversed(pool), [], shortest=shortest, limit=500)[0] == kept


def test_loops_agrees_with_a_regular_expression():
    generator, found = random.Random(0), []

    def letters(count):
        return "".join(generator.choices("ab\n", k=count))

    for _ in range(1500):
        span = letters(generator.choice([1, 7, 13, 39, 40, 41, 57, 79, 80, 81, 170]))
        length = generator.choice([4 * len(span), 160, 168]) + generator.randint(-2, 2)
        text = (
            letters(generator.randint(0, 90)) + (span * 200)[:length] + letters(generator.choice([0, 0, 50]))
        )
        found.append(bool(re.search(r"(.{40,}?)\1{3}", text, re.DOTALL)))
        assert loops(text) == found[-1], text
    assert 300 < sum(found) < 1200
