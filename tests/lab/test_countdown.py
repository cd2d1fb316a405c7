"""These tests check the world's solutions by brute force, and the audit's figures against the exact ones."""

import math
from itertools import islice, product
from random import Random

import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import offleash
from offleash import OffleashError
from offleash.data.generated import generate_problems
from offleash.grading.verifiers.base import Attempt
from offleash.grading.verifiers.builtin import make_verifier
from offleash.lab import models
from offleash.lab.worlds.countdown import COUNTDOWN
from offleash.records.problem import Problem

LAB = {"model": "lab:countdown", "task": "lab:countdown", "max_new_tokens": 10, "quiet": True}


def problems(split, **options):
    return generate_problems("lab:countdown", split=split, size=10**6, options=options).problems


def test_the_list_is_every_bracketed_expression_that_the_general_verifier_accepts():
    for problem in problems("test")[:25]:
        numbers = set(problem.answer["numbers"])
        texts = [
            shape.format(a, p, b, q, c)
            for a, b, c in product(numbers, repeat=3)
            for p, q in product("+-*/", repeat=2)
            for shape in ("( {} {} {} ) {} {}", "{} {} ( {} {} {} )")
        ]
        verdicts = make_verifier("countdown").verify([Attempt(problem, text) for text in texts])
        accepted = [text for text, verdict in zip(texts, verdicts, strict=True) if verdict.correct]
        assert sorted(COUNTDOWN.solutions(problem.answer)) == sorted(accepted) != []


def test_only_a_listed_completion_that_ends_is_correct():
    problem = Problem("", "3 7 5 make 22", {"numbers": [3, 5, 7], "target": 22})
    texts = ["( 5 * 3 ) + 7", "5 * 3 + 7", "( 5 * 3 ) + 7 <reply>", "( 5 * 3 ) - 7", ""]
    attempts = [*(Attempt(problem, text) for text in texts), Attempt(problem, texts[0], truncated=True)]
    assert [each.correct for each in make_verifier("lab:countdown").verify(attempts)] == [True] + [False] * 5


def test_held_out_problems_are_in_neither_the_training_set_nor_the_corpus():
    def content(question):
        words = question.split()
        return question if words[0] == "sort" else (*sorted(words[:3]), words[-1])

    corpus = list(islice(COUNTDOWN.corpus(Random(0)), 30_000))
    for skill in ("countdown", "sorting"):
        train, dev, test = (
            {content(problem.prompt) for problem in problems(split, held_out=held_out, skill=skill)}
            for split, held_out in (("train", "test"), ("test", "dev"), ("test", "test"))
        )
        assert len(train | dev | test) == len(train) + len(dev) + len(test)
        assert min(len(dev), len(test)) > 300
        assert not {content(prompt) for prompt, _ in corpus} & (dev | test)
    replies = " ".join(reply for _, reply in corpus)
    assert replies.count("+") > 20 * replies.count("/") > 0


def test_the_model_is_pretrained_once_and_not_for_a_dry_run(lab_model, monkeypatch, tmp_path):
    monkeypatch.setattr(models, "_pretrain", lambda *_: pytest.fail("pretrained again"))
    assert offleash.evaluate(**LAB, limit=2, out=tmp_path / "a.jsonl").samples == 2
    monkeypatch.setattr(models, "cached_assets_path", lambda *_: tmp_path)
    assert offleash.train("expdis", **LAB, dry_run=True).prompt_tokens == 6
    with pytest.raises(OffleashError, match="Choose from lab:countdown"):
        offleash.evaluate(**LAB | {"model": "lab:chess"}, dry_run=True)


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_exact_probabilities_are_those_of_plain_transformers(lab_model, tmp_path, temperature):
    out = offleash.evaluate(**LAB, limit=6, temperature=temperature, out=tmp_path / "a.jsonl").out
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(lab_model),
        AutoTokenizer.from_pretrained(lab_model),
    )
    for row in tiny.rows(out):
        asked = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        with torch.no_grad():
            expected = [
                tiny.ordinary_logprobs(model, prompt, tokenizer.encode(f"{text} <end>"), temperature)
                .sum()
                .exp()
                for text in COUNTDOWN.solutions(row["answer"])
            ]
        expected = [chance.item() for chance in expected]
        assert row["solution_probabilities"] == pytest.approx(expected, rel=1e-3)
        assert row["success_probability"] == pytest.approx(sum(expected), rel=1e-3)


