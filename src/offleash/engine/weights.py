"""A learner's weights on disk: safetensors by parameter name, and no pickles."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.optim import Optimizer

from offleash.engine.learner import Learner
from offleash.engine.policy import Policy
from offleash.errors import OffleashError

_WEIGHTS, _OPTIMISER = "weights.safetensors", "optimiser.safetensors"


def save_learner(learner: Learner, folder: Path) -> None:
    write_tensors(folder / _WEIGHTS, learner.trained)
    write_tensors(folder / _OPTIMISER, moments_of(learner.optimiser, learner.trained))


def load_learner(learner: Learner, folder: Path) -> None:
    load_weights(learner, folder)
    load_moments(learner.optimiser, learner.trained, read_tensors(folder / _OPTIMISER))


@torch.no_grad()
def load_weights(learner: Learner, folder: Path) -> None:
    for name, tensor in read_tensors(folder / _WEIGHTS, learner.trained):
        learner.trained[name].copy_(tensor)


def moments_of(optimiser: Optimizer, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The optimiser's state, as `weight:kind`."""
    return {
        f"{name}:{kind}": value
        for name, weight in weights.items()
        for kind, value in optimiser.state.get(weight, {}).items()
    }


def load_moments(
    optimiser: Optimizer, weights: Mapping[str, Tensor], moments: Iterable[tuple[str, Tensor]]
) -> None:
    for key, value in moments:
        name, _, kind = key.rpartition(":")
        optimiser.state[weights[name]][kind] = value.to(weights[name].device)


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    with _as_disk_error():
        save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, path)


def read_tensors(path: Path, names: Iterable[str] | None = None) -> Iterator[tuple[str, Tensor]]:
    """Those named, or all. One at a time, each in memory of its own, so that the file can be deleted."""
    try:
        with safe_open(path, "pt") as file:
            for name in file.offset_keys() if names is None else names:
                yield name, file.get_tensor(name).clone()
    except (OSError, SafetensorError) as error:
        raise OffleashError(
            f"The checkpoint {path.parent} is damaged ({error}). "
            "Delete it, and any after it, to resume from before it."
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
