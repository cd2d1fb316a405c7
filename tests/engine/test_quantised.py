"""QLoRA, against the stock model with bitsandbytes' own unpacked weights."""

import random

import bitsandbytes
import pytest
import tiny
import torch
from resuming import assert_resumes, stop_at
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import offleash
from offleash import OffleashError
from offleash.engine.learner import Learner
from offleash.engine.models import find_model, load_model, quantised
from offleash.engine.selfcheck import make_policy
from offleash.engine.terms import LogLikelihood, Term
from offleash.engine.trainable import make_trainable
from offleash.settings import OptimiserSettings

SIZES = {"hidden_size": 64, "intermediate_size": 128}


@pytest.fixture
def options(options, tmp_path):
    return options | {"model": tiny.save(tmp_path / "base", "qwen3", **SIZES), "load_in_4bit": True}


def rounded_to_4_bits(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            packed = bitsandbytes.functional.quantize_4bit(layer.weight.data, quant_type="nf4", blocksize=64)
            layer.weight.data = bitsandbytes.functional.dequantize_4bit(*packed)
    return model


def with_adapter(model, adapter):
    from peft import PeftModel

    return PeftModel.from_pretrained(model, adapter)


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2"])
def test_the_gradient_is_that_of_the_unpacked_model(architecture, tmp_path):
    source = quantised(find_model(tiny.save(tmp_path, architecture, **SIZES)), True)
    settings, ids = OptimiserSettings(lora_rank=4), tiny.words(12, random.Random(0))
    stock = rounded_to_4_bits(tmp_path)
    stock.set_attn_implementation("eager")
    ours, stock = (
        make_trainable(each, source, settings, 0) for each in (load_model(source, torch.device("cpu")), stock)
    )
    for model in (ours, stock):
        torch.manual_seed(0)
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data.normal_(0, 0.05)
    policy, plain_path_reason = make_policy(ours)
    assert plain_path_reason is None and sum(each.dtype == torch.uint8 for each in ours.parameters()) == 14
    Learner(policy).accumulate([Term(tiny.rollout(ids=ids), LogLikelihood(), 1.0, 1)])
    (-tiny.ordinary_logprobs(stock, (5,), ids).sum()).backward()
    found, expected = (
        [each.grad for each in model.parameters() if each.requires_grad] for model in (ours, stock)
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def test_the_sampler_the_learner_the_saved_adapter_and_the_export_are_one_model(options, tmp_path):
    run = offleash.train("grpo", **options)
    assert max(row["sampling/sampling_logp_difference/max"] for row in run.metrics) < 1e-3
    truth, prompt, ids = with_adapter(rounded_to_4_bits(options["model"]), run.model), (5, 9), (7, 8, 20, 31)
    expected = tiny.ordinary_logprobs(truth, prompt, ids)
    unrounded = with_adapter(AutoModelForCausalLM.from_pretrained(options["model"]), run.model)
    assert (tiny.ordinary_logprobs(unrounded, prompt, ids) - expected).abs().max() > 0.05

    offleash.export(run.run, format="hf", dtype="float32", out=tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert not hasattr(merged.config, "quantization_config")
    for model in (merged, load_model(find_model(run.model), torch.device("cpu"))):
        torch.testing.assert_close(tiny.ordinary_logprobs(model, prompt, ids), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_it_resumes_exactly(options, precision):
    options |= {"precision": precision, "activation_checkpointing": precision == "float16", "no_eval": True}
    stopped = offleash.train("grpo", **options, callbacks=[stop_at(2)])
    assert max(row["sampling/sampling_logp_difference/mean"] for row in stopped.metrics) < 0.05
    assert_resumes(options, "grpo")


@pytest.mark.parametrize("double", [False, True])
def test_a_checkpoint_that_is_quantised_already_needs_no_flag(options, tmp_path, double):
    stored = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=double
    )
    model = AutoModelForCausalLM.from_pretrained(
        options["model"], quantization_config=stored, device_map="cpu"
    )
    model.save_pretrained(folder := tmp_path / "in-4-bits")
    tiny.tokenizer().save_pretrained(folder)
    run = offleash.train("grpo", **options | {"model": folder, "load_in_4bit": False})
    assert (run.model / "adapter_config.json").exists() and all(row["optimiser_steps"] for row in run.metrics)
    offleash.export(run.run, format="hf", dtype="float32", out=tmp_path / "merged")
    merged, prompt, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), (5, 9), (7, 8, 20)
    expected = tiny.ordinary_logprobs(with_adapter(model.dequantize(torch.float32), run.model), prompt, ids)
    torch.testing.assert_close(tiny.ordinary_logprobs(merged, prompt, ids), expected, atol=1e-3, rtol=0)


def test_the_start_of_such_a_run_is_the_quantised_model(options):
    run = offleash.train("grpo", **options | {"lr": 0.0})
    said = offleash.chat(run.run, prompt="3+1", before=True, max_new_tokens=30)
    assert said.turns[0].before == said.turns[0].reply


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"lora_rank": 0}, "only through a LoRA"), ({"vllm": True}, "a server would have other weights")],
)
def test_what_cannot_work_is_refused(options, changes, message):
    with pytest.raises(OffleashError, match=message):
        offleash.train("grpo", **options | changes)
