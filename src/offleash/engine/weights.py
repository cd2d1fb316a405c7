"""Saving and loading a learner's weights as safetensors by parameter name, with no pickles."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from offleash.engine.distributed.placement import with_weights
from offleash.engine.distributed.sharding import whole
from offleash.engine.kernels.rounding import rounded
from offleash.engine.learner import Learner
from offleash.engine.models import ModelSource, copy_processor_files, quiet_progress_bars
from offleash.engine.optimisers import AVERAGE
from offleash.errors import OffleashError

WEIGHTS, _OPTIMISER = "weights.safetensors", "optimiser.safetensors"


def save_learner(learner: Learner, folder: Path) -> None:
    """Save the weights and optimiser state unsharded, so that any number of ranks can load them."""
    save_weights(learner, folder)
    write_tensors(folder / _OPTIMISER, _gathered(learner, _moments, torch.float32))


def save_weights(learner: Learner, folder: Path, name: str = WEIGHTS) -> None:
    write_tensors(folder / name, _gathered(learner, _weights, torch.float32))


def is_readable(folder: Path) -> bool:
    """Return whether a checkpoint's weights and optimiser state are there, each of the size that it claims."""
    try:
        for name in (WEIGHTS, _OPTIMISER):
            with safe_open(folder / name, "pt"):
                pass
    except (OSError, SafetensorError):
        return False
    return True


def count_weights(folder: Path) -> int:
    return sum(tensor.numel() for _, tensor in read_tensors(folder / WEIGHTS))


def largest_gap(learner: Learner, folder: Path) -> float:
    own = _gathered(learner, _weights, torch.float32)
    return max((own[name] - tensor).abs().max().item() for name, tensor in read_tensors(folder / WEIGHTS))


def load_learner(learner: Learner, folder: Path) -> None:
    load_weights(learner, folder)
    load_optimiser(learner, folder)


def load_optimiser(learner: Learner, folder: Path) -> None:
    _broadcast(learner, read_tensors(folder / _OPTIMISER))


def load_weights(learner: Learner, folder: Path, name: str = WEIGHTS) -> None:
    """Load a checkpoint's weights, and reset the optimiser's state."""
    _set_weights(learner, read_tensors(folder / name, learner.trained))


def load_model_weights(learner: Learner, folder: Path) -> None:
    _set_weights(learner, model_weights(folder, learner.trained))


def _set_weights(learner: Learner, weights: Iterable[tuple[str, Tensor]]) -> None:
    _broadcast(learner, weights)
    learner.workers.all(learner, _reset_optimiser)
    learner.version += 1


def model_weights(folder: Path, names: Iterable[str] | None = None) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights of a checkpoint's model: their averages, if the run keeps those."""
    with safe_open(folder / _OPTIMISER, "pt") as file:
        state = set(file.keys())
        for name, weight in read_tensors(folder / WEIGHTS, names):
            yield name, file.get_tensor(key).clone() if (key := f"{name}:{AVERAGE}") in state else weight


