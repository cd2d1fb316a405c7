"""Faster matmuls on x86 CPUs, with oneDNN. Elsewhere they are torch's own."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from offleash.engine.swapping import Forwards

# Below this many weights, oneDNN's cost per call outweighs its gain.
SMALLEST_WEIGHT = 65_536


def prepacks_weights(device: torch.device) -> bool:
    return (
        device.type == "cpu"
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and torch.backends.mkldnn.is_available()
    )


def _suits_onednn(weight: Tensor) -> bool:
    return weight.numel() >= SMALLEST_WEIGHT and prepacks_weights(weight.device)


@cache
def mkl_is_slow() -> bool:
    """Return whether this is an AMD CPU with AVX-512.

    MKL, torch's default for float32, leaves AVX-512 unused there, so oneDNN is twice as fast.
    """
    name = str(torch.cpu.get_capabilities().get("cpu_name"))
    return "AMD" in name and torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def has_bfloat16_units() -> bool:
    features = torch.cpu.get_capabilities()
    return bool(features.get("amx_bf16") or features.get("avx512_bf16"))


def is_emulated(weight: Tensor) -> bool:
    """Return whether products with this weight are taken in float32, and then rounded to bfloat16.

    That is what bfloat16 units compute. Without them, torch's own bfloat16 product is ten times slower.
    """
    return weight.dtype == torch.bfloat16 and _suits_onednn(weight) and not has_bfloat16_units()


def _beats_torch(weight: Tensor) -> bool:
    return weight.dtype == torch.float32 and mkl_is_slow() and _suits_onednn(weight)


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return result


def _widened(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.float()


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `left @ right.T + bias`, outside autograd."""
    if is_emulated(right):
        return product(left.float(), right.float(), _widened(bias)).to(left.dtype)
    return (_onednn if _beats_torch(right) else functional.linear)(left, right, bias)


def add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right.T` to `total` in place. The total may have a wider dtype."""
    if total.dtype != left.dtype or _beats_torch(right):
        total += product(left, right)
    else:
        total.addmm_(left, right.T)


def linear_backward(weight: Tensor, inputs: Tensor | None, gradient: Tensor) -> Tensor:
    """Return the gradient of a linear layer's inputs, and add the weight's straight to its `.grad`.

    That saves writing and reading a copy of the weight's gradient.
    """
    rows = gradient.flatten(0, -2).contiguous()
    if inputs is not None and weight.requires_grad:
        if weight.grad is None:
            weight.grad = product(rows.T, inputs.flatten(0, -2).T).to(weight.grad_dtype)
        else:
            add_product_(weight.grad, rows.T, inputs.flatten(0, -2).T)
    return torch.unflatten(product(rows, weight.T), 0, gradient.shape[:-1])


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight  # Under activation checkpointing, a saved tensor would come back as a copy.
        ctx.save_for_backward(inputs if weight.requires_grad else None)
        return product(inputs, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return linear_backward(ctx.weight, ctx.saved_tensors[0], gradient), None


def for_training(model: nn.Module) -> Forwards:
    """Return replacement forward passes for the large linear layers that gain from `_Product`."""

    def forward(layer: nn.Linear, inputs: Tensor) -> Any:
        outputs = _Product.apply(inputs, layer.weight)  # type: ignore[no-untyped-call]
        return outputs if layer.bias is None else outputs + layer.bias

    return {
        layer: partial(forward, layer)
        for layer in large_linears(model)
        if layer.weight.requires_grad or _beats_torch(layer.weight) or is_emulated(layer.weight)
    }


def prepacked_linear(weight: Tensor, bias: Tensor | None, rows: int) -> Callable[[Tensor], Tensor]:
    """Return a linear function whose weight is packed into oneDNN's format once, where oneDNN is used.

    With few rows, packing the weight would otherwise take much of each matmul's time.
    """
    if not _suits_onednn(weight):
        return partial(functional.linear, weight=weight, bias=bias)
    if is_emulated(weight):
        in_float32 = prepacked_linear(weight.float(), _widened(bias), rows)
        return lambda inputs: in_float32(inputs.float()).to(inputs.dtype)
    return partial(_onednn, weight=torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows), bias=bias)


def large_linears(model: nn.Module) -> list[nn.Linear]:
    return [
        module for module in model.modules() if type(module) is nn.Linear and _suits_onednn(module.weight)
    ]
