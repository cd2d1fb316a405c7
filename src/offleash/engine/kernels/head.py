"""Running the output layer a slice of the vocabulary at a time, so that all logits never have to fit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from offleash.engine.kernels.matmul import add_product_, product

# A slice fits a CPU's cache. A GPU needs larger slices to keep busy.
LOGITS_IN_A_SLICE, LOGITS_IN_A_GPU_SLICE = 2**19, 2**26
NARROWEST_SLICE = 512
# Up to this many logits are kept for the backward pass. With more, they are recomputed.
LOGITS_KEPT = 2**26
# Log-ratios are clamped here, far below what float32 resolves. Smaller ones lead to slow denormal numbers.
_FLOOR = -28
_ROWS_FOR_THE_MEAN = 1024


@dataclass(frozen=True)
class LogitRule:
    """The scaling and soft-capping that an architecture applies after its output layer."""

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
        """Return what `apply_` computes, but out of place, so that autograd can follow it."""
        scaled = logits * self.scale
        return (self.softcap * (scaled / self.softcap).tanh() if self.softcap else scaled) / temperature

    def slope(self, applied: Tensor, temperature: float) -> Tensor | float | None:
        """Return the derivative of `apply_`, given its result. None stands for 1."""
        factor = self.scale / temperature
        if self.softcap:
            return factor * (1 - (applied * temperature / self.softcap).square())
        return None if factor == 1 else factor


def centred(weight: Tensor) -> Callable[[slice], Tensor]:
    """Return a function that gives rows of the output layer, with its mean row subtracted.

    That moves all of a token's logits by one amount, so no probability changes unless logits are capped. It brings
    them nearer to 0, where bfloat16 rounds more finely.
    """
    mean = weight.detach()[:: max(1, len(weight) // _ROWS_FOR_THE_MEAN)].float().mean(0).to(weight.dtype)
    return lambda rows: weight.detach()[rows] - mean


def target_logprobs(
    hidden: Tensor, head: nn.Linear, targets: Tensor, rule: LogitRule, temperature: float, *, centres: bool
) -> Tensor:
    """Return the log-probability of each row's target tokens, with the shape of `targets`: [rows, tokens]."""
    arguments = (hidden, head.weight, head.bias, targets, rule, temperature, centres)
    logprobs: Tensor = _TargetLogprobs.apply(*arguments)  # type: ignore[no-untyped-call]
    return logprobs


class _TargetLogprobs(torch.autograd.Function):
    """Adds the weight's gradient straight to `.grad`, since a copy would be a pass's largest tensor."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        rule: LogitRule,
        temperature: float,
        centres: bool,
    ) -> Tensor:
        keep = any(ctx.needs_input_grad) and len(hidden) * len(weight) <= LOGITS_KEPT
        ctx.rule, ctx.temperature, ctx.kept = rule, temperature, {}
        ctx.rows_of = centred(weight) if centres else weight.detach().__getitem__
        chosen = hidden.new_zeros(targets.shape, dtype=torch.float32)
        total = chosen.new_full((len(hidden),), -torch.inf)
        for vocab_slice, indices, inside in _slices(targets, len(weight)):
            logits = _logits(ctx, hidden, bias, vocab_slice)
            chosen += logits.gather(1, indices) * inside
            odds = _Odds.of(logits, ctx)
            torch.logaddexp(total, odds.ratios.sum(1).log_().add_(odds.largest), out=total)
            if keep:
                ctx.kept[vocab_slice.start] = odds
        ctx.save_for_backward(hidden, weight, bias, targets, total)
        return chosen - total[:, None]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, total = ctx.saved_tensors
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        if ctx.needs_input_grad[1] and weight.grad is None:
            weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for vocab_slice, indices, inside in _slices(targets, len(weight)):
            odds = ctx.kept.pop(vocab_slice.start, None)
            if odds is None:
                odds = _Odds.of(_logits(ctx, hidden, bias, vocab_slice), ctx)
            # The derivative of a log-probability is one-hot minus softmax.
            top_probability = (odds.largest - total).clamp_(min=_FLOOR).exp_()
            grad_logits = odds.ratios.mul_((-gradient.sum(1) * top_probability)[:, None])
            grad_logits = grad_logits.scatter_add_(1, indices, inside * gradient)
            if odds.slope is not None:
                grad_logits.mul_(odds.slope)
            grad_logits = grad_logits.to(weight.dtype)
            add_product_(grad_hidden, grad_logits, ctx.rows_of(vocab_slice).T)
            if ctx.needs_input_grad[1]:
                add_product_(weight.grad[vocab_slice], grad_logits.T, hidden.T)
            if grad_bias is not None:
                grad_bias[vocab_slice] = grad_logits.sum(0)
        return grad_hidden.to(hidden.dtype), None, grad_bias, None, None, None, None


class _Odds(NamedTuple):
    """A slice of logits in the form that the backward pass needs."""

    largest: Tensor
    ratios: Tensor
    """Each token's probability over that of the likeliest token in its row of the slice."""
    slope: Tensor | float | None

    @classmethod
    def of(cls, logits: Tensor, ctx: Any) -> "_Odds":
        """Overwrites the logits."""
        largest, slope = logits.amax(1), ctx.rule.slope(logits, ctx.temperature)
        return cls(largest, logits.sub_(largest[:, None]).clamp_(min=_FLOOR).exp_(), slope)


def _logits(ctx: Any, hidden: Tensor, bias: Tensor | None, vocab_slice: slice) -> Tensor:
    rule: LogitRule = ctx.rule
    logits = product(hidden, ctx.rows_of(vocab_slice), None if bias is None else bias[vocab_slice])
    return rule.apply_(logits.float(), ctx.temperature)


def _slices(targets: Tensor, vocabulary: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield each slice of the vocabulary, each target's index in it, and whether the target is in it at all."""
    logits = LOGITS_IN_A_SLICE if targets.is_cpu else LOGITS_IN_A_GPU_SLICE
    width = max(NARROWEST_SLICE, logits // max(1, len(targets)))
    for start in range(0, vocabulary, width):
        stop = min(start + width, vocabulary)
        offsets = targets - start
        indices = offsets.clamp(0, stop - start - 1)
        yield slice(start, stop), indices, indices == offsets
