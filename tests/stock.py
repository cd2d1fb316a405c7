"""Comparing the learner and the sampler with a model's stock forward pass."""

import random

import pytest
import tiny
import torch

from offleash.engine.learner import Learner
from offleash.engine.sampling.base import Request, SamplingParams
from offleash.engine.sampling.selfcheck import choose_sampler
from offleash.engine.terms import LogLikelihood, Term
from offleash.records.rollout import Turn

TEMPERATURE = 0.7


def uneven_terms():
    """Return terms with very uneven prompts and completions, and with a turn that is not the policy's."""
    generator = random.Random(0)
    terms = []
    for prompt in (tiny.words(length, generator) for length in (1, 4, 17)):
        for length in (1, 3, 14, 15, 40):
            rollout = tiny.rollout(str(len(terms)), prompt, tiny.words(length, generator))
            terms.append(
                Term(rollout, LogLikelihood(), tuple(generator.gauss() for _ in range(length)), size=length)
            )
    # These share prefixes with other prompts and completions, and one completion is a prefix of another.
    shared = terms[-1].rollout.ids
    for start, ids in [
        (prompt, shared[:20] + tiny.words(9, generator)),
        (prompt, shared[:5]),
        (prompt[:9], shared),
    ]:
        rollout = tiny.rollout(str(len(terms)), start, ids)
        terms.append(Term(rollout, LogLikelihood(), generator.gauss(), size=len(ids)))
    turns = (
        Turn(tiny.words(3, generator)),
        Turn(tiny.words(4, generator), by_policy=False),
        Turn(tiny.words(2, generator)),
    )
    return [
        *terms,
        Term(
            tiny.rollout("turns", turns=turns),
            LogLikelihood(),
            (1.0, -1.0, 2.0, 0.5, 3.0),
            size=5,
            context=prompt,
        ),
    ]


def assert_gradients_match(policy, ordinary, batch_tokens=60):
    terms = uneven_terms()
    Learner(policy, temperature=TEMPERATURE, batch_tokens=batch_tokens).accumulate(terms)
    for term in terms:
        rollout = term.rollout
        logprobs = tiny.ordinary_logprobs(
            ordinary, term.context or rollout.prompt_ids, rollout.ids, TEMPERATURE
        )
        loss = -(torch.tensor(term.weight) * logprobs[list(rollout.by_policy)]).sum()
        (loss / sum(term.size for term in terms)).backward()
    torch.testing.assert_close(
        tiny.gradients(policy.model), tiny.gradients(ordinary), atol=2e-5, rtol=1e-3, check_device=False
    )


def assert_samples_match(policy, ordinary, sampler=None):
    sampler = sampler or choose_sampler(policy, range(8), 60_000)[0](policy)
    generator = random.Random(1)
    prompts = [tiny.words(length, generator) for length in (1, 9, 3, 20, 2, 11)]
    requests = [Request(prompt, generator.randrange(10**9)) for prompt in prompts for _ in range(4)]
    completions = list(sampler.sample(requests, SamplingParams(16, TEMPERATURE)))
    assert [completion.request for completion in completions] == requests
    for completion in completions:
        expected = tiny.ordinary_logprobs(ordinary, completion.request.prompt, completion.ids, TEMPERATURE)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=2e-4)
