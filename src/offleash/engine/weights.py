"""A learner's weights on disk: safetensors by parameter name, and no pickles."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from offleash.engine.learner import Learner
from offleash.engine.policy import Policy
from offleash.errors import OffleashError

_WEIGHTS, _OPTIMISER = "weights.safetensors", "optimiser.safetensors"


def save_learner(learner: Learner, folder: Path) -> None:
    state = learner.optimiser.state
    moments = {
        f"{name}:{kind}": value
        for name, weight in learner.trained.items()
        for kind, value in state.get(weight, {}).items()
    }
    with _as_disk_error():
        for file, tensors in ((_WEIGHTS, learner.trained), (_OPTIMISER, moments)):
            save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, folder / file)


@torch.no_grad()
def load_learner(learner: Learner, folder: Path) -> None:
    try:
        with safe_open(folder / _WEIGHTS, "pt") as file:
            for name, weight in learner.trained.items():
                weight.copy_(file.get_tensor(name))
        with safe_open(folder / _OPTIMISER, "pt") as file:
            for key in file.offset_keys():
                name, _, kind = key.rpartition(":")
                weight = learner.trained[name]
                learner.optimiser.state[weight][kind] = file.get_tensor(key).to(weight.device, copy=True)
    except (OSError, SafetensorError) as error:
        raise OffleashError(
            f"The checkpoint {folder} is damaged ({error}). Delete it to resume from before it."
        ) from None


def save_model(policy: Policy, tokenizer: Any, folder: Path) -> None:
    """A folder that `transformers`, or `peft` for an adapter, loads by itself."""
    with _as_disk_error():
        policy.model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)


def fingerprint(model: Any) -> str:
    """Tells one set of weights from another, from a sample of each tensor."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        values = weight.detach().flatten()
        digest.update(values[:: len(values) // 4096 | 1].cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


@contextmanager
def _as_disk_error() -> Iterator[None]:
    """safetensors and tokenizers report a full disk with exceptions of their own."""
    try:
        yield
    except Exception as error:
        if "os error" in str(error):
            raise OSError(str(error)) from error
        raise
