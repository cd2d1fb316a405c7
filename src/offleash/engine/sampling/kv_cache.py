"""The sampler's KV cache stores each prompt's keys and values once, apart from each row's own."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from offleash.engine.kernels.attention import Layer

Context = dict[tuple[int, str], Tensor]
"""One sequence's keys and values outside the cache, each layer's as [heads, tokens, width]."""


class KVCache:
    """Each layer's keys and values as [entries, heads, tokens, width].

    An entry is the slot of one prompt or one completion, and a place is a token's position within its entry.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.entries = self.tokens = 0
        self._stores: dict[tuple[int, str], Tensor] = {}

    @property
    def places(self) -> int:
        return self.entries * self.tokens

    def resize(self, entries: int, tokens: int) -> None:
        """Add or cut entries and places at the end. A CUDA graph must then be captured again."""
        if (entries, tokens) != (self.entries, self.tokens):
            padding = (0, 0, 0, tokens - self.tokens, 0, 0, 0, entries - self.entries)
            for name, store in self._stores.items():
                self._stores[name] = functional.pad(store, padding)
            self.entries, self.tokens = entries, tokens

    def store(self, name: tuple[int, str], head_shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return a layer's "key" or "value" tensor. `head_shape` is (heads, width)."""
        if name not in self._stores:
            shape = self.entries, head_shape[0], self.tokens, head_shape[1]
            self._stores[name] = torch.zeros(shape, dtype=dtype, device=self._device)
        return self._stores[name]

    def write(self, layer: Layer, entries: Tensor, places: Tensor, key: Tensor, value: Tensor) -> None:
        """Store one token at each place."""
        for name, states in (("key", key), ("value", value)):
            self.store((layer.index, name), states.shape[1:], states.dtype)[entries, :, places] = states

    def read(self, layer: Layer, entries: slice, tokens: int) -> tuple[Tensor, Tensor]:
        used = entries, slice(None), slice(tokens)
        return self._stores[layer.index, "key"][used], self._stores[layer.index, "value"][used]

    def copy(self, sources: Sequence[int], targets: Sequence[int], tokens: int) -> None:
        entries = torch.tensor([sources, targets])
        for store in self._stores.values():
            entries, used = entries.to(store.device), store[:, :, :tokens]
            used.index_copy_(0, entries[1], used.index_select(0, entries[0]))

    def view_of(self, entry: int, tokens: int) -> Context:
        return {name: store[entry, :, :tokens] for name, store in self._stores.items()}

    def restore(self, entry: int, context: Context) -> None:
        for name, states in context.items():
            self.store(name, states.shape[::2], states.dtype)[entry, :, : states.shape[1]] = states
