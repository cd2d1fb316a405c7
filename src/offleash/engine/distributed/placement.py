"""Which ranks hold a policy's weights, and in which dtype.

The model computes in one precision. Trained weights also have float32 master copies, because narrower dtypes round
small updates away. Gradients accumulate in float32.
"""

import copy
from collections.abc import Collection, Mapping
from typing import Protocol

import torch
from torch import Tensor, distributed, nn

from offleash.engine.distributed.worker_group import WorkerGroup
from offleash.engine.kernels.rounding import round_into, rounded
from offleash.engine.policy import Policy
from offleash.engine.quantised import is_quantised


class Placement(Protocol):
    """Replicates or shards a policy's weights. All ranks must call each method together."""

    @property
    def split(self) -> bool:
        """Return whether the weights are sharded, in which case all ranks must run as many passes."""

    workers: WorkerGroup
    policy: Policy
    precision: torch.dtype
    trained: dict[str, Tensor]
    """The float32 master weights."""
    template: Policy
    """The policy's modules, from which a policy with other weights can be built."""

    def reduce_gradients(self) -> None:
        """Sum the gradients over all ranks, and put them on the `trained` weights."""

    def refresh(self) -> None:
        """Make the model compute with the current values of the `trained` weights."""

    def frozen(self) -> "Placement":
        """Return a frozen copy of the policy. It shares untrained weights, so with LoRA it costs little."""

    def copy(self) -> "Placement":
        """Return a copy with master weights of its own. It too shares the untrained weights."""

    def own_part(self, whole: Tensor, like: Tensor) -> Tensor:
        """Return this rank's part of a full tensor, sharded in the same way as `like`."""

    def whole_policy(self) -> Policy:
        """Return a policy with full weights, which this rank can run without the others."""


class Replicas:
    """Every rank holds all of the weights, as in data-parallel training."""

    split = False

    def __init__(
        self, policy: Policy, workers: WorkerGroup | None = None, precision: torch.dtype = torch.float32
    ) -> None:
        self.policy = self.template = policy
        self.workers, self.precision = workers or WorkerGroup(), precision
        self.trained: dict[str, Tensor] = {}
        self._working: dict[str, Tensor] = {}
        for name, weight in policy.model.named_parameters():
            if weight.requires_grad:
                self._working[name] = weight
                self.trained[name] = weight if precision == torch.float32 else weight.detach().float()
            if not is_quantised(weight):
                weight.data = rounded(weight.data, precision)
                weight.grad_dtype = torch.float32

    def reduce_gradients(self) -> None:
        weights = self._working.values()
        if self.workers.count > 1:
            # A weight that no rank used must keep no gradient, as in a single process, or AdamW would move it.
            used = torch.tensor([float(each.grad is not None) for each in weights], device=self.policy.device)
            distributed.all_reduce(used)
            sums = []
            for weight, users in zip(weights, used.tolist(), strict=True):
                if users:
                    if weight.grad is None:
                        weight.grad = torch.zeros_like(weight, dtype=torch.float32)
                    sums.append(distributed.all_reduce(weight.grad, async_op=True))
            for each in sums:
                each.wait()
        if self.precision != torch.float32:
            for name, weight in self._working.items():
                self.trained[name].grad, weight.grad = weight.grad, None

    @torch.no_grad()
    def refresh(self) -> None:
        if self.precision != torch.float32:
            for name, weight in self._working.items():
                round_into(weight, self.trained[name])

    def frozen(self) -> "Replicas":
        copies = {name: weight.detach().clone() for name, weight in self._working.items()}
        return Replicas(with_weights(self.policy, copies), self.workers, self.precision)

    def copy(self) -> "Replicas":
        copies = {name: weight.detach().clone() for name, weight in self.trained.items()}
        return Replicas(with_weights(self.policy, copies, trained=copies), self.workers, self.precision)

    def own_part(self, whole: Tensor, like: Tensor) -> Tensor:
        return whole

    def whole_policy(self) -> Policy:
        return self.policy


def with_weights(policy: Policy, weights: Mapping[str, Tensor], trained: Collection[str] = ()) -> Policy:
    """Return a copy of the policy that has the given weights and shares all others. All but `trained` are frozen."""
    replacements = {
        id(weight): weight
        if is_quantised(weight)
        else nn.Parameter(weights.get(name, weight).detach(), requires_grad=name in trained)
        for name, weight in policy.model.named_parameters()
    }
    return copy.deepcopy(policy, replacements)
