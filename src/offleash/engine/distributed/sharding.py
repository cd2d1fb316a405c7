"""Sharding a policy, its gradients and its optimiser state over the ranks with FSDP2."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from offleash.engine.distributed.placement import with_weights
from offleash.engine.distributed.worker_group import WorkerGroup
from offleash.engine.policy import Policy


class Shards:
    split = True

    def __init__(
        self, policy: Policy, workers: WorkerGroup, precision: torch.dtype, device: torch.device
    ) -> None:
        """Move the policy from the CPU to the device a layer at a time, so it never has to fit there whole."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

        self.policy, self.workers, self.precision, self._device = policy, workers, precision, device
        self.template = with_weights(
            policy, {name: weight.to("meta") for name, weight in policy.model.named_parameters()}
        )
        mesh = init_device_mesh(device.type, (workers.count,))
        types = MixedPrecisionPolicy(precision, torch.float32, cast_forward_inputs=False)
        layers = [module for module in policy.modules() if isinstance(module, GradientCheckpointingLayer)]
        for module in (*reversed(layers), policy):
            for weight in module.parameters():
                if not _is_shard(weight):
                    dtype = torch.float32 if weight.requires_grad else precision
                    weight.data = weight.data.to(weight.device if weight.is_meta else device, dtype)
            sharded = fully_shard(module, mesh=mesh, mp_policy=types, reshard_after_forward=True)
            sharded.set_gradient_divide_factor(1.0)  # The step has its own denominator.
            sharded.set_force_sum_reduction_for_comms(True)
        for method in ("mean_states", "top_tokens"):
            register_fsdp_forward_method(policy, method)
        self.trained = _trained_weights(policy)

    def reduce_gradients(self) -> None:
        """Do nothing, because FSDP sums the gradients during the backward pass."""

    def refresh(self) -> None:
        """Do nothing, because FSDP casts the master weights whenever it gathers them."""

    def frozen(self) -> "Shards":
        return self._twin((), self.precision)

    def copy(self) -> "Shards":
        return self._twin(self.trained, torch.float32)

    def _twin(self, trained: Collection[str], dtype: torch.dtype) -> "Shards":
        """Return a placement with copies of the trained weights in that dtype, of which those named stay trainable."""
        twin = Shards(with_weights(self.template, {}, trained), self.workers, self.precision, self._device)
        copies = {
            id(weight): weight.detach().to(dtype, copy=True) if weight.requires_grad else weight.detach()
            for weight in self.policy.parameters()
        }
        named = self.policy.named_parameters(remove_duplicate=False)
        twin.policy.load_state_dict(
            {name: copies[id(weight)] for name, weight in named}, strict=False, assign=True
        )
        twin.trained = _trained_weights(twin.policy)
        return twin

    def own_part(self, whole: Tensor, like: Any) -> Tensor:
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)

    def whole_policy(self) -> Policy:
        named = self.policy.model.named_parameters()
        weights = {name: whole(weight.detach().to(self.precision)) for name, weight in named}
        return with_weights(self.template, weights).to(self._device)


def _trained_weights(policy: Policy) -> dict[str, Tensor]:
    return {name: weight for name, weight in policy.model.named_parameters() if weight.requires_grad}


def whole(tensor: Any) -> Tensor:
    """Return the full tensor, gathering it from all ranks if it is sharded."""
    gathered: Tensor = tensor.full_tensor() if _is_shard(tensor) else tensor
    return gathered


def _is_shard(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")
