"""Training in less memory, by swapping in forward passes that keep less.

A norm's inner steps and a gated MLP's product are recomputed instead of kept, which saves a third of the
activations for a few per cent of the time.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Forwards = Mapping[nn.Module, Callable[..., Any]]

_GATED_MLPS = {
    f"{name}MLP" for name in ("Llama", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3", "Mistral", "Granite")
}

_PLAIN_NORMS = {f"{name}RMSNorm" for name in ("Llama", "Qwen2", "Qwen3", "Mistral", "Granite")}

_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


def _gated_mlp(mlp: Any, inputs: Tensor) -> Tensor:
    def finish(gate: Tensor, up: Tensor) -> Any:
        return mlp.down_proj(mlp.act_fn(gate) * up)

    # torch stops recomputing once its own linear layer has its input again, before the product.
    result: Tensor = _recomputed(finish, mlp.gate_proj(inputs), mlp.up_proj(inputs))
    return result


class _Norm(torch.autograd.Function):
    """RMSNorm, for which torch has no CPU kernel. Its backward pass is LayerNorm's without the centring."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        squares = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).square_()
        scale = squares.div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(inputs, weight, scale)
        normed: Tensor = inputs * scale
        return normed.mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, scale = ctx.saved_tensors
        gradient, wanted = gradient.contiguous(), [True, ctx.needs_input_grad[1], False]
        to_inputs, to_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, inputs, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        centring = (gradient @ weight)[..., None].mul_(scale).div_(len(weight))
        return to_inputs.add_(centring), to_weight, None


def _plain_norm(norm: Any, stock: Callable[..., Any], inputs: Tensor) -> Any:
    if inputs.is_cpu and inputs.dtype == torch.float32:
        return _Norm.apply(inputs, norm.weight, norm.variance_epsilon)  # type: ignore[no-untyped-call]
    return _recomputed(stock, inputs)


def lean_forwards(model: nn.Module) -> Forwards:
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for module in model.modules():
        if type(module).__name__ in _PLAIN_NORMS:
            forwards[module] = partial(_plain_norm, module, module.forward)
        elif type(module).__name__.endswith("RMSNorm"):
            forwards[module] = partial(_recomputed, module.forward)
        elif type(module).__name__ in _GATED_MLPS:
            forwards[module] = partial(_gated_mlp, module)
    return forwards


@contextmanager
def swapped(forwards: Forwards) -> Iterator[None]:
    """For a while only, so that the model is copied and saved as the stock one that it is."""
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module in forwards:
            vars(module).pop("forward", None)


@contextmanager
def sparse_embedding_gradient(embedding: Any) -> Iterator[None]:
    """Each pass would otherwise make, and add up, a gradient for the whole vocabulary."""
    weight = embedding.weight
    suits = isinstance(embedding, nn.Embedding) and weight.requires_grad and weight.device.type == "cpu"
    if suits and weight.grad is None:
        weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
    embedding.sparse = suits
    try:
        yield
    finally:
        embedding.sparse = False
