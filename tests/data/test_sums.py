"""The sums task, and exact figures for models with any tokenizer."""

import itertools
import math
from collections import Counter

import pytest
import tiny
import torch
import transformers
from scipy import stats
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import offleash
from offleash.data.generated import generate_problems
from offleash.data.generators.sums import KINDS
from offleash.loading import engines


def asked(split, **options):
    return generate_problems("sums", split=split, size=300, options=options).problems


def test_every_gold_is_right_and_no_split_shares_operands_with_another():
    splits = [asked("train"), asked("test"), asked("test", held_out="dev")]
    seen = []
    for problems in splits:
        expressions = [problem.prompt.splitlines()[-1].removesuffix(" = ") for problem in problems]
        assert [str(eval(each)) for each in expressions] == [problem.answer for problem in problems]
        assert Counter(problem.columns["kind"] for problem in problems).keys() == KINDS.keys()
        seen.append({tuple(sorted(each.split())) for each in expressions})
    assert not any(first & second for first, second in itertools.combinations(seen, 2))


def tokenizer_of(pieces, *, like_sentencepiece):
    vocabulary = ["<end>", "?", "\n", *pieces]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    core.decoder = decoders.Metaspace() if like_sentencepiece else decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")


@pytest.mark.parametrize("like_sentencepiece", [False, True])
@torch.no_grad()
def test_the_chance_is_the_sum_over_every_completion_that_passes(like_sentencepiece, tmp_path):
    tokenizer = tokenizer_of(["1", "2", "12", "▁", "▁1"], like_sentencepiece=like_sentencepiece)
    model = tiny.model(vocab_size=len(tokenizer), initializer_range=0.1)
    golds, out = ["12", "121", "2", "1 1"], tmp_path / "samples.jsonl"
    rows = [{"prompt": "1" * (index + 1), "answer": gold} for index, gold in enumerate(golds)]
    how = {
        "verifier": "verbatim",
        "raw_prompts": True,
        "stop_token": "\n",
        "max_new_tokens": 4,
        "temperature": 0.8,
    }
    offleash.evaluate(model=model, tokenizer=tokenizer, data=rows, out=out, samples=1500, **how)
    for row in rows:
        own = [each for each in tiny.rows(out) if each["answer"] == row["answer"]]
        passing = [
            (*ids, stop)
            for length in range(4)
            for ids in itertools.product([1, *range(3, len(tokenizer))], repeat=length)
            if tokenizer.decode(ids) == row["answer"]
            for stop in (0, 2)
        ]
        prompt = tokenizer.encode(row["prompt"])
        truth = math.fsum(tiny.ordinary_logprobs(model, prompt, ids, 0.8).sum().exp() for ids in passing)
        assert own[0]["success_probability"] == pytest.approx(truth, rel=1e-4)
        assert stats.binomtest(sum(each["correct"] for each in own), len(own), truth).pvalue > 0.001


def test_a_stop_text_must_be_one_token(options):
    with pytest.raises(offleash.OffleashError, match="not one token"):
        offleash.train("grpo", **options, stop_token="ab", dry_run=True)


@pytest.mark.parametrize("changes", [{"precision": "bfloat16"}, {"top_k": 5}, {"verifier": "exact"}])
def test_nothing_is_called_exact_that_is_not(model_folder, tmp_path, changes):
    how = {"model": model_folder, "task": "sums", "limit": 3, "samples": 1}
    assert offleash.evaluate(**how, out=tmp_path / "exact.jsonl").exact_pass_at_k[256] > 0
    assert offleash.evaluate(**how, **changes, out=tmp_path / "other.jsonl").exact_pass_at_k == {}


def test_the_figures_stay_exact_where_bfloat16_is_the_default(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(engines, "default_precision", lambda *_, **__: "bfloat16")
    run = offleash.train(
        "maxrl", model=model_folder, task="sums", steps=1, eval_limit=3, out=tmp_path / "run"
    )
    assert run.audit.exact
    for name, model in (("base", model_folder), ("trained", run.run)):
        result = offleash.evaluate(model=model, task="sums", limit=3, out=tmp_path / f"{name}.jsonl")
        assert result.exact_pass_at_k == pytest.approx(
            run.evaluations["held-out"][name == "trained"].exact_pass_at_k
        )
