"""Llama-style decoder layers for CPU sampling, fused into a quarter of the stock operations.

With a small batch, dispatching an operation costs about as much as computing it. So queries, keys and values come
from one matmul, gate and up from another, and a LoRA adapter is merged into the sampler's copy of the weights. The
residual stream and the norms are in float32, and all else is in the dtype of the weights.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from offleash.engine.kernels.attention import AttentionLayout
from offleash.engine.kernels.head import centred
from offleash.engine.kernels.matmul import large_linears, prepacked_linear
from offleash.engine.kernels.rotary import layer_of, rotated
from offleash.engine.kernels.rounding import rounded
from offleash.engine.swapping import LLAMA_FAMILY, Forwards

_FUSABLE = {f"{name}DecoderLayer" for name in LLAMA_FAMILY}


def fusable_layers(model: nn.Module) -> list[nn.Module]:
    """Return the Llama-style decoder layers whose projections are all plain linear or LoRA layers."""
    return [
        layer
        for layer in model.modules()
        if type(layer).__name__ in _FUSABLE
        and all(_is_plain(part) for name, part in layer.named_modules() if name.endswith("_proj"))
    ]


@torch.no_grad()
def sampling_forwards(model: Any, rows: int, *, fuses: bool) -> Forwards:
    """Return forward passes that are tuned for so many rows, and compute with a copy of the current weights."""
    forwards: dict[nn.Module, Callable[..., Tensor]] = {}
    if fuses:
        forwards |= {layer: FusedLayer(layer, rows) for layer in fusable_layers(model)}
    if fuses and model.dtype == torch.bfloat16:
        head = model.get_output_embeddings()
        forwards[model.base_model.norm] = _fused_rms_norm(model.base_model.norm)
        forwards[head] = prepacked_linear(centred(head.weight)(slice(None)), head.bias, rows)
    covered = {part for module in forwards for part in module.modules()}
    return forwards | {
        linear: prepacked_linear(linear.weight, linear.bias, rows)
        for linear in large_linears(model)
        if linear not in covered
    }


class FusedLayer:
    """Replaces a decoder layer's `forward`, using a copy of its current weights."""

    @torch.no_grad()
    def __init__(self, layer: Any, rows: int) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._activation, self._attention, self._width = mlp.act_fn, layer_of(attention), attention.head_dim
        self._heads = [attention.config.num_attention_heads, attention.config.num_key_value_heads]
        self._norms = [
            _fused_rms_norm(norm) for norm in (layer.input_layernorm, layer.post_attention_layernorm)
        ]
        self._head_norms = [
            _fused_rms_norm(getattr(attention, name))
            for name in ("q_norm", "k_norm")
            if hasattr(attention, name)
        ]
        self._query_key_value, self._output, self._gate_up, self._down = (
            prepacked_linear(*_joined(projections), rows)
            for projections in (
                (attention.q_proj, attention.k_proj, attention.v_proj),
                (attention.o_proj,),
                (mlp.gate_proj, mlp.up_proj),
                (mlp.down_proj,),
            )
        )

    def __call__(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], layout: AttentionLayout, **_: Any
    ) -> Tensor:
        hidden = hidden[0].float()
        heads = self._query_key_value(self._norms[0](hidden)).view(hidden.shape[0], -1, self._width)
        query_key, value = heads.split_with_sizes([sum(self._heads), self._heads[1]], 1)
        if self._head_norms:
            for norm, part in zip(self._head_norms, query_key.split_with_sizes(self._heads, 1), strict=True):
                part.copy_(norm(part.float()))
        query, key = rotated(query_key, *position_embeddings).split_with_sizes(self._heads, 1)
        attended = layout.attend(self._attention, query, key, value)
        hidden = self._output(attended.flatten(1)).float().add_(hidden)
        gate, up = self._gate_up(self._norms[1](hidden)).chunk(2, 1)
        return self._down(self._activation(gate).mul_(up)).float().add_(hidden)[None]


def _fused_rms_norm(norm: Any) -> Callable[[Tensor], Tensor]:
    """Return the module's RMSNorm in fewer operations than the training kernel, for inputs in float32.

    It uses the identity x / √(mean(x²) + ε) = √width · x / hypot(‖x‖, √(width · ε)).
    """
    root, dtype = len(norm.weight) ** 0.5, norm.weight.dtype
    weight, floor = norm.weight.float() * root, torch.full((), root * norm.variance_epsilon**0.5)

    def forward(states: Tensor) -> Tensor:
        length: Tensor = torch.linalg.vector_norm(states, dim=-1, keepdim=True).hypot_(floor)
        normed: Tensor = (states * weight).div_(length)
        return normed.to(dtype)

    return forward


def _is_plain(projection: Any) -> bool:
    """Return whether the projection is a linear layer, with at most an ordinary LoRA adapter."""
    if type(projection) is nn.Linear:
        return True
    return (
        type(projection).__module__ == "peft.tuners.lora.layer"
        and type(projection.base_layer) is nn.Linear
        and not (projection.lora_variant or any(projection.lora_bias.values()))
        and not (projection.merged or projection.disable_adapters)
    )


def _joined(projections: tuple[Any, ...]) -> tuple[Tensor, Tensor | None]:
    """Return the weight and bias of one linear layer that computes all of the projections, LoRA included."""
    weight = torch.cat([each.weight for each in projections])
    for part, each in zip(weight.split([len(each.weight) for each in projections]), projections, strict=True):
        for name in getattr(each, "active_adapters", ()):
            if name in each.lora_A:
                up, down = each.lora_B[name].weight.float(), each.lora_A[name].weight.float()
                part.copy_(rounded(part.float().addmm_(up, down, alpha=each.scaling[name]), part.dtype))
    return weight, None if projections[0].bias is None else torch.cat([each.bias for each in projections])
