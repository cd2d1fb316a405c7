"""Measuring the memory that tensors take, also on the meta device, where a real-size step costs no memory."""

import weakref
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from offleash.engine.distributed.placement import Replicas
from offleash.engine.families import skeleton
from offleash.engine.kernels.layer import _RMSNorm, llama_layers
from offleash.engine.learner import Learner
from offleash.engine.models import ModelSource
from offleash.engine.trainable import checkpoint_activations, make_trainable
from offleash.settings import OptimiserSettings

aten = torch.ops.aten


class Peak(TorchDispatchMode):
    """This mode records the most bytes that the tensors made inside it held at once."""

    def __init__(self):
        super().__init__()
        self.alive, self.bytes, self.peak = {}, 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = self.run(function, args, kwargs or {})
        given = {id(storage) for storage in _storages([*args, *(kwargs or {}).values()])}
        for storage in _storages(result if isinstance(result, tuple | list) else [result]):
            if id(storage) not in given and id(storage) not in self.alive:
                self.alive[id(storage)] = storage.nbytes()
                self.bytes += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self.bytes)
        return result

    def run(self, function, args, kwargs):
        return function(*args, **kwargs)

    def _free(self, key):
        self.bytes -= self.alive.pop(key)


def _storages(values):
    return [each.untyped_storage() for each in values if torch.is_tensor(each) and not each.is_sparse]


class MetaPeak(Peak):
    """Here whatever the host reads from a meta tensor is 1."""

    def run(self, function, args, kwargs):
        if function is aten._local_scalar_dense.default and args[0].is_meta:
            return {torch.bool: True, torch.long: 1}.get(args[0].dtype, 1.0)
        if function is aten._to_copy.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            return torch.ones(args[0].shape, dtype=args[0].dtype)
        return function(*args, **kwargs)


@contextmanager
def as_on_a_gpu():
    """On the meta device torch would build all attention scores. A fused kernel keeps what the CPU's keeps.

    CUDA's fused RMSNorm keeps only its inputs and their scale, as ours for CPUs does.
    """

    def fused(
        query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
    ):
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        return flash(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", fused)
        patch.setattr(torch.nn.functional, "rms_norm", lambda inputs, _, *rest: _RMSNorm.apply(inputs, *rest))
        yield


def meta_learner(config, policy_class, implementation, lora_rank, checkpointing, batch_tokens):
    model = skeleton(config).to(torch.bfloat16)
    model.set_attn_implementation(implementation)
    model = make_trainable(
        model, ModelSource("", config, None, ()), OptimiserSettings(lora_rank=lora_rank), 0
    )
    policy = policy_class(model)
    policy.fuses = bool(llama_layers(policy.language_model))
    if checkpointing:
        checkpoint_activations(policy.language_model)
    return Learner(Replicas(policy, precision=torch.bfloat16), batch_tokens=batch_tokens)


def resident_bytes(learner):
    """The weights, their master copies, and AdamW's two moments for each of those."""
    trained = sum(each.nbytes for each in learner.trained.values())
    return sum(each.nbytes for each in learner.policy.parameters()) + 3 * trained
