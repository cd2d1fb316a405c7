"""These tests cover bfloat16 on a CPU and a GPU, the importance correction and multi-step decoding."""

import copy
import json
import random

import pytest
import tiny
import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

import offleash
from offleash.engine import devices
from offleash.engine.distributed.placement import Replicas
from offleash.engine.kernels import matmul
from offleash.engine.kernels.attention import Layer, PackedLayout, Segment
from offleash.engine.kernels.rounding import rounded
from offleash.engine.learner import Learner, continuation_of
from offleash.engine.models import find_model
from offleash.engine.packing import Continuation
from offleash.engine.sampling import batch, fast
from offleash.engine.sampling.base import Request, SamplingParams
from offleash.engine.selfcheck import make_policy
from offleash.engine.terms import Clipped, LogLikelihood, Term
from offleash.loading import engines
from offleash.methods.registry import AllSettings
from offleash.plan.defaults import with_defaults
from offleash.records.rollout import Turn
from offleash.settings import read_settings

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])


def some_terms():
    generator = random.Random(0)
    prompt = tiny.words(6, generator)
    rollouts = [tiny.rollout(str(index), prompt, tiny.words(4 + 9 * index, generator)) for index in range(4)]
    return [Term(rollout, LogLikelihood(), generator.gauss(), rollout.length) for rollout in rollouts]


def in_bfloat16(architecture="llama", device="cpu", **options):
    return Learner(
        Replicas(
            make_policy(tiny.model(architecture).to(device), torch.bfloat16)[0], precision=torch.bfloat16
        ),
        **options,
    )


@DEVICES
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma2", "phi", "gpt2", "bloom"])
def test_the_gradient_is_float32s_but_for_rounding(architecture, device):
    ours, exact = in_bfloat16(architecture, device, batch_tokens=30), Learner(tiny.policy(architecture))
    for learner in (ours, exact):
        learner.accumulate(some_terms())
    assert {(each.dtype, each.grad.dtype) for each in ours.policy.parameters()} == {
        (torch.bfloat16, torch.float32)
    }
    ours, truth = (
        torch.cat([w.grad.flatten().cpu() for w in each.policy.parameters()]) for each in (ours, exact)
    )
    assert 0 < (ours - truth).norm() < 0.05 * truth.norm()


@DEVICES
def test_updates_too_small_for_bfloat16_add_up(device):
    """The norms' weights are 1, and bfloat16's next numbers are 0.004 and 0.008 away."""
    learner = in_bfloat16(device=device)
    original, working = learner.trained["model.norm.weight"], learner.policy.model.model.norm.weight
    learner.step(some_terms(), 5e-4)
    assert (original != 1).all() and (working == 1).sum() > 24
    for _ in range(11):
        learner.step(some_terms(), 5e-4)
    assert (working != 1).any() and (working - original).abs().max() < 0.008


@pytest.mark.parametrize("shift", [1e-6, -1e-5, 3e-4])
def test_on_a_cpu_a_small_update_shows_at_once_on_average(shift):
    """Rounding to the nearest would give no change at all for the first two, since the gaps are 5e-4."""
    start = (0.07 + 0.05 * torch.rand(1500, 1000)).bfloat16() * torch.randn(1500, 1).sign().bfloat16()
    assert torch.equal(rounded(start.float(), torch.bfloat16), start)
    master = start.float() + shift
    working = rounded(master, torch.bfloat16)
    assert (working.double() - start.double()).mean().item() == pytest.approx(shift, rel=0.1)
    assert (working.float() - master).abs().max() < 2**-11
    assert torch.equal(working, rounded(master.clone(), torch.bfloat16))


