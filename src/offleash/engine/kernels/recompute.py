"""Forward passes that save memory and copies in the update, for models that `layer.py` does not cover.

A norm's intermediate values and a gated MLP's product are computed again in the backward pass. That saves a third of
the activations for a few per cent of the time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from offleash.engine.kernels.linear import Activation, Linear
from offleash.engine.kernels.matmul import large_linears
from offleash.engine.swapping import LLAMA_FAMILY, Forwards, is_hooked

_GEMMAS = ("Gemma", "Gemma2", "Gemma3", "Gemma4Text")
_GATED_MLPS = {f"{name}MLP" for name in (*LLAMA_FAMILY, *_GEMMAS, "Granite", "Ministral3", "Qwen3_5")}

_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


def lean_forwards(model: nn.Module) -> Forwards:
    forwards: dict[nn.Module, Callable[..., Any]] = {
        each: partial(_linear, each) for each in large_linears(model)
    }
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            forwards[module] = partial(_recomputed, module.forward)
        elif type(module).__name__ in _GATED_MLPS:
            down = module.get_submodule("down_proj")
            forwards[module] = partial(_gated_mlp, module, down in forwards and not is_hooked(down))
    return forwards


def _linear(
    layer: nn.Linear, inputs: Tensor, activation: Activation | None = None, up: Tensor | None = None
) -> Tensor:
    outputs = Linear.of(layer)(inputs.flatten(0, -2), activation, None if up is None else up.flatten(0, -2))
    return outputs.view(*inputs.shape[:-1], -1)


def _gated_mlp(mlp: Any, is_ours: bool, inputs: Tensor) -> Any:
    gate, up = mlp.gate_proj(inputs), mlp.up_proj(inputs)
    if is_ours:
        return _linear(mlp.down_proj, gate, mlp.act_fn, up)
    # torch stops recomputing as soon as its own linear layer has its input again, so the matmul is not redone.
    return _recomputed(lambda gate, up: mlp.down_proj(mlp.act_fn(gate) * up), gate, up)


@contextmanager
def sparse_embedding_gradient(embedding: Any) -> Iterator[None]:
    """Make the embedding's gradient sparse on a CPU, so that a pass does not add one for the whole vocabulary."""
    weight = embedding.weight
    suits = isinstance(embedding, nn.Embedding) and weight.requires_grad and weight.device.type == "cpu"
    if suits and weight.grad is None:
        weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
    embedding.sparse = suits
    try:
        yield
    finally:
        embedding.sparse = False
