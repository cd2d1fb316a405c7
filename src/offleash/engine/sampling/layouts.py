"""Layouts that compute the sampler's attention, and fill its KV cache as they do."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from offleash.engine.kernels.attention import Layer, PackedLayout, suits_products
from offleash.engine.kernels.compiling import USUAL_ROWS, DynamicDimensions
from offleash.engine.kernels.matmul import wide_product
from offleash.engine.packing import Tree
from offleash.engine.sampling.kv_cache import KVCache

SMALLEST_WIDTH_STEP = 128
# With fewer queries for each key, widening the cached keys costs more than plain products gain.
_FEWEST_QUERIES_FOR_PRODUCTS = 32

Tokens = tuple[int, ...]


class PrefillLayout:
    """Prefills several sequences in one pass, and computes their shared prefixes once."""

    def __init__(
        self, cache: KVCache, sequences: Mapping[int, tuple[Tokens, Tokens]], device: torch.device
    ) -> None:
        """`sequences` has for each entry of the cache any context that it leaves out, and then its own tokens."""
        self._cache, tree = cache, Tree()
        places = [
            place for context, own in sequences.values() for place in tree.add(own, tree.add(context, []))
        ]
        entries = [entry for entry, (_, own) in sequences.items() for _ in own]
        in_entry = [at for _, own in sequences.values() for at in range(len(own))]
        self.ids, self.positions, self._places, self._entries, self._in_entry = (
            torch.tensor(values, device=device)
            for values in (tree.ids, tree.positions, places, entries, in_entry)
        )
        self._packed = PackedLayout(tree.segments, device)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = (each.index_select(0, self._places) for each in (key, value))
        self._cache.write(layer, self._entries, self._in_entry, keys, values)
        return self._packed.attend(layer, query, key, value)


@dataclass(frozen=True)
class Extension:
    """Tokens to add to a prompt whose first tokens are already in the KV cache."""

    entry: int
    cached: int
    ids: Sequence[int]

    @property
    def positions(self) -> range:
        return range(self.cached, self.cached + len(self.ids))


class ExtendLayout:
    """Prefills only the new ends of several prompts, such as the observations of episodes."""

    def __init__(self, cache: KVCache, extensions: Sequence[Extension], device: torch.device) -> None:
        self._cache, self._extensions = cache, extensions
        self._sizes = [len(each.ids) for each in extensions]
        self._longest = max(each.positions.stop for each in extensions)
        self.ids = torch.tensor([token for each in extensions for token in each.ids], device=device)
        self.positions = torch.tensor([at for each in extensions for at in each.positions], device=device)
        self._entries = torch.tensor([each.entry for each in extensions for _ in each.ids], device=device)
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self._cache.write(layer, self._entries, self.positions, key, value)
        if layer.window not in self._masks:
            self._masks[layer.window] = _mask(self.positions, self._longest, layer.window, query.dtype)
        masks, results = self._masks[layer.window].split(self._sizes), []
        for each, queries, mask in zip(self._extensions, query.split(self._sizes), masks, strict=True):
            tokens = each.positions.stop
            keys, values = self._cache.read(layer, slice(each.entry, each.entry + 1), tokens)
            # The query heads that share a key head stand as a batch, over which that head is broadcast.
            queries = queries.unflatten(1, (key.shape[1], -1)).permute(2, 1, 0, 3)
            keys, values = (states.expand(len(queries), -1, -1, -1) for states in (keys, values))
            result, total = _attention(layer, queries, keys, values, mask[:, :tokens])
            results.append(_beside_sinks(layer, result.permute(2, 1, 0, 3), total.permute(2, 1, 0)))
        return torch.cat(results)


@dataclass(frozen=True)
class RowState:
    """Which cache entry holds a row's prompt, and how many tokens are cached for it."""

    prompt_entry: int
    prompt_tokens: int
    own_tokens: int


@dataclass(frozen=True)
class DecodeShape:
    """The sizes of all tensors in some consecutive decode steps."""

    rows: int
    prompts: int
    slots: int
    """The most rows that one prompt has."""
    prompt_width: int
    own_width: int

    @classmethod
    def of(cls, rows: Sequence[RowState], steps: int) -> "DecodeShape":
        taken = Counter(row.prompt_entry for row in rows)
        widths = max(row.prompt_tokens for row in rows), max(row.own_tokens for row in rows) + steps
        return cls(len(rows), max(taken) + 1, max(taken.values()), *widths)

    def rounded_up(self, prompts: KVCache, own: KVCache) -> "DecodeShape":
        """Return a larger shape that these caches hold, and that will also suit many later steps."""
        return DecodeShape(
            min(round_up(self.rows, 8), own.entries),
            min(round_up(self.prompts, 4), prompts.entries),
            round_up(self.slots, 8),
            min(round_up(self.prompt_width, SMALLEST_WIDTH_STEP), prompts.tokens),
            min(round_up(self.own_width, SMALLEST_WIDTH_STEP), own.tokens),
        )


