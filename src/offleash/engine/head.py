"""The output layer, a slice of the vocabulary at a time, so that tokens × vocabulary never has to fit."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from offleash.engine.matmul import add_product_, product

# A slice fits a processor's cache. A GPU needs larger ones to keep busy.
LOGITS_IN_A_SLICE, LOGITS_IN_A_GPU_SLICE = 2**20, 2**26
NARROWEST_SLICE = 512
# Up to this many logits are kept for the backward pass. More are computed again.
LOGITS_KEPT = 2**26


@dataclass(frozen=True)
class LogitRule:
    """What an architecture does to logits after its output layer."""

    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitRule":
        scale = (getattr(config, "logit_scale", None) or 1.0) / (
            getattr(config, "logits_scaling", None) or 1.0
        )
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def apply_(self, logits: Tensor, temperature: float = 1.0) -> Tensor:
        if self.softcap:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / temperature)
        return logits if self.scale == temperature else logits.mul_(self.scale / temperature)

    def applied(self, logits: Tensor, temperature: float) -> Tensor:
        """The same, for autograd."""
        scaled = logits * self.scale
        return (self.softcap * (scaled / self.softcap).tanh() if self.softcap else scaled) / temperature

    def slope(self, applied: Tensor, temperature: float) -> Tensor | float:
        """The derivative of `apply_`, from its result."""
        factor = self.scale / temperature
        return factor * (1 - (applied * temperature / self.softcap).square()) if self.softcap else factor


def target_logprobs(
    hidden: Tensor, head: nn.Linear, targets: Tensor, rule: LogitRule, temperature: float
) -> Tensor:
    """The log-probability of each row's target."""
    arguments = (hidden, head.weight, head.bias, targets, rule, temperature)
    logprobs: Tensor = _TargetLogprobs.apply(*arguments)  # type: ignore[no-untyped-call]
    return logprobs


class _TargetLogprobs(torch.autograd.Function):
    """The weight's gradient goes straight into its `.grad`: a second copy would be a pass's largest tensor."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        rule: LogitRule,
        temperature: float,
    ) -> Tensor:
        keep = any(ctx.needs_input_grad) and len(hidden) * len(weight) <= LOGITS_KEPT
        ctx.rule, ctx.temperature, ctx.kept = rule, temperature, {}
        chosen = hidden.new_zeros(len(hidden), dtype=torch.float32)
        total = torch.full_like(chosen, -torch.inf)
        for words, places, inside in _slices(targets, len(weight)):
            logits = _logits(ctx, hidden, weight, bias, words)
            chosen += (logits.gather(1, places) * inside)[:, 0]
            torch.logaddexp(total, logits.logsumexp(1), out=total)
            if keep:
                ctx.kept[words.start] = logits
        ctx.save_for_backward(hidden, weight, bias, targets, total)
        return chosen - total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, total = ctx.saved_tensors
        to_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        if ctx.needs_input_grad[1] and weight.grad is None:
            weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
        to_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for words, places, inside in _slices(targets, len(weight)):
            logits = ctx.kept.pop(words.start) if ctx.kept else _logits(ctx, hidden, weight, bias, words)
            factor = -gradient[:, None] * ctx.rule.slope(logits, ctx.temperature)
            # The derivative of a log-probability is one-hot minus softmax. Denormal numbers slow a processor a
            # hundredfold, so probabilities stop at e^-50, which is far below float32's resolution.
            to_logits = logits.sub_(total[:, None]).clamp_(min=-50).exp_()
            to_logits = to_logits.scatter_add_(1, places, -inside.float()).mul_(factor).to(weight.dtype)
            add_product_(to_hidden, to_logits, weight[words].T)
            if ctx.needs_input_grad[1]:
                add_product_(weight.grad[words], to_logits.T, hidden.T)
            if to_bias is not None:
                to_bias[words] = to_logits.sum(0)
        return to_hidden.to(hidden.dtype), None, to_bias, None, None, None


def _logits(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, words: slice) -> Tensor:
    rule: LogitRule = ctx.rule
    logits = product(hidden, weight[words], None if bias is None else bias[words])
    return rule.apply_(logits.float(), ctx.temperature)


def _slices(targets: Tensor, vocabulary: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each slice of the vocabulary, each target's place in it, and whether the target is in it at all."""
    logits = LOGITS_IN_A_SLICE if targets.is_cpu else LOGITS_IN_A_GPU_SLICE
    width = max(NARROWEST_SLICE, logits // max(1, len(targets)))
    for start in range(0, vocabulary, width):
        stop = min(start + width, vocabulary)
        offsets = targets[:, None] - start
        places = offsets.clamp(0, stop - start - 1)
        yield slice(start, stop), places, places == offsets
