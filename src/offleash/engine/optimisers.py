"""A learner's optimiser is AdamW, or Adafactor, whose state takes almost no memory."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from offleash.engine.distributed.sharding import whole

# torch's default floor is above the squares of RL's gradients, and would distort every step.
_SMALLEST_MEAN_SQUARE = 1e-18
AVERAGE = "average"
"""A weight's average is part of the optimiser's state, and so is sharded, saved and reset with that."""
_RECENCY = 6
_LOSS_SCALE, _FIRST_LOSS_SCALE, _STEPS_TO_DOUBLE_IT = "loss_scale", 2.0**14, 50


def make_optimiser(name: str, weights: Iterable[Tensor], beta2: float, weight_decay: float) -> Optimizer:
    groups = [{"params": list(weights)}]
    if name == "adafactor":
        # A step is lr × max(the second eps, the weights' RMS). With 1 there, lr means what it does in AdamW.
        return torch.optim.Adafactor(groups, eps=(_SMALLEST_MEAN_SQUARE, 1.0), weight_decay=weight_decay)
    return torch.optim.AdamW(groups, betas=(0.9, beta2), weight_decay=weight_decay, fused=True)


def loss_scale(optimiser: Optimizer) -> float:
    kept = (float(state[_LOSS_SCALE]) for state in optimiser.state.values() if _LOSS_SCALE in state)
    return next(kept, _FIRST_LOSS_SCALE)


def keep_loss_scale(optimiser: Optimizer, scale: float) -> None:
    """Keep float16's loss scale in the optimiser's state, so that a checkpoint holds it. Now and then it doubles."""
    states = [state for state in optimiser.state.values() if "step" in state]
    state = next((each for each in states if _LOSS_SCALE in each), states[0])
    state[_LOSS_SCALE] = torch.tensor(scale * (2 if float(state["step"]) % _STEPS_TO_DOUBLE_IT == 0 else 1))


@torch.no_grad()
def update_averages(optimiser: Optimizer) -> None:
    """Polynomial-decay averaging (Shamir and Zhang, 2013): the last ninth of the steps has half of the weight."""
    states = {
        each: optimiser.state[each] for each in optimiser.param_groups[0]["params"] if each in optimiser.state
    }
    steps = float(next(iter(states.values()))["step"])
    for weight, state in states.items():
        if AVERAGE in state:
            state[AVERAGE].lerp_(weight, _RECENCY / (steps + _RECENCY - 1))
        else:
            state[AVERAGE] = weight.detach().clone()


@torch.no_grad()
def swap_with_averages(optimiser: Optimizer) -> None:
    for weight, state in optimiser.state.items():
        if AVERAGE in state:
            average, state[AVERAGE] = state[AVERAGE], weight.detach().clone()
            weight.copy_(average)


def over_adams_denominator(
    optimiser: Optimizer, weights: Mapping[str, Tensor], gradients: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return the gradients divided by Adam's √v̂, or 0 where no gradient has ever moved a weight.

    √v̂ is floored at its geometric mean. Otherwise a few tiny values make up nearly all of the result's norm, and
    the error of its sketch is far larger than any inner product with it.
    """
    beta2 = optimiser.param_groups[0]["betas"][1]
    states = {
        name: optimiser.state[weights[name]] for name in gradients if optimiser.state.get(weights[name])
    }

    def root(name: str) -> Tensor:
        moment: Tensor = states[name]["exp_avg_sq"] / (1 - beta2 ** float(states[name]["step"]))
        return moment.sqrt()

    logs = count = 0.0
    for each in map(root, states):
        logs += whole((each + (each == 0)).log().sum()).item()  # A zero adds ln 1.
        count += whole((each > 0).sum()).item()
    floor = math.exp(logs / count) if count else 1.0
    return {
        name: gradients[name] * (each > 0) / each.clamp(min=floor)
        for name, each in zip(states, map(root, states), strict=True)
    }
