"""The Llama-style decoder layer, as one function of its weights, for sampling and for the update.

The residual stream and the norms are in float32, and all else is in the dtype of the weights. The update passes the
model's own weights. The sampler may pass a copy, in which queries, keys and values come from one matmul, gate and up
from another, and any LoRA is merged.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from offleash.engine.kernels.attention import AttentionLayout, Layer
from offleash.engine.kernels.compiling import USUAL_ROWS, mark_dynamic, run_compiled
from offleash.engine.kernels.linear import Linear, is_plain, joined
from offleash.engine.swapping import LLAMA_FAMILY, Forwards, is_hooked

_LAYERS = {f"{name}DecoderLayer" for name in LLAMA_FAMILY}

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
LayerFunction = Callable[["LayerWeights", Tensor, Tensor, Tensor, Layer, Any], Tensor]
"""Runs `decoder_layer`, with the attention that a layout has for that layer."""


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float

    @classmethod
    def of(cls, norm: Any) -> "Norm":
        return cls(norm.weight, norm.variance_epsilon)

    def __call__(self, states: Tensor) -> Tensor:
        states, weight = states.float(), self.weight.float()
        if torch.compiler.is_compiling() or not states.is_cpu:
            normed = functional.rms_norm(states, weight.shape, weight, self.epsilon)
        elif torch.is_grad_enabled():
            normed = _RMSNorm.apply(states, weight, self.epsilon)  # type: ignore[no-untyped-call]
        else:
            normed = (states * _inverse_rms(states, self.epsilon)).mul_(weight)
        return normed.to(self.weight.dtype)


def _inverse_rms(states: Tensor, epsilon: float) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
    return norms.square_().div_(states.shape[-1]).add_(epsilon).rsqrt_()


class _RMSNorm(torch.autograd.Function):
    """torch has a kernel for RMSNorm's backward pass only on CUDA. It is LayerNorm's without the centring."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = _inverse_rms(inputs, epsilon)
        ctx.save_for_backward(inputs, weight, scale)
        return (inputs * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, scale = ctx.saved_tensors
        gradient, wanted = gradient.contiguous(), [True, ctx.needs_input_grad[1], False]
        grad_inputs, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, inputs, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        centring = (gradient @ weight)[..., None].mul_(scale).div_(len(weight))
        return grad_inputs.add_(centring), grad_weight, None


class LayerWeights(NamedTuple):
    attention_norm: Norm
    query_key_value: tuple[Linear, ...]
    """Three, or one that has their outputs side by side."""
    heads: tuple[int, int, int]
    head_norms: tuple[Norm, ...]
    """Qwen3 has one for the queries and one for the keys."""
    output: Linear
    mlp_norm: Norm
    gate_up: tuple[Linear, ...]
    activation: Callable[[Tensor], Tensor]
    down: Linear

    @classmethod
    def of(cls, layer: Any) -> "LayerWeights":
        attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
        return cls(
            Norm.of(layer.input_layernorm),
            tuple(map(Linear.of, (attention.q_proj, attention.k_proj, attention.v_proj))),
            (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads),
            tuple(
                Norm.of(getattr(attention, name)) for name in ("q_norm", "k_norm") if hasattr(attention, name)
            ),
            Linear.of(attention.o_proj),
            Norm.of(layer.post_attention_layernorm),
            (Linear.of(mlp.gate_proj), Linear.of(mlp.up_proj)),
            mlp.act_fn,
            Linear.of(mlp.down_proj),
        )

    def copied_for(self, rows: int) -> "LayerWeights":
        """Return a copy that is quickest for sampling so many rows."""
        return self._replace(
            query_key_value=(joined(self.query_key_value, rows),),
            output=joined([self.output], rows),
            gate_up=(joined(self.gate_up, rows),),
            down=joined([self.down], rows),
        )


def decoder_layer(weights: LayerWeights, hidden: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
    """`hidden` is [tokens, width], and the angles are those of `rotary_angles`."""
    normed = weights.attention_norm(hidden)
    projected = [each(normed).unflatten(1, (-1, cos.shape[2])) for each in weights.query_key_value]
    query, key, value = projected if len(projected) == 3 else projected[0].split_with_sizes(weights.heads, 1)
    if weights.head_norms:
        query, key = weights.head_norms[0](query), weights.head_norms[1](key)
    attended = attend(_rotated(query, cos, sin), _rotated(key, cos, sin), value)
    hidden = hidden + weights.output(attended.flatten(1))

    normed = weights.mlp_norm(hidden)
    projected = [each(normed) for each in weights.gate_up]
    gate, up = projected if len(projected) == 2 else projected[0].chunk(2, 1)
    return hidden + weights.down(gate, weights.activation, up)


def rotary_angles(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Turn the model's angles into [tokens, 1, width], with the first half of the sines negated."""
    first, second = sin.chunk(2, -1)
    return cos.transpose(0, 1), torch.cat([-first, second], -1).transpose(0, 1)


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    return (heads * cos).addcmul_(torch.cat([second, first], -1), sin)


def llama_layers(model: Any) -> list[Any]:
    """Return the model's decoder layers if `decoder_layer` can stand in for all of them, and otherwise none."""
    layers = [each for each in model.modules() if type(each).__name__.removeprefix("FSDP") in _LAYERS]
    parts = [pair for layer in layers for pair in layer.named_modules()]
    parts += [("norm", model.base_model.norm)] if layers else []
    if (
        len(layers) != model.config.get_text_config().num_hidden_layers
        or not hasattr(model.base_model, "rotary_emb")
        or is_hooked(model.base_model.rotary_emb)
        or any(
            part._backward_hooks or part._backward_pre_hooks or "forward" in vars(part) for _, part in parts
        )
        or not all(is_plain(part) for name, part in parts if name.endswith("_proj"))
    ):
        return []
    return layers


def eagerly(
    weights: LayerWeights, hidden: Tensor, cos: Tensor, sin: Tensor, layer: Layer, layout: AttentionLayout
) -> Tensor:
    return decoder_layer(weights, hidden, cos, sin, partial(layout.attend, layer))


def compiled_around_attention(
    weights: LayerWeights, hidden: Tensor, cos: Tensor, sin: Tensor, layer: Layer, layout: AttentionLayout
) -> Tensor:
    """Compile what comes before and after attention, whose blocks differ from one batch to the next."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        attended = layout.attend(layer, query, key, value)
        mark_dynamic([(attended, {0: USUAL_ROWS})])
        return attended

    dynamic = ((each, {0: USUAL_ROWS}) for each in (hidden, cos, sin))
    return run_compiled(decoder_layer, weights, hidden, cos, sin, attend, dynamic=dynamic)


def forward_of(
    layer: Any, copy: LayerWeights | None, function: LayerFunction = eagerly
) -> Callable[..., Tensor]:
    """Return a replacement for the layer's `forward`. It reads the layer's weights as it runs, as FSDP needs."""
    attention = layer.self_attn
    window = getattr(attention, "sliding_window", getattr(attention.config, "sliding_window", None))
    described = Layer(attention.layer_idx, attention.scaling, window, None)

    def forward(
        hidden: Tensor, *, position_embeddings: Sequence[Tensor], layout: AttentionLayout, **_: Any
    ) -> Tensor:
        run, (cos, sin) = partial(function, copy or LayerWeights.of(layer)), position_embeddings
        if layer.gradient_checkpointing and torch.is_grad_enabled():
            run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
        return run(hidden.squeeze(0).float(), cos, sin, described, layout)[None]

    return forward


def layer_forwards(
    model: Any, layers: Sequence[Any], function: LayerFunction, copied_for: int | None
) -> Forwards:
    """Return the forward passes with which the model's body runs these layers by `decoder_layer`."""
    body: Any = model.base_model
    stock_angles = body.rotary_emb.forward
    forwards: dict[nn.Module, Callable[..., Any]] = {
        layer: forward_of(
            layer, LayerWeights.of(layer).copied_for(copied_for) if copied_for else None, function
        )
        for layer in layers
    }
    forwards[body.rotary_emb] = lambda *given, **named: rotary_angles(*stock_angles(*given, **named))
    forwards[body.norm] = lambda hidden: Norm.of(body.norm)(hidden)
    return forwards