@pytest.mark.skipif(not matmul.prepacks_weights(torch.device("cpu")), reason="needs an x86 processor")
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "mistral"])
@pytest.mark.parametrize("large", [0, 10**9])
def test_mixed_precision_keeps_its_dtypes_and_agrees_with_float32(architecture, large, monkeypatch):
    monkeypatch.setattr(matmul, "SMALLEST_WEIGHT", large)
    exact = tiny.model(architecture, initializer_range=0.1).bfloat16().float()
    # This raises all logits by about 50, where bfloat16's numbers are 0.25 apart.
    exact.model.embed_tokens.weight.data[:, 0] = 1
    exact.lm_head.weight.data[:, 0] = 16
    policy, _ = make_policy(copy.deepcopy(exact), torch.bfloat16)
    learner, seen = Learner(Replicas(policy, precision=torch.bfloat16)), set()
    assert policy.mixes_precision
    sampler = fast.FastSampler(policy, (), 1e8)
    for part in (policy.model.model.layers[-1], policy.model.model.norm):
        part.register_forward_hook(lambda part, _, out: seen.add((type(part).__name__[-4:], out.dtype)))
    completions = list(sampler.sample(requests(), SamplingParams(6)))
    continuations = [Continuation.whole(each.request.prompt, tuple(each.ids)) for each in completions]
    scored = learner.score(continuations)
    truth = torch.cat([tiny.ordinary_logprobs(exact, each.prompt, each.ids) for each in continuations])
    of_sampler = torch.tensor([value for each in completions for value in each.logprobs])
    of_learner = torch.cat([scored[each] for each in continuations])
    assert seen == {("ayer", torch.float32), ("Norm", torch.bfloat16)}
    assert (of_sampler - truth).abs().mean() < 0.01 and (of_learner - truth).abs().mean() < 0.01


@pytest.mark.skipif(not matmul.prepacks_weights(torch.device("cpu")), reason="needs an x86 processor")
@pytest.mark.parametrize("kernel", ["product", "_onednn"])
def test_a_kernel_that_fails_only_in_bfloat16_is_caught(kernel, monkeypatch):
    """The learner calls `product`, and the sampler calls `_onednn` where there are bfloat16 units."""
    stock = getattr(matmul, kernel)

    def faulty(left, *others, **named):
        return stock(left, *others, **named) * (1 if left.dtype == torch.float32 else 2)

    monkeypatch.setattr(matmul, "SMALLEST_WEIGHT", 0)
    monkeypatch.setattr(matmul, kernel, faulty)
    monkeypatch.setattr(matmul, "has_bfloat16_units", lambda: kernel == "_onednn")
    assert make_policy(tiny.model())[0].fuses and not make_policy(tiny.model(), torch.bfloat16)[0].fuses


@pytest.mark.parametrize(
    ("amx", "architecture", "width", "changes", "expected"),
    [
        (True, "llama", 576, {}, "bfloat16"),
        (True, "qwen3", 576, {}, "bfloat16"),
        (False, "llama", 576, {}, "float32"),
        (True, "llama", 96, {}, "float32"),
        (True, "gemma2", 576, {}, "float32"),
        (True, "llama", 576, {"precision": "float32"}, "float32"),
        (True, "llama", 576, {"vllm": True}, "float32"),
        (True, "llama", 576, {"sharded": True}, "float32"),
    ],
)
def test_bfloat16_is_the_default_with_amx(options, monkeypatch, amx, architecture, width, changes, expected):
    monkeypatch.setattr(devices, "has_amx", lambda: amx)
    monkeypatch.setattr(devices, "has_amds_bfloat16", lambda: False)
    source = find_model(tiny.model(architecture, hidden_size=width), tiny.tokenizer())
    assert (
        with_defaults(read_settings(AllSettings, None, options | changes), source, None).precision == expected
    )


