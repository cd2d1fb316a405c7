"""The sampler's keys and values: each prompt's once, and each row's own beside them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from offleash.engine.attention import Layer, PackedLayout
from offleash.engine.packing import Tree


class Shelf:
    """For each layer, keys and values of shape [entries, heads, tokens, width]. It grows with the tokens."""

    def __init__(self, entries: int, most_tokens: int) -> None:
        self.most_entries, self._most_tokens = entries, most_tokens
        self._stores: dict[tuple[int, str], Tensor] = {}

    def write(
        self, layer: Layer, entries: Tensor, places: Tensor, key: Tensor, value: Tensor, tokens: int
    ) -> None:
        for kind, states in (("key", key), ("value", value)):
            store = self._stores.get((layer.index, kind))
            if store is None:
                store = states.new_zeros(self.most_entries, states.shape[1], 0, states.shape[2])
            if store.shape[2] < tokens:
                room = min(max(2 * tokens, 32), self._most_tokens)
                store = self._stores[layer.index, kind] = functional.pad(
                    store[: self.most_entries], (0, 0, 0, room - store.shape[2])
                )
            store[entries, :, places] = states

    def read(self, layer: Layer, entries: int, tokens: int) -> tuple[Tensor, Tensor]:
        key, value = (self._stores[layer.index, kind][:entries, :, :tokens] for kind in ("key", "value"))
        return key, value

    def move(self, sources: Sequence[int], targets: Sequence[int], tokens: int) -> None:
        for store in self._stores.values():
            for source, target in zip(sources, targets, strict=True):
                store[target, :, :tokens] = store[source, :, :tokens]


class PrefillLayout:
    """Reads prompts side by side, with what they begin with alike only once, and shelves their keys and values."""

    def __init__(self, shelf: Shelf, prompts: Mapping[int, Sequence[int]], device: torch.device) -> None:
        """`prompts` are by their entries on the shelf."""
        self._shelf, self._longest, tree = shelf, max(map(len, prompts.values())), Tree()
        places = [place for prompt in prompts.values() for place in tree.add(prompt, [])]
        entries = [entry for entry, prompt in prompts.items() for _ in prompt]
        self.ids, self.positions, self._places, self._entries = (
            torch.tensor(values, device=device) for values in (tree.ids, tree.positions, places, entries)
        )
        self._packed = PackedLayout(tree.segments, device)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        positions, keys, values = (
            each.index_select(0, self._places) for each in (self.positions, key, value)
        )
        self._shelf.write(layer, self._entries, positions, keys, values, self._longest)
        return self._packed.attend(layer, query, key, value)


@dataclass(frozen=True)
class RowState:
    prompt_entry: int
    prompt_tokens: int
    own_tokens: int


class DecodeLayout:
    """One new token a row. The rows of one prompt meet its keys in one product, so that they are read once."""

    def __init__(self, prompts: Shelf, own: Shelf, rows: Sequence[RowState], device: torch.device) -> None:
        self._prompts, self._own = prompts, own
        self._prompt_width = max(row.prompt_tokens for row in rows)
        self._own_width = max(row.own_tokens for row in rows) + 1
        self._prompt_tokens = torch.tensor([row.prompt_tokens for row in rows], device=device)
        self._own_tokens = torch.tensor([row.own_tokens for row in rows], device=device)
        self.positions = self._prompt_tokens + self._own_tokens
        self._rows = torch.arange(len(rows), device=device)
        self._masks: dict[int | None, tuple[Tensor, Tensor]] = {}

        # A table of prompts × seats, in which each row has a seat at its prompt.
        taken: Counter[int] = Counter()
        seats = []
        for row in rows:
            seats.append((row.prompt_entry, taken[row.prompt_entry]))
            taken[row.prompt_entry] += 1
        self._table = prompt_count, width = max(taken) + 1, max(taken.values())
        self._seats = torch.tensor([entry * width + seat for entry, seat in seats], device=device)
        self._sitters = self._rows.new_zeros(prompt_count * width).index_put_((self._seats,), self._rows)

    def advance(self) -> None:
        """On to every row's next token."""
        self._own_width += 1
        self._own_tokens, self.positions = self._own_tokens + 1, self.positions + 1
        self._masks.clear()

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self._own.write(layer, self._rows, self._own_tokens, key, value, self._own_width)
        own_mask, prompt_mask = self._masks_for(layer.window, query.dtype)
        by_key_head = query.unflatten(1, (key.shape[1], -1))
        own_states = self._own.read(layer, len(query), self._own_width)
        of_own, own_mass = _attended(layer, by_key_head, *own_states, own_mask)
        if not self._prompt_width:
            return of_own.flatten(1, 2)
        prompt_states = self._prompts.read(layer, self._table[0], self._prompt_width)
        of_prompt, prompt_mass = map(
            self._unseated, _attended(layer, self._seated(query), *prompt_states, prompt_mask)
        )
        own_share = (own_mass - prompt_mass.view(own_mass.shape)).sigmoid_().to(query.dtype)
        of_prompt.view(of_own.shape).lerp_(of_own, own_share[..., None])
        return of_prompt

    def _seated(self, of_rows: Tensor) -> Tensor:
        """[rows, heads, …] to [prompts, heads, seats, …]"""
        return of_rows.index_select(0, self._sitters).unflatten(0, self._table).transpose(1, 2)

    def _unseated(self, of_seats: Tensor) -> Tensor:
        return of_seats.transpose(1, 2).flatten(0, 1).index_select(0, self._seats)

    def _masks_for(self, window: int | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        def mask(width: int, tokens: Tensor, asking: Tensor) -> Tensor:
            places = torch.arange(width, device=tokens.device)
            hidden = places >= tokens[:, None]
            if window:
                hidden |= asking[:, None] - places >= window
            # It is finite, so that a prompt that is all hidden has no mass, and not an undefined one.
            return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -1e30)[:, None]

        if window not in self._masks:
            self._masks[window] = (
                mask(self._own_width, self._own_tokens + 1, self._own_tokens)[:, None],
                self._seated(mask(self._prompt_width, self._prompt_tokens, self.positions)),
            )
        return self._masks[window]


def _attended(layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over [batch, heads, tokens, width], and the logarithm of each softmax's denominator."""
    if query.is_cpu and layer.softcap is None and query.shape[-1] == value.shape[-1]:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
        result, mass = kernel(query, key, value, attn_mask=mask, scale=layer.scale)
        return result, mass
    by_key_head = (query * layer.scale).reshape(*key.shape[:2], -1, query.shape[-1])
    scores = layer.capped(by_key_head @ key.mT).view(*query.shape[:-1], -1).add_(mask)
    result = scores.softmax(-1).view(*by_key_head.shape[:-1], -1) @ value
    return result.view(*query.shape[:-1], -1), scores.float().logsumexp(-1)
