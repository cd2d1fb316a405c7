"""Llama-style attention that applies RoPE in half the stock operations, and with no copies."""

from typing import Any

import torch
from torch import Tensor

from offleash.engine.kernels.attention import AttentionLayout, Layer


def layer_of(attention: Any) -> Layer:
    window = getattr(attention, "sliding_window", getattr(attention.config, "sliding_window", None))
    return Layer(attention.layer_idx, attention.scaling, window, None)


def rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE outside autograd. `heads` is [tokens, heads, width], and the angles are [1, tokens, width]."""
    result = heads * cos.transpose(0, 1)
    (first, second), sines, halves = heads.chunk(2, -1), sin.transpose(0, 1).chunk(2, -1), result.chunk(2, -1)
    halves[0].addcmul_(second, sines[0], value=-1)
    halves[1].addcmul_(first, sines[1])
    return result


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return rotated(heads, cos, sin)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.angles
        return rotated(gradient, cos, -sin.roll(sin.shape[-1] // 2, -1)), None, None


def attend(
    attention: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    *,
    layout: AttentionLayout,
    **_: Any,
) -> tuple[Tensor, None]:
    """Replaces an attention module's stock `forward` in training."""
    hidden = hidden_states.squeeze(0)
    query, key, value = (
        projection(hidden).view(len(hidden), -1, attention.head_dim)
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    query, key = (_Rotation.apply(each, *position_embeddings) for each in (query, key))  # type: ignore[no-untyped-call]
    return attention.o_proj(layout.attend(layer_of(attention), query, key, value).flatten(1))[None], None
