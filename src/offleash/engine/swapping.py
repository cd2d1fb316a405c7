"""Temporarily replacing the forward passes of a model's modules."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

Forwards = Mapping[nn.Module, Callable[..., Any]]

LLAMA_FAMILY = ("Llama", "Mistral", "Qwen2", "Qwen3")


@contextmanager
def swapped(forwards: Forwards) -> Iterator[None]:
    """Use these forward passes inside the block, so that afterwards the model is copied and saved as it was.

    A module that already has its own `forward` attribute keeps it.
    """
    stock = [module for module in forwards if "forward" not in vars(module)]
    try:
        for module in stock:
            vars(module)["forward"] = forwards[module]
        yield
    finally:
        for module in stock:
            vars(module).pop("forward", None)


def is_hooked(module: nn.Module) -> bool:
    """Return whether the module has a hook or its own `forward`, and so may do more than its class says."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks", "forward")
    return any(vars(module).get(kind) for kind in kinds)
