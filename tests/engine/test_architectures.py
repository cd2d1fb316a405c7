"""These tests compare the sampler and the learner with each architecture's ordinary forward pass."""

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from stock import assert_gradients_match, assert_samples_match, uneven_terms

from offleash.engine.devices import choose_device
from offleash.engine.kernels import head, layer, matmul
from offleash.engine.policy import FastPolicy
from offleash.engine.sampling.base import Request, SamplingParams
from offleash.engine.sampling.fast import FastSampler
from offleash.engine.selfcheck import make_policy
from offleash.engine.trainable import checkpoint_activations

EVERY = [*tiny.FAST, *tiny.PLAIN]


@pytest.mark.parametrize("architecture", EVERY)
def test_each_takes_the_path_that_serves_it_exactly(architecture):
    policy, plain_path_reason = make_policy(tiny.model(architecture))
    assert isinstance(policy, FastPolicy) == (plain_path_reason is None) == (architecture in tiny.FAST)


@pytest.mark.parametrize("architecture", EVERY)
def test_packed_gradients(architecture):
    assert_gradients_match(tiny.policy(architecture), tiny.model(architecture))


@pytest.mark.parametrize("architecture", EVERY)
def test_sampled_logprobs(architecture):
    assert_samples_match(tiny.policy(architecture), tiny.model(architecture))


@pytest.mark.parametrize("cache_bytes", [1e5, 1e9])
def test_completions_that_diverge_late_are_as_they_would_be_alone(cache_bytes):
    sampler, cold = FastSampler(tiny.policy(), range(8), cache_bytes), SamplingParams(70, temperature=0.1)
    requests = [Request((9, 10, last), seed, 70 - 3 * seed) for last in (11, 12, 13) for seed in range(8)]
    completions = list(sampler.sample(requests, cold))
    assert (
        len({tuple(completion.ids[:4]) for completion in completions})
        < len({tuple(completion.ids[:40]) for completion in completions})
        > 12
    )
    for completion in completions:
        (alone,) = sampler.sample([completion.request], cold)
        assert completion.ids == alone.ids and completion.logprobs == pytest.approx(alone.logprobs, abs=1e-3)


@pytest.mark.parametrize("batch_tokens", [1, 30, 10_000])
def test_the_gradient_does_not_depend_on_the_split(batch_tokens):
    assert_gradients_match(tiny.policy(), tiny.model(), batch_tokens)


@pytest.mark.parametrize("architecture", ["gemma2", "granite", "phi"])
@pytest.mark.parametrize("kept", [0, 10**9])
def test_logits_in_many_slices(architecture, kept, monkeypatch):
    monkeypatch.setattr(head, "LOGITS_IN_A_SLICE", 1000)
    monkeypatch.setattr(head, "NARROWEST_SLICE", 1)
    monkeypatch.setattr(head, "LOGITS_KEPT", kept)
    assert_gradients_match(tiny.policy(architecture), tiny.model(architecture))


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "phi"])
@pytest.mark.parametrize("mkl_is_slow", [False, True])
def test_the_products_that_large_weights_take(architecture, mkl_is_slow, monkeypatch):
    monkeypatch.setattr(matmul, "SMALLEST_WEIGHT", 0)
    monkeypatch.setattr(matmul, "mkl_is_slow", lambda: mkl_is_slow)
    assert_samples_match(tiny.policy(architecture), tiny.model(architecture))
    assert_gradients_match(tiny.policy(architecture), tiny.model(architecture))


