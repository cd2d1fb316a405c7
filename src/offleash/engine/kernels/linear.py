"""A linear layer as plain tensors, with any LoRA, and with a backward pass that saves memory and copies."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from offleash.engine.kernels import matmul
from offleash.engine.kernels.rounding import round_into
from offleash.engine.quantised import is_quantised, unpacked

Activation = Callable[[Tensor], Tensor]


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    lora_scale: float = 1.0

    @classmethod
    def of(cls, layer: Any) -> "Linear":
        for name in _adapters(layer):
            lora = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]
            return cls(layer.weight, layer.bias, *lora)
        return cls(layer.weight, layer.bias)

    def __call__(
        self, inputs: Tensor, activation: Activation | None = None, up: Tensor | None = None
    ) -> Tensor:
        """With an activation, the inputs are a gate's, and the layer takes `activation(inputs) * up`."""
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            result: Tensor = _Linear.apply(inputs, activation, up, *self)  # type: ignore[no-untyped-call]
            return result
        return self.outputs(_gated(inputs, activation, up))[0]

    def outputs(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Also return the LoRA's inner values."""
        outputs = matmul.product(inputs, unpacked(self.weight, inputs.dtype), self.bias)
        if self.lora_a is None or self.lora_b is None:
            return outputs, None
        inner = inputs @ self.lora_a.T * self.lora_scale
        return outputs.addmm_(inner, self.lora_b.T), inner


def _gated(inputs: Tensor, activation: Activation | None, up: Tensor | None) -> Tensor:
    return inputs if activation is None or up is None else activation(inputs) * up


class _Linear(torch.autograd.Function):
    """Adds the weight's gradient straight to `.grad`, and computes a gate's product again instead of storing it."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, activation: Activation | None, up: Tensor | None, *fields: Any
    ) -> Tensor:
        # Under activation checkpointing, a saved weight would come back as a copy.
        ctx.linear, ctx.activation = (linear := Linear(*fields)), activation
        outputs, inner = linear.outputs(_gated(inputs, activation, up))
        is_needed = activation or linear.weight.requires_grad or inner is not None
        ctx.save_for_backward(inputs if is_needed else None, up, inner)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        linear, (inputs, up, inner), gradient = ctx.linear, ctx.saved_tensors, gradient.contiguous()
        if ctx.activation:
            gate, up = inputs.detach().requires_grad_(), up.detach().requires_grad_()
            with torch.enable_grad():
                gated = _gated(gate, ctx.activation, up)
            inputs = gated.detach()
        if linear.weight.requires_grad:
            matmul.add_to_gradient(linear.weight, gradient.T, inputs.T)
        of_inputs = matmul.product(gradient, unpacked(linear.weight, gradient.dtype).T)
        of_bias = gradient.sum(0) if ctx.needs_input_grad[4] else None
        of_a = of_b = None
        if inner is not None:
            of_inner = gradient @ linear.lora_b * linear.lora_scale
            of_a, of_b = of_inner.T @ inputs, (inner.T @ gradient).T
            of_inputs.addmm_(of_inner, linear.lora_a)
        if ctx.activation:
            gated.backward(of_inputs)
            return gate.grad, None, up.grad, None, of_bias, of_a, of_b, None
        return of_inputs, None, None, None, of_bias, of_a, of_b, None


def is_plain(layer: Any) -> bool:
    """Return whether the module is a linear layer, with at most one ordinary LoRA adapter."""
    if type(layer) is nn.Linear or (isinstance(layer, nn.Linear) and is_quantised(layer.weight)):
        return True
    return (
        type(layer).__module__ in ("peft.tuners.lora.layer", "peft.tuners.lora.bnb")
        and is_plain(layer.base_layer)
        and len(_adapters(layer)) <= 1
        and not (layer.lora_variant or any(layer.lora_bias.values()))
        and not (layer.merged or layer.disable_adapters)
    )


def _adapters(layer: Any) -> list[str]:
    return [name for name in getattr(layer, "active_adapters", ()) if name in layer.lora_A]


@torch.no_grad()
def joined(linears: Sequence[Linear], rows: int) -> Linear:
    """Return one layer with the outputs of all, and any LoRA merged, that is tuned for inputs of so many rows."""
    first, sizes = linears[0], [len(each.weight) for each in linears]
    if len(linears) == 1 and first.lora_a is None:
        return Linear(matmul.prepacked(first.weight, rows), first.bias)
    weight = first.weight.new_empty(sum(sizes), first.weight.shape[1])
    for part, each in zip(weight.split(sizes), linears, strict=True):
        if each.lora_a is None or each.lora_b is None:
            part.copy_(each.weight)
        else:
            change = each.lora_b.float(), each.lora_a.float()
            round_into(part, torch.addmm(each.weight.float(), *change, alpha=each.lora_scale))
    biases = [each.bias for each in linears if each.bias is not None]
    return Linear(matmul.prepacked(weight, rows), torch.cat(biases) if biases else None)
