"""Forward passes that save fewer activations, to lower training memory.

A norm's intermediate values and a gated MLP's product are recomputed in the backward pass. That saves a third of
the activations for a few per cent of the time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from offleash.engine.kernels import matmul
from offleash.engine.swapping import LLAMA_FAMILY, Forwards, is_hooked

_GEMMAS = ("Gemma", "Gemma2", "Gemma3", "Gemma4Text")
_GATED_MLPS = {f"{name}MLP" for name in (*LLAMA_FAMILY, *_GEMMAS, "Granite", "Ministral3", "Qwen3_5")}
_PLAIN_NORMS = {f"{name}RMSNorm" for name in (*LLAMA_FAMILY, "Granite")}

_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


def _gated_mlp(mlp: Any, inputs: Tensor) -> Tensor:
    def finish(gate: Tensor, up: Tensor) -> Any:
        return mlp.down_proj(mlp.act_fn(gate) * up)

    # torch stops recomputing as soon as its own linear layer has its input again, so the matmul is not redone.
    result: Tensor = _recomputed(finish, mlp.gate_proj(inputs), mlp.up_proj(inputs))
    return result


class _GatedDown(torch.autograd.Function):
    """Does what `_gated_mlp` does, for our own linear layer, whose matmul `checkpoint` would redo."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, activation: nn.Module) -> Tensor:
        ctx.weight, ctx.activation = weight, activation
        ctx.save_for_backward(gate, up)
        return matmul.product(activation(gate) * up, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = (each.detach().requires_grad_() for each in ctx.saved_tensors)
        with torch.enable_grad():
            gated = ctx.activation(gate) * up
        gated.backward(matmul.linear_backward(ctx.weight, gated.detach(), gradient))
        return gate.grad, up.grad, None, None


def _own_gated_mlp(mlp: Any, inputs: Tensor) -> Any:
    gate, up = mlp.gate_proj(inputs), mlp.up_proj(inputs)
    return _GatedDown.apply(gate, up, mlp.down_proj.weight, mlp.act_fn)  # type: ignore[no-untyped-call]


class _RMSNorm(torch.autograd.Function):
    """torch has no CPU kernel for RMSNorm. The backward pass is LayerNorm's without the centring."""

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
        grad_inputs, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, inputs, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        centring = (gradient @ weight)[..., None].mul_(scale).div_(len(weight))
        return grad_inputs.add_(centring), grad_weight, None


def _plain_norm(norm: Any, stock: Callable[..., Any], inputs: Tensor) -> Any:
    if inputs.is_cpu and inputs.dtype == torch.float32:
        normed = _RMSNorm.apply(inputs, norm.weight.float(), norm.variance_epsilon)  # type: ignore[no-untyped-call]
        return normed.to(norm.weight.dtype)
    return _recomputed(stock, inputs)


def lean_forwards(model: nn.Module) -> Forwards:
    forwards = dict(matmul.for_training(model))
    for module in model.modules():
        if type(module).__name__ in _PLAIN_NORMS:
            forwards[module] = partial(_plain_norm, module, module.forward)
        elif type(module).__name__.endswith("RMSNorm"):
            forwards[module] = partial(_recomputed, module.forward)
        elif type(module).__name__ in _GATED_MLPS:
            down = module.get_submodule("down_proj")
            own = down in forwards and down.bias is None and not is_hooked(down)
            forwards[module] = partial(_own_gated_mlp if own else _gated_mlp, module)
    return forwards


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
