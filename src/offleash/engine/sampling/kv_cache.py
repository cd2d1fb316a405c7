"""The sampler's KV cache stores each prompt's keys and values once, apart from each row's own."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from offleash.engine.kernels.attention import Layer

Context = dict[tuple[int, str], Tensor]
"""One sequence's keys and values outside the cache, each layer's as [heads, tokens, width]."""


class KVCache:
    """Each layer's keys and values as [entries, heads, tokens, width], growing as needed.

    An entry is the slot of one prompt or one completion, and a place is a token's position within its entry.
    """

    def __init__(self, entries: int, most_tokens: int, *, grows: bool = True) -> None:
        """A cache that never grows takes all of its memory at once, and so stays where a CUDA graph has seen it."""
        self.most_entries, self.most_tokens, self._grows = entries, most_tokens, grows
        self._stores: dict[tuple[int, str], Tensor] = {}

    @property
    def bytes(self) -> int:
        return sum(store.nbytes for store in self._stores.values())

    def grow_only_for(self, entries: int) -> None:
        if self._grows:
            self.most_entries = entries

    def write(
        self, layer: Layer, entries: Tensor, places: Tensor, key: Tensor, value: Tensor, tokens: int
    ) -> None:
        """Store one token at each place. No entry will then have more than `tokens`."""
        self._with_room((layer.index, "key"), key, tokens)[entries, :, places] = key
        self._with_room((layer.index, "value"), value, tokens)[entries, :, places] = value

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
            tokens = states.shape[1]
            self._with_room(name, states.transpose(0, 1), tokens)[entry, :, :tokens] = states

    def _with_room(self, name: tuple[int, str], like: Tensor, tokens: int) -> Tensor:
        """Return the store of that name, grown to hold so many tokens. `like` is [tokens, heads, width]."""
        store = self._stores.get(name)
        if store is None:
            store = like.new_zeros(self.most_entries, like.shape[1], 0, like.shape[2])
        if store.shape[2] < tokens:
            room = min(max(2 * tokens, 32), self.most_tokens) if self._grows else self.most_tokens
            store = functional.pad(store[: self.most_entries], (0, 0, 0, room - store.shape[2]))
            self._stores[name] = store
        return store