@pytest.mark.parametrize(
    ("name", "has_units", "expected"),
    [("AMD EPYC", True, "bfloat16"), ("AMD EPYC", False, "float32"), ("Intel Xeon", True, "float32")],
)
def test_without_amx_bfloat16_is_the_default_only_with_amds_units(monkeypatch, name, has_units, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name, "avx512_bf16": has_units})
    assert devices.default_precision(torch.device("cpu"), tiny.model(hidden_size=576).config) == expected


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_run_in_bfloat16_resumes_exactly(options, lora_rank):
    options |= {"precision": "bfloat16", "lora_rank": lora_rank, "lr": 1e-4}
    offleash.train("grpo", **options | {"steps": 1})
    resumed = offleash.train("grpo", **options)
    unbroken = offleash.train("grpo", **options | {"out": options["out"].with_name("unbroken")})
    for pattern in ("rollouts.jsonl", "model/*.safetensors"):
        [ours], [theirs] = resumed.run.glob(pattern), unbroken.run.glob(pattern)
        assert ours.read_bytes() == theirs.read_bytes()


def test_a_run_whose_weights_were_rounded_to_the_nearest_is_not_resumed(options):
    file = offleash.train("grpo", **options | {"steps": 1}, precision="bfloat16").run / "config.json"
    config = json.loads(file.read_text())
    config |= {"format_version": 1, "anchor": 0, "changes": []}
    file.write_text(json.dumps(config))
    with pytest.raises(offleash.OffleashError, match="rounded so that small updates show"):
        offleash.train("grpo", **options)
    file.write_text(json.dumps(config | {"bfloat16_rounding": "unbiased"}))
    assert offleash.train("grpo", **options).steps == options["steps"]