@pytest.mark.skipif(not matmul.prepacks_weights(torch.device("cpu")), reason="needs an x86 processor")
@pytest.mark.parametrize(
    ("architecture", "adapter"),
    [
        *(("qwen2", adapter) for adapter in (None, {}, {"lora_bias": True})),
        *(("qwen3", adapter) for adapter in (None, {"use_rslora": True})),
        *(("llama", adapter) for adapter in (None, {"use_dora": True})),
        ("mistral", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_fused_layers_do_as_the_stock_ones_do(architecture, adapter):
    def trained():
        model = tiny.model(architecture)
        if adapter is not None:
            model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", **adapter))
        for weight in model.parameters():  # Norms, biases and adapters all start out doing nothing.
            weight.data += 0.1 * torch.randn_like(weight)
        return model

    policy, _ = make_policy(trained())
    assert policy.fuses == (adapter in (None, {}, {"use_rslora": True}))
    assert_samples_match(policy, trained())
    assert_gradients_match(policy, trained())
    torch.testing.assert_close(policy.model.state_dict(), trained().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("part", ["0.mlp", "1.mlp.down_proj", "1.self_attn.k_proj", "2.mlp"])
def test_a_layer_that_does_more_is_not_fused(part, monkeypatch):
    monkeypatch.setattr(matmul, "SMALLEST_WEIGHT", 0)

    def odd_model():
        model = tiny.model(num_hidden_layers=3)
        model.model.layers.get_submodule(part).register_forward_hook(lambda _, __, states: states * 1.1)
        return model

    policy, plain_path_reason = make_policy(odd_model())
    assert plain_path_reason is None and not policy.fuses
    assert_samples_match(policy, odd_model())
    assert_gradients_match(policy, odd_model())


def only_biases(model):
    for name, weight in model.named_parameters():
        weight.requires_grad_(name.endswith("bias"))


def doubled_gradient(model):
    down = model.model.layers[1].mlp.down_proj
    down.register_full_backward_hook(lambda _, to_inputs, __: (2 * to_inputs[0],))


def own_forward(model):
    up = model.model.layers[0].mlp.up_proj
    up.forward = lambda states: 2 * states @ up.weight.T


def in_place(model):
    model.model.layers[0].self_attn.k_proj.register_forward_hook(lambda _, __, states: states.mul_(1.1))


@pytest.mark.parametrize(
    ("change", "config"),
    [
        (only_biases, {"attention_bias": True, "mlp_bias": True}),
        (in_place, {"attention_bias": True}),
        (doubled_gradient, {}),
        (own_forward, {}),
        (id, {"hidden_act": "prelu"}),
    ],
)
def test_unusual_layers_keep_their_gradients(change, config, monkeypatch):
    monkeypatch.setattr(matmul, "SMALLEST_WEIGHT", 0)
    monkeypatch.setattr(matmul, "mkl_is_slow", lambda: change is only_biases)
    ours, ordinary = models = [tiny.model(**config) for _ in range(2)]
    for model in models:
        change(model)
    assert_gradients_match(make_policy(ours)[0], ordinary)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "bloom"])
@pytest.mark.parametrize("large", [0, 10**9])
def test_activation_checkpointing_recomputes_and_keeps_dropout_off(architecture, large, monkeypatch):
    monkeypatch.setattr(matmul, "SMALLEST_WEIGHT", large)
    dropout = {"hidden_dropout": 0.5, "attention_dropout": 0.5}
    policy, calls = tiny.policy(architecture, **dropout), []
    checkpoint_activations(policy.model)
    norm = next(
        module for name, module in policy.named_modules() if name.endswith(("input_layernorm", "ln_1"))
    )
    norm.register_forward_pre_hook(lambda *_: calls.append(1))
    stock = layer.Norm.__call__
    # Our own layer reads the norm's weight, and does not call the module.
    monkeypatch.setattr(
        layer.Norm,
        "__call__",
        lambda own, states: calls.extend([1] * (own.weight is norm.weight)) or stock(own, states),
    )
    assert_gradients_match(policy, tiny.model(architecture, **dropout), 10_000)
    assert len(calls) == 2 * (1 if architecture in tiny.FAST else len(uneven_terms()))
    policy.zero_grad()
    assert_gradients_match(policy, tiny.model(architecture, **dropout), 30)


def test_an_unforeseen_change_to_the_logits_is_caught():
    def odd_model():
        model = tiny.model()
        model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 1.1)
        return model

    policy, plain_path_reason = make_policy(odd_model())
    assert "other probabilities" in plain_path_reason
    assert_gradients_match(policy, odd_model())


def test_a_window_that_attention_is_not_told_of_is_caught():
    assert "configuration" in make_policy(tiny.model(sliding_window=100))[1]


@pytest.mark.skipif(choose_device("auto").type == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("architecture", tiny.FAST)
def test_on_a_gpu(architecture):
    policy, plain_path_reason = make_policy(tiny.model(architecture).to(choose_device("auto")))
    assert plain_path_reason is None
    assert_samples_match(policy, tiny.model(architecture))
    assert_gradients_match(policy, tiny.model(architecture))
