"""Fitting a run to a GPU's free memory, from config files alone."""

import json
import re
import shlex
from types import SimpleNamespace

import families
import pytest
import tiny
import torch

from offleash.engine.devices import GB

T4, H100 = (14.5, (7, 5)), (79, (9, 0))


@pytest.fixture
def dry_run(tmp_path, problems_file, cli, monkeypatch):
    zeros = torch.zeros

    def on(gpu, name, *flags):
        free, capability = gpu
        answers = {"mem_get_info": (free * GB, free * GB), "memory_reserved": 0, "memory_allocated": 0}
        answers |= {"get_device_capability": capability, "get_device_name": "Test GPU"}
        answers |= {"get_device_properties": SimpleNamespace(total_memory=free * GB)}
        for function, answer in answers.items():
            monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)
        monkeypatch.setattr(torch, "zeros", lambda *size, device=None, **more: zeros(*size, **more))
        families.real_config(name).save_pretrained(folder := tmp_path / name)
        tiny.tokenizer().save_pretrained(folder)
        status, out, errors = cli(
            "train",
            *flags,
            "--model",
            folder,
            "--data",
            problems_file,
            "--device",
            "cuda",
            "--dry-run",
            "--json",
        )
        return " ".join(errors.split()) if status else json.loads(out)

    return on


@pytest.mark.parametrize("recipe", [(), ("grpo",), ("maxrl",)])
@pytest.mark.parametrize(
    ("name", "flags"), [("Qwen3-0.6B", ("--lora-rank", 16)), ("Qwen3-4B", ("--load-in-4bit",))]
)
def test_it_fits_a_t4_at_default_settings(dry_run, recipe, name, flags):
    result = dry_run(T4, name, *recipe, *flags)
    assert result["device"] == "cuda (Test GPU), in float16" and result["memory"]["peak"] <= T4[0]


def test_a_large_gpu_takes_the_fastest_settings_and_a_small_one_what_fits(dry_run):
    small, large = (dry_run(gpu, "Qwen3-4B", "grpo", "--load-in-4bit")["defaults"] for gpu in (T4, H100))
    assert large["the GPU's memory"] == {"batch_tokens": 8192, "activation_checkpointing": False}
    assert small["the GPU's memory"] != large["the GPU's memory"]


@pytest.mark.parametrize(
    ("name", "remedy"), [("Qwen3-1.7B", "--lora-rank 16"), ("Qwen3-8B", "--load-in-4bit")]
)
def test_a_run_that_cannot_fit_names_flags_that_do(dry_run, name, remedy):
    flags = re.search(r"has 14.5 free. It would fit with (.*), or", dry_run(T4, name, "grpo"))[1]
    assert remedy in flags and dry_run(T4, name, "grpo", *shlex.split(flags))["memory"]["peak"] <= T4[0]
