"""Llama's layer and its kin, for sampling on a CPU, in a quarter of the stock layer's operations.

With a few rows, starting an operation costs about as much as doing it. So queries, keys and values come from one
product, gate and up from another, and an adapter is added into the sampler's copy of the weights.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from offleash.engine.attention import Layer, Layout
from offleash.engine.matmul import laid_out

_KIN = {f"{name}DecoderLayer" for name in ("Llama", "Mistral", "Qwen2", "Qwen3")}


def fusable_layers(model: nn.Module) -> list[nn.Module]:
    return [
        layer
        for layer in model.modules()
        if type(layer).__name__ in _KIN
        and all(_is_plain(part) for name, part in layer.named_modules() if name.endswith("_proj"))
    ]


class FusedLayer:
    """It stands in for the layer's `forward`, with the weights as they are now."""

    @torch.no_grad()
    def __init__(self, layer: Any, rows: int) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._stock, self._width = layer, attention.head_dim
        self._heads = [attention.config.num_attention_heads, attention.config.num_key_value_heads]
        window = getattr(attention, "sliding_window", getattr(attention.config, "sliding_window", None))
        self._how = Layer(attention.layer_idx, attention.scaling, window, None)
        self._query_key_value, self._output, self._gate_up, self._down = (
            laid_out(*_joined(projections), rows)
            for projections in (
                (attention.q_proj, attention.k_proj, attention.v_proj),
                (attention.o_proj,),
                (mlp.gate_proj, mlp.up_proj),
                (mlp.down_proj,),
            )
        )

    def __call__(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], layout: Layout, **_: Any
    ) -> Tensor:
        stock, hidden = self._stock, hidden[0]
        heads = self._query_key_value(_normed(hidden, stock.input_layernorm)).view(
            len(hidden), -1, self._width
        )
        query, key, value = heads.split([*self._heads, self._heads[1]], 1)
        if hasattr(stock.self_attn, "q_norm"):
            query.copy_(_normed(query, stock.self_attn.q_norm))
            key.copy_(_normed(key, stock.self_attn.k_norm))
        _rotate_(heads[:, : sum(self._heads)], *position_embeddings)
        hidden = self._output(layout.attend(self._how, query, key, value).flatten(1)).add_(hidden)
        gate, up = self._gate_up(_normed(hidden, stock.post_attention_layernorm)).chunk(2, 1)
        return self._down(stock.mlp.act_fn(gate).mul_(up)).add_(hidden)[None]


def _normed(states: Tensor, norm: Any) -> Tensor:
    return functional.rms_norm(states, states.shape[-1:], norm.weight, norm.variance_epsilon)


def _rotate_(heads: Tensor, cos: Tensor, sin: Tensor) -> None:
    """[tokens, heads, width], by [1, tokens, width]."""
    first, second = heads.chunk(2, -1)
    turned = torch.cat([-second, first], -1)
    heads.mul_(cos.transpose(0, 1)).addcmul_(turned, sin.transpose(0, 1))


def _is_plain(projection: Any) -> bool:
    """A linear layer, perhaps with an ordinary LoRA."""
    if type(projection) is nn.Linear:
        return True
    return (
        type(projection).__module__ == "peft.tuners.lora.layer"
        and type(projection.base_layer) is nn.Linear
        and not (projection.lora_variant or any(projection.lora_bias.values()))
        and not (projection.merged or projection.disable_adapters)
    )


def _joined(projections: tuple[Any, ...]) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of one layer that gives all of their outputs."""
    weight = torch.cat([each.weight for each in projections])
    for part, each in zip(weight.split([len(each.weight) for each in projections]), projections, strict=True):
        for name in getattr(each, "active_adapters", ()):
            if name in each.lora_A:
                part.addmm_(each.lora_B[name].weight, each.lora_A[name].weight, alpha=each.scaling[name])
    return weight, None if projections[0].bias is None else torch.cat([each.bias for each in projections])
