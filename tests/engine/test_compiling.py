"""The compiled layer gives the stock model's results, and compiles only in its trial."""

import os
import shutil

import pytest
import stock
import tiny
import torch
from torch._dynamo.utils import counters

import offleash
from offleash.engine import devices
from offleash.engine.kernels import layer, matmul
from offleash.engine.sampling.base import Request, SamplingParams
from offleash.engine.sampling.selfcheck import choose_sampler
from offleash.engine.selfcheck import compile_update

DATA = [{"prompt": f"{n}+1" * (1 + n % 3), "answer": str(n + 1)} for n in range(20)]


@pytest.fixture
def compiler():
    if not shutil.which("c++"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("There is no C++ compiler.")
    torch.compiler.reset()
    counters.clear()


@pytest.fixture
def eager_norms(monkeypatch):
    """A list that gets the number of tokens of each norm that runs eagerly."""
    calls, eager = [], layer._inverse_rms
    monkeypatch.setattr(
        layer, "_inverse_rms", lambda states, epsilon: calls.append(len(states)) or eager(states, epsilon)
    )
    return calls


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["qwen3", "mistral"])
def test_one_graph_serves_every_decode_step(architecture, compiler, eager_norms, monkeypatch):
    monkeypatch.setattr(matmul, "SMALLEST_WEIGHT", 1)
    policy = tiny.policy(architecture)
    make, note = choose_sampler(policy, range(8), 60_000, compiles=True)
    assert note is None
    stock.assert_samples_match(policy, tiny.model(architecture), make(policy))

    eager_norms.clear()
    requests = [Request((9, 10, 11, 12, 13 + seed), seed, limit) for seed, limit in enumerate((3, 30, 30))]
    completions = list(
        choose_sampler(policy, (), 1e8, compiles=True)[0](policy).sample(requests, SamplingParams(30))
    )
    # After the prefill of four tokens, only the norm before the output layer is eager.
    decoding = eager_norms[len(eager_norms) - eager_norms[::-1].index(4) :]
    assert len(decoding) <= len(completions[1].ids) + 1 == 31
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.slow
def test_the_compiled_update_has_the_stock_gradient(compiler, eager_norms):
    policy = tiny.policy("qwen3")
    assert compile_update(policy) is None
    assert all(weight.grad is None for weight in policy.parameters())
    graphs, passes = counters["stats"]["unique_graphs"], []
    policy.model.model.norm.register_forward_hook(lambda *_: passes.append(1))
    eager_norms.clear()
    stock.assert_gradients_match(policy, tiny.model("qwen3"))
    assert counters["stats"]["unique_graphs"] == graphs == 2
    assert len(eager_norms) == len(passes)


@pytest.mark.slow
def test_a_compiled_run_resumes_exactly(compiler, model_folder, tmp_path):
    options = {
        "model": model_folder,
        "data": DATA,
        "verifier": tiny.has_digit,
        "no_eval": True,
        "quiet": True,
    }
    options |= {"lr": 1e-3, "prompts_per_step": 3, "group_size": 4, "max_new_tokens": 12}
    offleash.train("grpo", **options, steps=4, torch_compile=True, out=tmp_path / "unbroken")
    offleash.train("grpo", **options, steps=2, torch_compile=True, out=tmp_path / "resumed")
    torch.compiler.reset()
    counters.clear()
    offleash.train("grpo", **options, steps=4, out=tmp_path / "resumed")
    assert counters["stats"]["unique_graphs"] == 1
    for name in ("rollouts.jsonl", "model/model.safetensors"):
        assert (tmp_path / "resumed" / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()


@pytest.mark.slow
def test_without_a_compiler_the_sampler_is_eager_and_says_so(monkeypatch, tmp_path):
    torch.compiler.reset()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", ("no-such-compiler",))
    policy = tiny.policy("llama")
    make, note = choose_sampler(policy, range(8), 60_000, compiles=True)
    assert "not compiled" in note
    stock.assert_samples_match(policy, tiny.model("llama"), make(policy))


@pytest.mark.parametrize(
    ("compiler_name", "given", "expected"),
    [
        ("sh", {"steps": 10}, False),
        ("sh", {"steps": 1000}, True),
        ("sh", {"epochs": 500}, True),
        ("sh", {"steps": 1000, "torch_compile": False}, False),
        ("no-such-compiler", {"steps": 1000}, False),
    ],
)
def test_the_default_follows_the_size_of_the_job(compiler_name, given, expected, model_folder, monkeypatch):
    monkeypatch.setenv("CXX", compiler_name)
    monkeypatch.setattr(devices, "_NARROWEST_IN_BFLOAT16", 1)
    planned = offleash.train("grpo", model=model_folder, data=DATA, max_new_tokens=100, dry_run=True, **given)
    assert planned.defaults.get("the job's size", {}).get("torch_compile", False) is expected
