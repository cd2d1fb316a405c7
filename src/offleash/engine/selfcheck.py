"""The self-check runs the fast path beside a model's own forward pass, and uses it only if they agree."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from offleash.engine.families import positions_depend_on_batch, unpackable_layers
from offleash.engine.kernels.attention import IMPLEMENTATION, AttentionLayout, Layer, PackedLayout, Segment
from offleash.engine.kernels.compiling import compiling
from offleash.engine.kernels.layer import (
    LayerFunction,
    LayerWeights,
    compiled_around_attention,
    eagerly,
    forward_of,
    llama_layers,
    rotary_angles,
)
from offleash.engine.packing import Continuation, Packed, pack
from offleash.engine.policy import ChunkedPolicy, FastPolicy, Policy
from offleash.engine.quantised import is_quantised
from offleash.engine.swapping import is_hooked, swapped

_TOLERANCE = 2e-3  # This is in nats. Rounding alone stays below a tenth of this.
# These are relative to what the layer adds to the residual stream.
_LAYER_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 5e-2, torch.float16: 1e-2}
_GRADIENT_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.2, torch.float16: 0.1}
_NARROW = (torch.bfloat16, torch.float16)


def make_policy(model: Any, precision: torch.dtype = torch.float32) -> tuple[Policy, str | None]:
    """Return the fast policy and None, or a plain policy and the reason why the fast one cannot be used."""
    plain = Policy(model)
    language_model = plain.language_model
    usual = language_model.config._attn_implementation
    config = language_model.config.get_text_config()
    # Of the stock implementations, only the eager one caps attention scores.
    if getattr(config, "attn_logit_softcapping", None):
        language_model.set_attn_implementation(usual := "eager")
    rounded = any(weight.dtype in _NARROW for weight in model.parameters())
    with InFloat32() if rounded else nullcontext():
        plain_path_reason = _known_obstacle(language_model, config) or _disagreement(plain, config)
    if plain_path_reason is None:
        return FastPolicy(model, fuses=_equals_fused(language_model, precision)), None
    language_model.set_attn_implementation(usual)
    with InFloat32() if rounded else nullcontext():
        return ChunkedPolicy(model) if _equals_chunked(plain, config) else plain, plain_path_reason


def _known_obstacle(model: Any, config: Any) -> str | None:
    """Return a reason against the fast path that a short trial would not reveal, if there is one."""
    if others := unpackable_layers(config):
        return f"it has layers of type {', '.join(sorted(others))}"
    if positions_depend_on_batch(config):
        return "its position encoding depends on the longest sequence in a batch"
    if type(model.get_output_embeddings()) is not nn.Linear:
        return "its output layer is not a plain linear one"
    if not model.is_backend_compatible():
        return "its attention cannot be replaced"
    return None


def _trial_batch(plain: Policy, config: Any) -> Packed:
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(config.vocab_size, (24,), generator=generator).tolist()
    prompt = tuple(tokens[:8])
    return pack(
        [Continuation.whole(prompt, tuple(tokens[start : start + 8])) for start in (8, 16)], plain.device
    )


@torch.no_grad()
def _equals_chunked(plain: Policy, config: Any) -> bool:
    """Return whether the model's logits are just its output layer applied to its body's last hidden state."""
    if type(plain.language_model.get_output_embeddings()) is not nn.Linear:
        return False
    batch = _trial_batch(plain, config)
    try:
        return torch.allclose(
            ChunkedPolicy(plain.model)(batch, 1.0), plain(batch, 1.0), rtol=0, atol=_TOLERANCE
        )
    except Exception:  # The model's own forward pass still works.
        return False


@torch.no_grad()
def _disagreement(plain: Policy, config: Any) -> str | None:
    """Run both paths on a small random batch, and return how they differ, or None if they agree."""
    batch = _trial_batch(plain, config)
    expected = plain(batch, 1.0)
    recorder = _WindowRecorder(batch.layout)
    try:
        plain.language_model.set_attn_implementation(IMPLEMENTATION)
        actual = FastPolicy(plain.model)(replace(batch, layout=recorder), 1.0)
    except Exception as error:  # Whatever went wrong, the plain path still works.
        return f"a trial of it raised {type(error).__name__}"
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    windows = [(index, window if kind == "sliding_attention" else None) for index, kind in enumerate(kinds)]
    if recorder.windows != windows:
        return "its layers do not attend as its configuration says"
    if not torch.allclose(actual, expected, rtol=0, atol=_TOLERANCE):
        return "a trial of it gave other probabilities than the model's own forward pass"
    return None


def _equals_fused(model: Any, precision: torch.dtype) -> bool:
    """Return whether our layers match the model's, in float32 and in the run's precision.

    A hook or a newer `transformers` may change a layer, and a processor's bfloat16 kernels are not those of another.
    """
    if not (layers := llama_layers(model)):
        return False
    hooked = [layer for layer in layers if any(map(is_hooked, layer.modules()))]
    try:
        return all(
            _layer_agrees(layer, dtype)
            for layer in dict.fromkeys([layers[0], layers[-1], *hooked])
            for dtype in dict.fromkeys([torch.float32, precision])
        )
    except Exception:  # The stock layers still work.
        return False


@torch.no_grad()
def _layer_agrees(layer: Any, dtype: torch.dtype) -> bool:
    """Compare our layer, on the model's weights and on the sampler's copy, with the stock one in float32."""
    generator, tokens, device = torch.Generator().manual_seed(0), 4, layer.input_layernorm.weight.device
    layout = PackedLayout([Segment(range(0), range(tokens))], device)
    hidden = torch.randn(1, tokens, layer.hidden_size, generator=generator).to(device)
    cos, sin = torch.rand(2, 1, tokens, layer.self_attn.head_dim, generator=generator).to(device, dtype)
    if any(weight.dtype != dtype for weight in layer.parameters()):
        layer = copy.deepcopy(layer).to(dtype)
    with InFloat32():
        expected = layer(hidden, position_embeddings=(cos, sin), layout=layout)
    own, allowed = LayerWeights.of(layer), _LAYER_TOLERANCES[dtype] * (expected - hidden).norm()
    for weights in (own,) if is_quantised(own.down.weight) else (own, own.copied_for(tokens)):
        with swapped({layer: forward_of(layer, weights)}):
            actual = layer(hidden, position_embeddings=rotary_angles(cos, sin), layout=layout)
        if not (actual - expected).norm() <= allowed:
            return False
    return True


def compile_update(policy: FastPolicy) -> str | None:
    """Compile the update's layer, and keep it if its gradient is the eager one's. Otherwise return why not."""
    batch = _trial_batch(policy, policy.language_model.config.get_text_config())
    first_layer = llama_layers(policy.language_model)[0]

    def gradient(function: LayerFunction) -> Tensor:
        try:
            with swapped(policy.layer_forwards(function)):
                policy(batch, 1.0).sum().backward()
            return torch.cat(
                [each.grad.flatten() for each in first_layer.parameters() if each.grad is not None]
            )
        finally:
            policy.zero_grad()

    try:
        expected = gradient(eagerly)
        with compiling():
            actual = gradient(compiled_around_attention)
    except Exception as error:  # Whatever went wrong, the eager layer still works.
        return f"a trial raised {type(error).__name__}"
    allowed = _GRADIENT_TOLERANCES[policy.language_model.dtype] * expected.norm()
    policy.compiles_update = bool((actual - expected).norm() <= allowed)
    return None if policy.compiles_update else "a trial gave another gradient than eager code"


class InFloat32(TorchFunctionMode):
    """Casts each tensor to float32 as it is used, since rounding to 16 bits would hide a difference."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(tensor: Tensor) -> Tensor:
            return tensor.float() if tensor.dtype in _NARROW else tensor

        args, kwargs = tree_map_only(Tensor, widen, (args, kwargs or {}))
        return function(*args, **kwargs)


class _WindowRecorder:
    """A layout that records the index and sliding window of each layer that calls it."""

    def __init__(self, layout: AttentionLayout) -> None:
        self._layout = layout
        self.windows: list[tuple[int, int | None]] = []

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.windows.append((layer.index, layer.window or None))
        return self._layout.attend(layer, query, key, value)
