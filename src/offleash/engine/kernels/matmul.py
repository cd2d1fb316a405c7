"""Faster matmuls on x86 CPUs, with oneDNN. Elsewhere they are torch's own."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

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
    """Return whether products with this weight are taken in float32, and then rounded to 16 bits.

    That is what units for such a dtype compute. Without them, torch's own product is ten times slower.
    """
    has_units = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and has_bfloat16_units())
    return not has_units and _suits_onednn(weight)


def _beats_torch(weight: Tensor) -> bool:
    return weight.dtype == torch.float32 and mkl_is_slow() and _suits_onednn(weight)


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return result


def _widened(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.float()


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `left @ right.T + bias`, outside autograd unless compiled. `right` may be `prepacked`."""
    is_prepacked = right.dim() == 1
    if torch.compiler.is_compiling():
        return (torch.ops.offleash.prepacked_product if is_prepacked else functional.linear)(
            left, right, bias
        )
    if is_prepacked:
        return _prepacked_product(left, right, bias)
    if is_emulated(right):
        return product(left.float(), right.float(), _widened(bias)).to(left.dtype)
    return (_onednn if _beats_torch(right) else functional.linear)(left, right, bias)


def _prepacked_product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    packed = vars(right)["packed"]
    if packed.dtype == left.dtype:
        return _onednn(left, packed, bias)
    return _onednn(left.float(), packed, _widened(bias)).to(left.dtype)


_OPERATOR = "offleash::prepacked_product"
torch.library.define(_OPERATOR, "(Tensor left, Tensor right, Tensor? bias) -> Tensor")
torch.library.impl(_OPERATOR, "cpu", _prepacked_product)
torch.library.register_fake(_OPERATOR, lambda left, right, _: left.new_empty(*left.shape[:-1], len(right)))


def add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right.T` to `total` in place. The total may have a wider dtype."""
    if total.dtype != left.dtype or _beats_torch(right):
        total += product(left, right)
    else:
        total.addmm_(left, right.T)


def add_to_gradient(weight: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right.T` straight to the weight's `.grad`, which saves writing and reading a copy."""
    if weight.grad is None:
        weight.grad = product(left, right).to(weight.grad_dtype)
    else:
        add_product_(weight.grad, left, right)


def prepacked(weight: Tensor, rows: int) -> Tensor:
    """Return the weight in oneDNN's format for `product`, where oneDNN is used.

    With few rows, converting the weight would otherwise take much of each matmul's time. `torch.compile` cannot take
    that format, so it is carried by a vector with an element for each output.
    """
    if not _suits_onednn(weight):
        return weight.detach()
    carrier = weight.new_empty(len(weight))
    vars(carrier)["packed"] = torch.ops.mkldnn._reorder_linear_weight(
        (weight.float() if is_emulated(weight) else weight).detach(), rows
    )
    return carrier


def wide_product(left: Tensor, right: Tensor) -> Tensor:
    """Return the batched `left @ right.mT` in float32, without first rounding it to 16 bits."""
    if not left.is_cpu:
        if left.dtype == torch.float32 or left.device.type == "mps":
            return left.float() @ right.float().mT
        # This reads a KV cache as it is, without a wider copy.
        scores = torch.bmm(left.flatten(0, -3), right.flatten(0, -3).mT, torch.float32)
        return torch.unflatten(scores, 0, left.shape[:-2])
    if left.dtype != torch.bfloat16:
        return left.float() @ right.float().mT
    # With this setting oneDNN multiplies float32 tensors on the bfloat16 units. These lose nothing by that.
    options = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    usual, options.fp32_precision = options.fp32_precision, "bf16"
    try:
        return left.float() @ right.float().mT
    finally:
        options.fp32_precision = usual


def large_linears(model: nn.Module) -> list[nn.Linear]:
    return [
        module for module in model.modules() if type(module) is nn.Linear and _suits_onednn(module.weight)
    ]