@pytest.mark.parametrize(("first", "then"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_a_samples_file_goes_on_in_the_precision_that_it_had(options, tmp_path, monkeypatch, first, then):
    asked = {name: options[name] for name in ("model", "data", "device", "max_new_tokens")}
    for samples, default in enumerate((first, then), 1):
        monkeypatch.setattr(engines, "default_precision", lambda *_, default=default, **__: default)
        offleash.evaluate(**asked, out=tmp_path / "samples.jsonl", samples=samples)
    rows = tiny.rows(tmp_path / "samples.jsonl")
    assert len(rows) == 40 and {row.get("precision", "float32") for row in rows} == {first}


def test_the_check_of_the_fast_path_is_as_strict_in_bfloat16():
    odd = tiny.model().bfloat16()
    odd.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 1.003)
    assert "other probabilities" in make_policy(odd)[1]
    assert [make_policy(tiny.model(name).bfloat16(), torch.bfloat16)[1] for name in tiny.FAST] == [
        None
    ] * len(tiny.FAST)


@DEVICES
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_run_computes_in_bfloat16_and_keeps_float32(options, tmp_path, device, lora_rank):
    tiny.model().bfloat16().save_pretrained(tmp_path / "stored")
    tiny.tokenizer().save_pretrained(tmp_path / "stored")
    options |= {"model": tmp_path / "stored", "device": device, "lora_rank": lora_rank, "precision": "BF16"}
    types = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, *_: types.update(
            weight.dtype for weight in module.parameters() if weight.grad is not None
        )
    ):
        result = offleash.train("grpo", **options, batch_tokens=8)
    assert types == {torch.bfloat16} and result.metrics[0]["kl"] < 1e-4
    assert all(row["sampling/sampling_logp_difference/mean"] < 0.05 for row in result.metrics)
    assert all(
        row["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=0.02) for row in result.metrics
    )
    [weights] = map(load_file, result.model.glob("*.safetensors"))
    assert all(
        w.dtype == torch.float32 and not torch.equal(w, w.bfloat16().float()) for w in weights.values()
    )
    assert len(offleash.train("grpo", **options | {"steps": 4, "precision": "float32"}).metrics) == 4


@pytest.mark.parametrize("loss", [LogLikelihood(), Clipped(0.2, 0.2)])
def test_the_correction_is_the_capped_ratio_of_each_token(loss):
    model, learner = tiny.model(), Learner(tiny.policy(), importance_cap=2.0)
    prompt, ids, gaps = (7, 8), (9, 10, 11, 12), torch.tensor([0.0, -1.0, 0.5, 200.0])
    logprobs = tiny.ordinary_logprobs(model, prompt, ids)
    turns = (Turn(ids, logprobs=tuple((logprobs - gaps).tolist())),)
    sampled, copied = (tiny.rollout(prompt=prompt, turns=turns, copy_of=key) for key in (None, "1-0-0"))
    terms = [Term(sampled, loss, 3.0, 4), Term(copied, loss, 1.0, 4)]
    learner.accumulate(terms, learner.score(map(continuation_of, terms)))
    ratios = torch.tensor([1, 0.367879, 1.648721, 2])
    (-((3 * ratios + 1) * logprobs).sum() / 8).backward()
    torch.testing.assert_close(
        tiny.gradients(learner.policy.model), tiny.gradients(model), atol=1e-5, rtol=1e-3
    )


def requests():
    generator = random.Random(1)
    prompts = [tiny.words(length, generator) for length in (1, 9, 3)]
    return [Request(prompt, generator.randrange(10**9)) for prompt in prompts for _ in range(4)]


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_multi_step_decoding_samples_the_same_tokens(architecture, monkeypatch):
    sampler, sampling = (
        fast.FastSampler(tiny.policy(architecture), range(4), 80_000),
        SamplingParams(37, 0.8, 0.95),
    )
    single = list(sampler.sample(requests(), sampling))
    monkeypatch.setattr(batch, "DECODE_STEPS_ON_A_CPU", batch.DECODE_STEPS_ON_A_GPU)
    for ours, theirs in zip(sampler.sample(requests(), sampling), single, strict=True):
        assert (ours.ids, ours.stop) == (theirs.ids, theirs.stop)
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
    assert {completion.stop for completion in single} == {"end", "length"}


class Crossings(TorchFunctionMode):
    """This mode counts the calls that would make the host wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        reads = ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__", "nonzero")
        self.count += function.__name__ in (*reads, "tensor", "new_tensor", "as_tensor")
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("architecture", tiny.FAST)
def test_multi_step_decoding_does_not_synchronise_once_a_token(architecture, monkeypatch):
    monkeypatch.setattr(batch, "DECODE_STEPS_ON_A_CPU", 16)
    sampler, counts = fast.FastSampler(tiny.policy(architecture), (), 1e8), []
    for tokens in (1, 16, 17):
        with Crossings() as crossings:
            list(sampler.sample(requests(), SamplingParams(tokens, 0.8, 0.9, 20)))
        counts.append(crossings.count)
    assert counts[0] == counts[1] < counts[2]


@NEEDS_CUDA
def test_cuda_agrees_that_it_is_not_synchronised_once_a_token():
    sampler, counts = fast.FastSampler(tiny.policy().cuda(), (), 1e8), []
    for tokens in (1, 1, 16):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning) as synchronisations:
                list(sampler.sample(requests(), SamplingParams(tokens)))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        counts.append(len(synchronisations))
    assert counts[1] == counts[2]


@pytest.mark.skipif(not matmul.has_bfloat16_units(), reason="needs units for bfloat16")
def test_attention_by_products_does_not_round_large_scores():
    """Qwen2's queries and keys have large biases. Their scores, near 1,000, are 4 apart in bfloat16."""
    torch.manual_seed(0)
    query, key, value = (torch.randn(40, heads, 16).bfloat16() for heads in (4, 2, 2))
    query[..., 0] = key[..., 0] = 64
    exact, ours = (
        [each.to(dtype).requires_grad_() for each in (query, key, value)]
        for dtype in (torch.double, torch.bfloat16)
    )
    layout, pull = PackedLayout([Segment((), range(40))], torch.device("cpu")), torch.randn(40, 4, 16)
    results = [layout.attend(Layer(0, 0.25, None, None), *states) for states in (exact, ours)]
    for result in results:
        (result * pull).sum().backward()
    assert (results[0] - results[1]).norm() < 0.01 * results[0].norm()
    assert (ours[2].grad - exact[2].grad).norm() < 0.01 * ours[2].grad.norm()
