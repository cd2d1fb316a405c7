import math
import random
import subprocess
import sys

import pytest
import tiny
import torch

from offleash.engine.learner import Learner, continuation_of
from offleash.engine.terms import Clipped, LogLikelihood, ReferenceKL, Term


def some_terms(weights=(1.0, -2.0, 0.5, 3.0)):
    generator = random.Random(0)
    prompt = tiny.words(10, generator)
    rollouts = [
        tiny.rollout(str(index), prompt, tiny.words(5 + index, generator)) for index in range(len(weights))
    ]
    return [
        Term(rollout, LogLikelihood(), weight, rollout.length)
        for rollout, weight in zip(rollouts, weights, strict=True)
    ]


@pytest.mark.parametrize(("batch_tokens", "expected"), [(100, [10 + 4 + 6]), (8, [9, 7, 5])])
def test_a_prompt_is_read_once_and_a_term_without_weight_not_at_all(batch_tokens, expected):
    policy, passes = tiny.policy(), []
    policy.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: passes.append(inputs[0].numel())
    )
    terms = some_terms((1.0, 0.0, 2.0, (0.0,) * 8))
    Learner(policy, batch_tokens=batch_tokens).accumulate(
        [*terms, Term(terms[0].rollout, Clipped(0.2, 0.2), 1.0, 0)]
    )
    assert passes == expected


def test_steps_equal_plain_adamw_with_clipping():
    learner, model = Learner(tiny.policy(), max_grad_norm=0.3, weight_decay=0.1), tiny.model()
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)
    for _ in range(3):
        update = learner.step(some_terms(), 1e-3)
        loss = (
            sum(
                -t.weight * tiny.ordinary_logprobs(model, t.rollout.prompt_ids, t.rollout.ids).sum()
                for t in some_terms()
            )
            / 26
        )
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimiser.step()
        optimiser.zero_grad()
        assert (update.loss, update.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    torch.testing.assert_close(learner.policy.model.state_dict(), model.state_dict(), atol=5e-5, rtol=0)


@pytest.mark.parametrize("weight", [0.0, math.inf, math.nan])
def test_an_empty_or_non_finite_step_changes_nothing(weight):
    learner = Learner(tiny.policy())
    assert not learner.step(some_terms([weight]), 1.0).applied
    torch.testing.assert_close(learner.policy.model.state_dict(), tiny.model().state_dict(), atol=0, rtol=0)
    assert learner.step(some_terms(), 1e-3).applied


def test_a_huge_kl_still_has_a_finite_gradient():
    learner, rollout = Learner(tiny.policy(), temperature=0.01), some_terms()[0].rollout
    term = Term(rollout, ReferenceKL(), 1.0, 1)
    assert learner.score([continuation_of(term)])[continuation_of(term)].min() < -100
    update = learner.step([term], 1e-3, reference={continuation_of(term): torch.zeros(rollout.length)})
    assert math.isfinite(update.loss) and math.isfinite(update.grad_norm)


@pytest.mark.slow
def test_a_large_vocabulary_and_long_rollouts_fit():
    """All the logits at once would take 4,000 × 150,000 × 4 bytes, which is 2.4 GB."""
    program = f"""
import random, resource, sys
sys.path.insert(0, {tiny.__file__.removesuffix("tiny.py")!r})
import tiny
from offleash.engine.learner import Learner
from offleash.engine.terms import LogLikelihood, Term
learner = Learner(tiny.policy(vocab_size=150_000, max_position_embeddings=5000), batch_tokens=10_000)
rollout = tiny.rollout(prompt=(5,) * 50, ids=tiny.words(4000, random.Random(0)))
terms = [Term(rollout, LogLikelihood(), 1.0, 1)]
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
assert learner.step(terms, 1e-3).applied
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * (1 if sys.platform == "darwin" else 1024))
"""
    assert (
        int(subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.PIPE).stdout)
        < 0.8e9
    )