def test_nothing_is_called_exact_that_is_not(lab_model, model_folder, tmp_path):
    for index, changes in enumerate(
        [{"top_k": 3}, {"top_p": 0.9}, {"temperature": 0}, {"model": model_folder}]
    ):
        assert (
            offleash.evaluate(**LAB | changes, limit=2, out=tmp_path / f"{index}.jsonl").exact_pass_at_k == {}
        )
    too_short = offleash.evaluate(**LAB | {"max_new_tokens": 7}, limit=9, out=tmp_path / "short.jsonl")
    assert set(too_short.exact_pass_at_k.values()) == {0}


@pytest.fixture(scope="module")
def run(lab_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("lab") / "run"
    return offleash.train(
        "dapo", **LAB, out=out, steps=40, lr=3e-4, prompts_per_step=16, eval_limit=200, eval_samples=64
    )


def exact_rates(run):
    files = sorted(run.run.glob("evals/held-out/*.jsonl"))
    return [{row["id"]: row["success_probability"] for row in tiny.rows(file)} for file in files]


@pytest.mark.slow
def test_dapo_raises_exact_accuracy(run):
    before, after = (tally.exact_pass_at_k[1] for tally in run.evaluations["held-out"].values())
    assert after > 1.1 * before
    assert f"step 40</th><td>{after:.1%}</td>" in run.report.read_text()


@pytest.mark.slow
def test_the_audits_sampled_figures_are_within_chance_of_the_exact_ones(run):
    audit, (base, trained) = run.audit, (np.array(list(rates.values())) for rates in exact_rates(run))
    generator = np.random.default_rng(0)
    for side, rates, tally in zip(
        ("base", "trained"), (base, trained), run.evaluations["held-out"].values(), strict=True
    ):
        redrawn = generator.binomial(64, rates, (2000, len(rates)))
        for k, sampled in audit.pass_at_k[side].items():
            exact = (1 - (1 - rates) ** k).mean()
            estimator = np.array([1 - math.comb(64 - c, k) / math.comb(64, k) for c in range(65)])
            assert tally.exact_pass_at_k[k] == pytest.approx(exact)
            assert abs(sampled - exact) < 4 * estimator[redrawn].mean(1).std()
            assert audit.pass_at_k_intervals[side][k][0] < exact < audit.pass_at_k_intervals[side][k][1]
    before, after = 1 - (1 - base) ** 64, 1 - (1 - trained) ** 64
    for count, chances in [
        (audit.support.preserved, before * after),
        (audit.support.expanded, (1 - before) * after),
        (audit.support.shrunk, before * (1 - after)),
        (audit.support.out_of_support, (1 - before) * (1 - after)),
    ]:
        assert abs(count - chances.sum()) < 4 * math.sqrt((chances * (1 - chances)).sum())


@pytest.mark.slow
def test_the_audits_bounds_hold(run):
    audit, (base, trained) = offleash.audit(run.run, rarity=True), exact_rates(run)
    assert len(audit.gained) > 5
    for change in audit.gained:
        assert 10**change.rarity.base_log10 <= base[change.id] * 1.001
        assert 10**change.rarity.trained_log10 <= trained[change.id] * 1.001
    # Where the samples found every solution, the bound is the truth.
    golds = {problem.id: problem.answer for problem in problems("test")}
    whole = [
        each for each in audit.gained if each.rarity.solutions == len(COUNTDOWN.solutions(golds[each.id]))
    ]
    assert whole
    assert [10**each.rarity.base_log10 for each in whole] == pytest.approx(
        [base[each.id] for each in whole], rel=1e-3
    )
    # A problem with a rate above ε goes unsolved one time in twenty at most.
    likely = {name for name, rate in base.items() if rate > audit.epsilon}
    solved = {row["id"] for row in tiny.rows(run.run / "evals/held-out/step-000000.jsonl") if row["correct"]}
    assert len(likely - solved) <= 0.05 * len(likely) + 1


@pytest.mark.slow
def test_other_commands_take_a_lab_run_unchanged(run, tmp_path):
    samples = offleash.evaluate(**LAB | {"model": run.run}, limit=200, samples=4, out=tmp_path / "a.jsonl")
    assert samples.exact_pass_at_k == pytest.approx(run.evaluations["held-out"][40].exact_pass_at_k, rel=1e-4)
    assert [row["correct"] for row in offleash.grade(samples.out).rows] == [
        r["correct"] for r in tiny.rows(samples.out)
    ]
    taught = offleash.train("sft", **LAB, steps=5, lora_rank=2, lr=1e-2, out=tmp_path / "sft")
    again = offleash.evaluate(**LAB | {"model": taught.run}, limit=64, out=tmp_path / "b.jsonl")
    assert again.exact_pass_at_k == pytest.approx(taught.evaluations["held-out"][5].exact_pass_at_k, rel=1e-4)