def moments_of(optimiser: Optimizer, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the optimiser's state, with keys of the form `weight:kind`."""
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
    """Yield the named tensors, or all of them. Each is copied out of the file, so the file can be deleted."""
    try:
        with safe_open(path, "pt") as file:
            for name in file.offset_keys() if names is None else names:
                yield name, file.get_tensor(name).clone()
    except (OSError, SafetensorError) as error:
        raise OffleashError(
            f"The checkpoint {path.parent} is damaged ({error}). "
            "Delete it, and any after it, to resume from before it."
        ) from None


def save_model(learner: Learner, folder: Path, source: ModelSource) -> None:
    """Save a folder that `transformers`, or `peft` for an adapter, can load without Offleash."""
    save_pretrained(_whole_model(learner, torch.float32), source, folder)


def save_pretrained(model: Any, source: ModelSource, folder: Path) -> None:
    options = {}
    if hasattr(model, "peft_config"):
        # peft would ask the hub whether the vocabulary has changed. It never has, so only adapted layers count.
        embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
        options["save_embedding_layers"] = any(hasattr(layer, "base_layer") for layer in embeddings)
    with _as_disk_error(), quiet_progress_bars():
        model.save_pretrained(folder, **options)
        source.tokenizer.save_pretrained(folder)
    copy_processor_files(source, folder)


def save_for_sampling(learner: Learner, folder: Path, *, unties: bool = False) -> None:
    """Save the model without its tokenizer, in the precision that it computes in.

    With `unties`, an output layer that is tied to the embedding is saved as a weight of its own.
    """
    model = _whole_model(learner, learner.placement.precision)
    if unties:
        head = model.get_output_embeddings()
        head.weight = nn.Parameter(head.weight.clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    # Left to itself, peft would ask the hub each time whether the vocabulary has changed.
    options = {"save_embedding_layers": False} if learner.policy.has_adapter else {}
    with _as_disk_error(), quiet_progress_bars():
        model.save_pretrained(folder, **options)


_Selector = Callable[[Learner], Mapping[str, Tensor]]


def _whole_model(learner: Learner, dtype: torch.dtype) -> Any:
    select = _weights if learner.policy.has_adapter else _with_frozen_weights
    return with_weights(learner.placement.template, _gathered(learner, select, dtype)).model


def _weights(learner: Learner) -> Mapping[str, Tensor]:
    return learner.trained


def _with_frozen_weights(learner: Learner) -> Mapping[str, Tensor]:
    return dict(learner.policy.model.named_parameters()) | learner.trained


def _moments(learner: Learner) -> Mapping[str, Tensor]:
    return moments_of(learner.optimiser, learner.trained)


def _gathered(learner: Learner, select: _Selector, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the full tensors on the CPU. Unless they are sharded, this works even after another rank has died."""
    if learner.placement.split:
        return learner.workers.all(learner, _gather, select, dtype)[0]
    return _gather(learner, select, dtype)


def _gather(learner: Learner, select: _Selector, dtype: torch.dtype) -> dict[str, Tensor]:
    # A server gets the weights as the learner rounds them, which FSDP does to the nearest.
    cast: Callable[[Tensor, torch.dtype], Tensor] = Tensor.to if learner.placement.split else rounded
    wholes = ((name, whole(cast(tensor.detach(), dtype))) for name, tensor in select(learner).items())
    return {name: tensor.cpu() for name, tensor in wholes if learner.workers.rank == 0}


def _broadcast(learner: Learner, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Broadcast the tensors from rank 0, so that the other ranks need no access to the run's folder."""
    for key, tensor in tensors:
        shapes = [(key, tensor.to("meta"))] * (learner.workers.count - 1)
        learner.workers.each(learner, _receive, [(key, tensor), *shapes])


@torch.no_grad()
def _receive(learner: Learner, key: str, tensor: Tensor) -> None:
    """Receive one weight or optimiser tensor from rank 0, and keep this rank's part of it."""
    device, (name, _, kind) = learner.policy.device, key.partition(":")
    tensor = torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device)
    if learner.workers.count > 1:
        distributed.broadcast(tensor, 0)
    weight = learner.trained[name]
    if kind == "step" or tensor.shape != weight.shape:  # A count, or Adafactor's row or column means.
        learner.optimiser.state[weight][kind] = tensor
        return
    if kind:
        learner.optimiser.state[weight][kind] = torch.empty_like(weight)
    target = learner.optimiser.state[weight][kind] if kind else weight
    target.copy_(learner.placement.own_part(tensor, weight))


def _reset_optimiser(learner: Learner) -> None:
    learner.optimiser.state.clear()
    learner.placement.refresh()


@contextmanager
def _as_disk_error() -> Iterator[None]:
    """Raise OSError for a full disk, which safetensors and tokenizers report with their own exceptions."""
    try:
        yield
    except Exception as error:
        if "os error" in str(error):
            raise OSError(str(error)) from error
        raise
