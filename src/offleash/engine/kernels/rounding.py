"""Rounding float32 weights to bfloat16 so that small updates show, on average.

Most published weights are exactly bfloat16 numbers, and an RL update is a hundredth of the gap between two.
Rounding to the nearest would undo it for hundreds of steps, so the model that samples and is evaluated would lag
behind the one that is saved. Instead, each weight has a threshold of its own in that gap, and is rounded away from
0 once it has passed it. The thresholds are spread evenly, so the rounding has no bias. They never change, so a run
can be resumed exactly, and a saved model that is loaded again is rounded as it was in training. On a GPU, where
this has not been measured, weights are rounded to the nearest.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

_THRESHOLDS = 2**17
_UPPER_HALF = -(2**16)


def rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the weight in that dtype, without a copy if it has it already."""
    if (weight.dtype, dtype) != (torch.float32, torch.bfloat16) or not weight.is_cpu:
        return weight.to(dtype)
    result = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    round_into(result, weight)
    return result


def round_into(target: Tensor, weight: Tensor) -> None:
    """Write a float32 weight into a contiguous tensor."""
    if not weight.is_cpu or target.dtype != torch.bfloat16:
        target.copy_(weight)
        return
    # A bfloat16 is the upper half of a float32. Adding to the lower half carries into it with the right chance.
    sources = weight.detach().flatten().view(torch.int32).split(_THRESHOLDS)
    targets = target.detach().view(-1).split(_THRESHOLDS)
    for source, part in zip(sources, targets, strict=True):
        part.copy_((source + _offsets()[: len(source)]).bitwise_and_(_UPPER_HALF).view(torch.float32))


@cache
def _offsets() -> Tensor:
    # NumPy promises never to change this generator's numbers.
    return torch.from_numpy(np.random.RandomState(0).randint(2**16, size=_THRESHOLDS, dtype=np.int32))