def round_up(size: int, smallest_step: int) -> int:
    """Round up to one of four sizes between two powers of 2, so that under a quarter is wasted."""
    step = max(smallest_step, 2 ** size.bit_length() // 8)
    return -(-size // step) * step


class DecodeLayout:
    """Decodes one token a row.

    Each row attends to its own tokens, all rows of a prompt attend to that prompt together, and the two results are
    mixed by their shares of the softmax. So a prompt's keys are read only once.
    """

    def __init__(
        self,
        prompts: KVCache,
        own: KVCache,
        rows: Sequence[RowState],
        shape: DecodeShape,
        device: torch.device,
    ) -> None:
        """Rows that only pad the shape decode into entries of the cache that no completion uses."""
        self._prompts, self._own, self.shape = prompts, own, shape
        self._plans: dict[tuple[object, ...], _DecodePlan] = {}
        # The table is [prompts, slots]. Each row takes one of its prompt's slots, and unused slots hold row 0.
        table = [[0] * shape.slots for _ in range(shape.prompts)]
        taken: Counter[int] = Counter()
        columns = []
        for index, row in enumerate(rows):
            table[row.prompt_entry][taken[row.prompt_entry]] = index
            columns.append((row.prompt_entry, taken[row.prompt_entry], row.prompt_tokens, row.own_tokens))
            taken[row.prompt_entry] += 1
        columns += [(0, 0, 0, 0)] * (shape.rows - len(rows))
        self._table = torch.tensor(table, device=device)
        self._state = torch.tensor(list(zip(*columns, strict=True)), device=device)
        self._entries, self._slots, self._prompt_tokens, self._own_tokens = self._state.unbind()
        self._rows = torch.arange(shape.rows, device=device)

    def begin_step(self) -> Tensor:
        """Forget the masks of the last step, and return each row's position."""
        self._plans.clear()
        return self._prompt_tokens + self._own_tokens

    def advance(self) -> None:
        self._own_tokens += 1

    def copy_(self, other: "DecodeLayout") -> None:
        """Take the rows of a layout of the same shape, into the tensors that a CUDA graph reads."""
        self._table.copy_(other._table)
        self._state.copy_(other._state)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        shapes = (states.shape[1:] for states in (query, key, value))
        return self.attention_of(layer, query.dtype, *shapes)(query, key, value)

    def attention_of(self, layer: Layer, dtype: torch.dtype, *shapes: Sequence[int]) -> "DecodeAttention":
        """`shapes` are the (heads, width) of the layer's queries, keys and values."""
        query, key, value = shapes
        if (kind := (layer.window, key[0], query[0] // key[0], dtype)) not in self._plans:
            self._plans[kind] = self._plan(*kind)
        own, prompts = (
            (cache.store((layer.index, "key"), key, dtype), cache.store((layer.index, "value"), value, dtype))
            for cache in (self._own, self._prompts)
        )
        return DecodeAttention(layer, own, prompts, self._plans[kind])

    def _plan(self, window: int | None, key_heads: int, queries: int, dtype: torch.dtype) -> "_DecodePlan":
        device = self._table.device
        heads, within = torch.arange(key_heads, device=device)[:, None], torch.arange(queries, device=device)
        rows = self._table[:, None, :, None].expand(-1, -1, -1, queries).flatten(2).contiguous()
        prompt_mask = _mask(self._prompt_tokens + self._own_tokens, self.shape.prompt_width, window, dtype)
        padding = torch.arange(self.shape.prompt_width, device=device) >= self._prompt_tokens[:, None]
        return _DecodePlan(
            places=(self._rows, self._own_tokens.clone()),
            own_mask=_mask(self._own_tokens, self.shape.own_width, window, dtype),
            prompt_mask=prompt_mask.masked_fill_(padding, _masked(dtype))[rows],
            by_prompt=(rows, heads, within.repeat(self._table.shape[1])),
            by_row=(
                self._entries[:, None, None].clone(),
                heads,
                self._slots[:, None, None] * queries + within,
            ),
        )


class _DecodePlan(NamedTuple):
    """The masks and indices that layers of one shape and window share within a decode step."""

    places: tuple[Tensor, Tensor]
    """Where in the cache each row's new token goes."""
    own_mask: Tensor
    prompt_mask: Tensor
    by_prompt: tuple[Tensor, Tensor, Tensor]
    """Rearranges [rows, key heads, queries] into [prompts, key heads, slots × queries]."""
    by_row: tuple[Tensor, Tensor, Tensor]
    """Undoes `by_prompt`."""


class DecodeAttention(NamedTuple):
    """One layer's attention in a decode step. It reads only tensors, so one compiled graph serves all layers."""

    layer: Layer
    own: tuple[Tensor, Tensor]
    prompts: tuple[Tensor, Tensor]
    plan: _DecodePlan

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        layer, plan = self.layer, self.plan
        for store, states in zip(self.own, (key, value), strict=True):
            store[plan.places[0], :, plan.places[1]] = states
        # The query heads that share a key head stand as its queries: [rows, key heads, queries, width].
        query = query.unflatten(1, (key.shape[1], -1))
        attention = _by_broadcasting if torch.compiler.is_compiling() else _attention
        mask = plan.own_mask[:, None, None]
        result, total = attention(layer, query, *_masked_part(self.own, mask), mask)
        if plan.prompt_mask.shape[3]:
            keys, values = _masked_part(self.prompts, plan.prompt_mask)
            of_prompt, prompt_total = _attention(layer, query[plan.by_prompt], keys, values, plan.prompt_mask)
            prompt_total = prompt_total[plan.by_row]
            share = (prompt_total - total).sigmoid_().to(result.dtype)
            result = of_prompt[plan.by_row].lerp_(result, 1 - share[..., None])
            if layer.sinks is not None:
                total = torch.logaddexp(total, prompt_total)
        return _beside_sinks(layer, result, total)

    def dynamic_dimensions(self) -> DynamicDimensions:
        plan, rows, prompts, queries = self.plan, USUAL_ROWS, 4, 24
        yield from ((store, {0: 48, 2: 96}) for store in self.own)
        yield from ((store, {0: 6, 2: 160}) for store in self.prompts)
        yield from ((each, {0: rows}) for each in (*plan.places, *plan.by_row[::2]))
        yield plan.own_mask, {0: rows, 1: 64}
        yield plan.prompt_mask, {0: prompts, 2: queries, 3: 128}
        yield plan.by_prompt[0], {0: prompts, 2: queries}
        yield plan.by_prompt[2], {0: queries}


def _masked_part(stores: tuple[Tensor, Tensor], mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the entries and tokens of a cache that the mask is for."""
    keys, values = (store.narrow(0, 0, len(mask)).narrow(2, 0, mask.shape[3]) for store in stores)
    return keys, values


def _mask(positions: Tensor, keys: int, window: int | None, dtype: torch.dtype) -> Tensor:
    """Return the causal mask to add to the scores of queries at these positions, as [queries, keys]."""
    distance = positions[:, None] - torch.arange(keys, device=positions.device)
    hidden = (distance < 0) | (distance >= window) if window else distance < 0
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, _masked(dtype))


def _masked(dtype: torch.dtype) -> float:
    """A finite mask keeps a row with nothing to attend to from becoming NaN. Its part then gets no weight."""
    return max(-1e30, torch.finfo(dtype).min)


def _attention(
    layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the attention output, and the log-sum-exp of each query's scores in float32."""
    is_eager = not torch.compiler.is_compiling()
    if is_eager and query.shape[2] >= _FEWEST_QUERIES_FOR_PRODUCTS and suits_products(layer, query, key):
        scores = torch.add(mask, wide_product(query, key), alpha=layer.scale)
        shares = scores.softmax(-1)
        return shares.to(value.dtype) @ value, scores.amax(-1) - shares.amax(-1).log_()
    if query.is_cpu and layer.softcap is None and key.shape[3] == value.shape[3]:
        flash = torch._scaled_dot_product_flash_attention_for_cpu
        return flash(query, key, value, attn_mask=mask, scale=layer.scale)
    return _by_products(layer, query, key, value, mask)


def _by_products(
    layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """`_attention` on any device. The scores stay in float32, since those of Qwen2 are in the thousands."""
    scores = layer.capped(wide_product(query, key).mul_(layer.scale)).add_(mask)
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)


def _by_broadcasting(
    layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """`_attention` for a few queries, as products and sums that a compiler fuses into one reading of the cache."""
    results, totals = [], []
    for each in query.float().split(1, 2):
        scores = (each * key).sum(-1) * layer.scale + mask[:, :, 0]
        largest = scores.amax(-1, keepdim=True)
        odds = (scores - largest).exp()
        total = odds.sum(-1, keepdim=True)
        results.append((odds[..., None] * value).sum(-2) / total)
        totals.append(largest + total.log())
    return torch.stack(results, 2).to(value.dtype), torch.cat(totals, 2)


def _beside_sinks(layer: Layer, result: Tensor, total: Tensor) -> Tensor:
    """Return [tokens, key heads, queries, width] as [tokens, heads, width], less any sinks' share of the softmax."""
    result = result.flatten(1, 2)
    if layer.sinks is None:
        return result
    return result * (total.flatten(1) - layer.sinks).sigmoid_().to(result.dtype)[..., None]
