"""Giving modules other forward passes, for a while."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

Forwards = Mapping[nn.Module, Callable[..., Any]]

LLAMAS_KIN = ("Llama", "Mistral", "Qwen2", "Qwen3")


@contextmanager
def swapped(forwards: Forwards) -> Iterator[None]:
    """Afterwards the model is copied and saved as the stock one that it is."""
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module in forwards:
            vars(module).pop("forward", None)


def is_hooked(module: nn.Module) -> bool:
    """Whether calling it may do more than its class says."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
