"""These tests cover how markers are tokenized, the loss against them, and the penalty on their logits."""

import random

import pytest
import tiny
import tokenizing
import torch
from standin import StandIn

import offleash
from offleash import OffleashError
from offleash.engine.learner import Learner
from offleash.engine.sampling import batch
from offleash.engine.sampling.base import Request, SamplingParams
from offleash.engine.sampling.fast import FastSampler
from offleash.engine.sampling.logit_penalty import LogitPenalty
from offleash.engine.sampling.plain import PlainSampler
from offleash.engine.spellings import spellings_of, token_spans
from offleash.engine.terms import LogLikelihood, Term
from offleash.methods.swift.unlikelihood import Unlikelihood
from offleash.records.rollout import Turn

MARKERS = ((10,), (11,), (12, 13), (12, 14), (15, 16, 17))


@pytest.mark.parametrize("kind", tokenizing.KINDS)
def test_a_marker_resolves_whatever_its_case_spacing_or_number_of_tokens(kind):
    tokenizer = tokenizing.trained(kind)
    spelled = spellings_of(["wait", "hold on", "or"], tokenizer)
    assert {1, 2} <= set(map(len, spelled))

    def holds_one(text):
        ids = tuple(tokenizer.encode(text, add_special_tokens=False))
        return any(ids[at : at + len(each)] == each for each in spelled for at in range(len(ids)))

    assert all(
        map(holds_one, ["So wait.", "So. Wait,", "So\nWait", "So\nwait", "So WAIT", "So\nHold on", "a or b"])
    )
    assert not any(map(holds_one, ["So hold the line", "a color"]))


@pytest.mark.parametrize("kind", tokenizing.KINDS)
def test_each_tokens_place_in_the_text_is_known(kind):
    tokenizer = tokenizing.trained(kind)
    ids = tokenizer.encode("So é 🙂\n wait, 等 12<|end|> x", add_special_tokens=False)
    text, spans = tokenizer.decode(ids), token_spans(ids, tokenizer)
    assert "".join(text[start:end] for start, end in spans) == text
    [wait] = tokenizer.convert_tokens_to_ids(tokenizer.tokenize("a wait")[-1:])
    assert text[slice(*spans[ids.index(wait)])] == " wait"


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [("llama", {}), ("llama", {"tie_word_embeddings": True}), ("gemma2", {}), ("phi", {}), ("bloom", {})],
)
@pytest.mark.parametrize("batch_tokens", [6, 512])
def test_the_unlikelihood_is_its_formula(architecture, changes, batch_tokens):
    turns = (Turn((20, 10, 21)), Turn((30, 31), by_policy=False), Turn((12, 13, 15, 16, 22, 15)))
    episode, other = tiny.rollout("0", (7, 8), turns=turns), tiny.rollout("1", (7, 8), (23, 24))
    weights = (1, 0, 1, 0, 0, 1, 1, 1, 1)
    terms = [
        Term(other, LogLikelihood(), 1, 2),
        Term(episode, Unlikelihood(0.7, MARKERS, (1, 3, 5, 8)), weights, 9),
        Term(other, Unlikelihood(0.7, MARKERS, (0,)), 1, 2),
    ]
    policy, model = tiny.policy(architecture, **changes), tiny.model(architecture, **changes)
    update = Learner(policy, temperature=0.8, batch_tokens=batch_tokens).accumulate(terms)

    def distributions(rollout):
        return (model(torch.tensor([[7, 8, *rollout.ids]])).logits[0, 1:-1] / 0.8).softmax(-1)

    ours, others = distributions(episode)[[0, 1, 2, 5, 6, 7, 8, 9, 10]], distributions(other)
    masses = [ours[at, [10, 11]].sum() for at in (1, 3, 5, 8)] + [ours[4, [13, 14]].sum(), ours[7, 17]]
    masses.append(others[0, [10, 11]].sum())
    likelihood = (torch.tensor(weights) * ours[range(9), episode.own_ids].log()).sum()
    loss = (
        -(likelihood + 2 * others[[0, 1], [23, 24]].log().sum() + 0.7 * (1 - torch.stack(masses)).log().sum())
        / 13
    )
    loss.backward()
    assert update.loss == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(tiny.gradients(policy.model), tiny.gradients(model), atol=1e-5, rtol=1e-3)


def test_a_marker_that_is_certain_gives_a_finite_loss_that_still_lowers_it():
    policy = tiny.policy("phi")
    policy.model.lm_head.bias.data[10] = 14
    term = Term(tiny.rollout("0", (7, 8), (10, 20)), Unlikelihood(1, MARKERS, (0,)), (0, 1e-9), 1)
    assert 5 < Learner(policy).accumulate([term]).loss < 15 and policy.model.lm_head.bias.grad[10] > 0.5


@pytest.mark.parametrize("kind", ["fast", "multi-step", "plain"])
def test_the_logit_penalty_lowers_the_token_that_completes_a_marker(kind, monkeypatch):
    monkeypatch.setattr(batch, "DECODE_STEPS_ON_A_CPU", 4 if kind == "multi-step" else 1)
    generator = random.Random(0)
    spellings = (
        *((token,) for token in range(5, 20)),
        *(tiny.words(2, generator) for _ in range(4000)),
        (40, 41, 42),
    )
    policy = tiny.policy("bloom" if kind == "plain" else "llama")
    sampler = PlainSampler(policy, [tiny.END]) if kind == "plain" else FastSampler(policy, [tiny.END], 2**24)
    model = tiny.model("bloom" if kind == "plain" else "llama")
    sampling = SamplingParams(9, 0.7, penalty=LogitPenalty(3.0, spellings))
    for completion in sampler.sample([Request((7, 8), seed) for seed in range(4)], sampling):
        logits = model(torch.tensor([[7, 8, *completion.ids]])).logits[0, 1:-1].detach()
        for at in range(len(completion.ids)):
            before = tuple(completion.ids[:at])
            logits[
                at,
                list({each[-1] for each in spellings if before[max(0, at - len(each) + 1) :] == each[:-1]}),
            ] -= 3
        expected = (logits / 0.7).log_softmax(-1)[range(len(completion.ids)), completion.ids]
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_eval_penalises_here_and_on_a_server_and_never_mixes_such_samples(
    model_folder, problems_file, tmp_path
):
    options = {
        "model": model_folder,
        "data": problems_file,
        "samples": 4,
        "max_new_tokens": 12,
        "device": "cpu",
    }
    penalty = {"logit_penalty": 100, "markers": list("abcdefghijklm")}

    def capitals(name, **more):
        rows = tiny.rows(offleash.evaluate(**options, **more, out=tmp_path / name).out)
        return sum(row["completion"].count(letter) for row in rows for letter in "ABCDEFGHIJKLM")

    with StandIn(model_folder) as server:
        served = {"server": server.url, "limit": 5}
        assert capitals("served.jsonl", **penalty, **served) == 0 < capitals("served-plain.jsonl", **served)
    assert capitals("penalised.jsonl", **penalty) == 0 < capitals("plain.jsonl")
    for name, more, message in [
        ("plain.jsonl", penalty, "--logit-penalty was None"),
        ("penalised.jsonl", {}, "--logit-penalty was 100"),
        ("penalised.jsonl", penalty | {"markers": ["z"]}, "other markers"),
        ("new.jsonl", {"markers": ["z"]}, "is for --logit-penalty"),
        ("new.jsonl", penalty | {"markers": ["é"]}, "no token for any marker"),
    ]:
        with pytest.raises(OffleashError, match=message):
            capitals(name, **more)
