"""Sharding a policy over processes with FSDP2, and the sums that they must agree on."""

from typing import Any

import torch
from torch import Tensor, distributed
from transformers.modeling_layers import GradientCheckpointingLayer

from offleash.engine.policy import Policy


def shard(policy: Policy) -> None:
    """Shard over the default process group. Call it before making the learner."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(policy.device.type, (distributed.get_world_size(),))
    for layer in [module for module in policy.modules() if isinstance(module, GradientCheckpointingLayer)]:
        fully_shard(layer, mesh=mesh)
    fully_shard(policy, mesh=mesh)


class Peers:
    """The processes that share a policy. For one that is not sharded, this process alone."""

    def __init__(self, policy: Policy) -> None:
        self.count = distributed.get_world_size() if hasattr(policy, "unshard") else 1
        self._device = policy.device

    def sum(self, value: float) -> float:
        return self._reduce(value, "SUM")

    def max(self, value: int) -> int:
        return int(self._reduce(value, "MAX"))

    def _reduce(self, value: float, operation: str) -> float:
        if self.count == 1:
            return value
        shared = torch.tensor(value, dtype=torch.float64, device=self._device)
        distributed.all_reduce(shared, getattr(distributed.ReduceOp, operation))
        return shared.item()


def whole(tensor: Any) -> Tensor:
    """All of a tensor that may be sharded."""
    gathered: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return gathered
