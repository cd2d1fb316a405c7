"""Attention over a packed row, registered so that `transformers` models call it.

The layout arrives as an argument of the model's forward pass. Each continuation attends only to its prompt and to
itself, so no work is spent on the pairs of tokens that a dense mask over a group would hide.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from offleash.engine.kernels import matmul

IMPLEMENTATION = "offleash"
# These bound the masks, scores and copies of keys that one kernel call needs, however long the sequences are.
QUERIES_IN_A_PIECE, KEYS_IN_A_BLOCK = 1024, 2**15
# On a CPU, a block with up to this many keys keeps its copy of them for the backward pass, which is quicker.
KEYS_KEPT_ON_A_CPU = 2**13
_WIDEST_HEAD_FOR_FLASH = 256
# Gathering a segment's keys and values costs as much as this many more queries would.
_QUERIES_PER_GATHER = 32
_MOST_SCORES_BY_PRODUCTS, SCORES_AT_ONCE = 2**23, 2**19

KeysAndValues = dict[int, tuple[Tensor, Tensor]]
"""By the index of the layer."""


@dataclass(frozen=True)
class Layer:
    index: int
    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None = None
    """In gpt-oss each head has a learned score that takes a share of the softmax, and adds nothing to the output."""

    def capped(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else self.softcap * torch.tanh(scores / self.softcap)


class AttentionLayout(Protocol):
    """Knows which tokens of a packed row attend to which, and computes that attention."""

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The inputs and the result are [tokens, heads, width]."""


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: AttentionLayout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    index, scale = getattr(module, "layer_idx"), scaling or query.shape[-1] ** -0.5  # noqa: B009
    layer = Layer(index, scale, sliding_window, softcap, s_aux)
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return layout.attend(layer, query, key, value)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)


@dataclass(frozen=True)
class Segment:
    """A run of tokens in the row that attend to a whole prefix, and causally to each other."""

    prefix: Sequence[int]
    own: range
    parts: tuple["Segment", ...] = ()
    """The short segments that this one was merged from, if any. Each of them sees only its own prefix."""

    @property
    def whole(self) -> bool:
        """Return whether the prefix is so short that redoing its queries in a causal kernel beats using a mask."""
        return 3 * len(self.prefix) < len(self.own) and not self.parts

    def pieces(self, window: int | None, needs_mask: bool) -> Iterator["Segment"]:
        """Yield the segment in parts whose masks are small, and without the keys that the window hides."""
        if self.whole and not needs_mask and not (window and window < len(self.prefix) + len(self.own)):
            yield self
            return
        for start in range(0, len(self.own), QUERIES_IN_A_PIECE):
            before = [*self.prefix, *self.own[:start]]
            yield Segment(
                before[-window:] if window else before, self.own[start : start + QUERIES_IN_A_PIECE]
            )


class PackedLayout:
    """Computes attention for a row's segments, batching those of similar length."""

    def __init__(
        self, segments: Sequence[Segment], device: torch.device, earlier: KeysAndValues | None = None
    ) -> None:
        """If the row leaves out the first tokens that the segments count, `earlier` has their keys and values."""
        self._segments, self._device, self._earlier = segments, device, earlier or {}
        self._skipped = next((len(key) for key, _ in self._earlier.values()), 0)
        self._plans: dict[tuple[int | None, bool], tuple[list[_Block], Tensor]] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if (kind := (layer.window, layer.softcap is not None)) not in self._plans:
            self._plans[kind] = self._plan(*kind)
        blocks, rows = self._plans[kind]
        states = query, key, value, *self._earlier.get(layer.index, ())
        return torch.cat([block.attend(layer, *states) for block in blocks]).index_select(0, rows)

    def _plan(self, window: int | None, needs_mask: bool) -> tuple[list["_Block"], Tensor]:
        """Return the blocks, and for each token its row in their concatenated results."""
        pieces = [piece for segment in self._segments for piece in segment.pieces(window, needs_mask)]
        pieces = list(_merged(pieces, window))
        blocks = [_Block(similar, self._skipped, self._device) for similar in _of_like_length(pieces)]
        rows, start = [0] * max(piece.own.stop for piece in pieces), 0
        for block in blocks:
            for piece in block.segments:
                first = start + (len(piece.prefix) if piece.whole else 0)
                rows[piece.own.start : piece.own.stop] = range(first, first + len(piece.own))
                start += block.queries.shape[1]
        return blocks, torch.tensor(rows[self._skipped :], device=self._device)


def _merged(segments: Sequence[Segment], window: int | None) -> Iterator[Segment]:
    """Merge neighbours where that is less work, as for short replies that would each gather one long prompt."""
    parts: list[Segment] = []
    prefix: set[int] = set()

    def cost(own: int, before: int) -> int:
        return (own + _QUERIES_PER_GATHER) * (before + own)

    def whole_run() -> Segment:
        own = range(parts[0].own.start, parts[-1].own.stop)
        return parts[0] if len(parts) == 1 else Segment(sorted(prefix), own, tuple(parts))

    for each in segments:
        if parts:
            start, stop = parts[0].own.start, parts[-1].own.stop
            wider, own = prefix.union(place for place in each.prefix if place < start), each.own.stop - start
            apart = cost(stop - start, len(prefix)) + cost(len(each.own), len(each.prefix))
            fits = own <= QUERIES_IN_A_PIECE and not (window and window < len(wider) + own)
            if stop == each.own.start and fits and cost(own, len(wider)) <= apart:
                parts.append(each)
                prefix = wider
                continue
            yield whole_run()
        parts, prefix = [each], set(each.prefix)
    if parts:
        yield whole_run()


def _of_like_length(segments: Sequence[Segment]) -> Iterator[list[Segment]]:
    """Yield lists of segments that can share one kernel call with little padding."""
    block: list[Segment] = []
    most_keys = 0
    for segment in sorted(segments, key=lambda segment: (segment.whole, -len(segment.own))):
        keys = len(segment.prefix) + len(segment.own)
        if block and (
            segment.whole != block[0].whole
            or len(segment.own) < 0.75 * len(block[0].own) - 8
            or (len(block) + 1) * max(most_keys, keys) > KEYS_IN_A_BLOCK
        ):
            yield block
            block, most_keys = [], 0
        if segment.own:
            block.append(segment)
            most_keys = max(most_keys, keys)
    if block:
        yield block


class _Block:
    """Segments padded on the right to one length, so that the causal mask alone hides the padding."""

    def __init__(self, segments: Sequence[Segment], skipped: int, device: torch.device) -> None:
        self.segments = segments
        self._whole = segments[0].whole
        self.keys = _padded([[*segment.prefix, *segment.own] for segment in segments], device)
        queries = self.keys if self._whole else _padded([segment.own for segment in segments], device)
        # The results for a prefix's queries are not used, so a skipped token's query may be any other's.
        self.queries = (queries - skipped).clamp_(min=0)
        firsts = [0 if self._whole else len(segment.prefix) for segment in segments]
        self._first_queries = torch.tensor(firsts, device=device)
        self._is_small = device.type == "cpu" and self.keys.numel() <= KEYS_KEPT_ON_A_CPU
        self._is_a_slice = len(segments) == 1 and not segments[0].prefix and not skipped
        self._kept_mask: Tensor | None = None
        self._strangers = self._keys_of_other_parts() if any(each.parts for each in segments) else None

    def _keys_of_other_parts(self) -> Tensor:
        """Return which earlier keys each query of a merged segment must not see, as [segments, 1, queries, keys]."""
        hidden = np.zeros((len(self.segments), 1, self.queries.shape[1], self.keys.shape[1]), bool)
        for mask, segment in zip(hidden[:, 0], self.segments, strict=True):
            keys = np.array([*segment.prefix, *segment.own])
            for part in segment.parts:
                rows = mask[part.own.start - segment.own.start : part.own.stop - segment.own.start]
                rows[:] = True
                rows[:, keys.searchsorted([*part.prefix, *part.own])] = False
        return torch.from_numpy(hidden).to(self.keys.device)

    def attend(self, layer: Layer, *states: Tensor) -> Tensor:
        window = layer.window if layer.window and layer.window < self.keys.shape[1] else None
        causal = self._whole and window is None and layer.softcap is None
        if causal or self._is_small or not torch.is_grad_enabled():
            return self._attend(layer, window, causal, *states)
        # The backward pass makes the mask and each segment's copy of its prefix again, so no layer holds them.
        result: Tensor = checkpoint(
            self._attend, layer, window, causal, *states, use_reentrant=False, preserve_rng_state=False
        )
        return result

    def _attend(
        self,
        layer: Layer,
        window: int | None,
        causal: bool,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *earlier: Tensor,
    ) -> Tensor:
        if earlier:
            key, value = torch.cat([earlier[0], key]), torch.cat([earlier[1], value])
        query, key, value = (
            self._gather(query, self.queries),
            self._gather(key, self.keys),
            self._gather(value, self.keys),
        )
        if suits_products(layer, query, key):
            wide_mask = self._mask(window, torch.float32)
            result: Tensor = _ByProducts.apply(query, key, value, wide_mask, layer.scale)  # type: ignore[no-untyped-call]
            return result.transpose(1, 2).flatten(0, 1)
        mask = None if causal else self._mask(window, query.dtype)
        return _kernel(layer, query, key, value, mask).transpose(1, 2).flatten(0, 1)

    def _gather(self, states: Tensor, indices: Tensor) -> Tensor:
        """Gather [tokens, heads, width] into [segments, heads, tokens, width]."""
        own = self.segments[0].own
        chosen = (
            states[own.start : own.stop] if self._is_a_slice else states.index_select(0, indices.flatten())
        )
        return torch.unflatten(chosen, 0, indices.shape).transpose(1, 2)

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if self._kept_mask is not None and self._kept_mask.dtype == dtype:
            return self._kept_mask
        keys = torch.arange(self.keys.shape[1], device=self.keys.device)
        queries = (self._first_queries[:, None] + keys[: self.queries.shape[1]]).clamp_(max=len(keys) - 1)
        hidden = keys > queries[:, None, :, None]
        if self._strangers is not None:
            hidden |= self._strangers
        if window:
            hidden |= keys <= queries[:, None, :, None] - window
        mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        self._kept_mask = mask if self._is_small else None
        return mask


def suits_products(layer: Layer, query: Tensor, key: Tensor) -> bool:
    """Return whether plain products beat torch's fused kernel, which leaves a CPU's bfloat16 units half idle."""
    is_small = query.shape[:3].numel() * key.shape[2] <= _MOST_SCORES_BY_PRODUCTS
    has_units = query.is_cpu and query.dtype == torch.bfloat16 and matmul.has_bfloat16_units()
    return has_units and is_small and layer.softcap is None and layer.sinks is None


class _ByProducts(torch.autograd.Function):
    """Attention as two batched products and a softmax, with the query heads of a key head folded into its queries.

    The scores stay in float32, since some models' are in the thousands. The backward pass computes them again.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
        folded, key, value = (
            query.reshape(*key.shape[:2], -1, key.shape[3]),
            key.contiguous(),
            value.contiguous(),
        )
        ctx.scale, ctx.shape = scale, query.shape
        ctx.save_for_backward(folded, key, value, mask)
        results = [
            _probabilities(queries, keys, masks, scale) @ values
            for queries, keys, values, masks in _in_parts(folded, key, value, mask)
        ]
        return torch.cat(results).view(*query.shape[:3], -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        parts, whole = [], gradient.reshape(*ctx.saved_tensors[0].shape[:3], -1)
        for folded, key, value, mask, gradient in _in_parts(*ctx.saved_tensors, whole):
            shares = _probabilities(folded, key, mask, ctx.scale)
            of_scores = torch._softmax_backward_data(gradient @ value.mT, shares, -1, shares.dtype)
            parts.append((of_scores @ key, of_scores.mT @ folded, shares.mT @ gradient))
        of_query, of_key, of_value = map(torch.cat, zip(*parts, strict=True))
        return of_query.mul_(ctx.scale).view(ctx.shape), of_key.mul_(ctx.scale), of_value, None, None


def _in_parts(folded: Tensor, key: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Take a few segments at a time, so that their scores stay in the processor's cache."""
    segments = max(1, SCORES_AT_ONCE // (folded.shape[1:3].numel() * key.shape[2]))
    return zip(*(each.split(segments) for each in (folded, key, *others)), strict=True)


def _probabilities(folded: Tensor, key: Tensor, mask: Tensor, scale: float) -> Tensor:
    scores = matmul.wide_product(folded, key)
    by_head = scores.view(len(scores), -1, *mask.shape[2:])
    torch.add(mask, by_head, alpha=scale, out=by_head)
    return scores.softmax(-1).to(key.dtype)


def _kernel(layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Compute attention on [segments, heads, tokens, width]. Without a mask it is causal."""
    suits_flash = mask is None and query.dtype != torch.float32 and query.shape[3] <= _WIDEST_HEAD_FOR_FLASH
    if layer.softcap or layer.sinks is not None or not (query.is_cpu or suits_flash):
        # A GPU's memory-efficient kernel needs a key head for each query head. Otherwise torch builds all scores.
        key, value = (
            states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value)
        )
    if layer.softcap:
        assert mask is not None
        scores = layer.capped(query.float() @ key.float().mT * layer.scale) + mask
        return scores.softmax(-1).to(value.dtype) @ value
    if layer.sinks is not None:
        # A sink is one more token in front, with a value of 0. In 8 more columns, its key gives every query the
        # sink's score. So the ordinary kernels serve, and never build all scores.
        query = functional.pad(query, (0, 8, 1, 0), value=1)
        key, value = (functional.pad(states, (0, 8, 1, 0)) for states in (key, value))
        key[:, :, 0, -1] = layer.sinks / layer.scale
        mask = None if mask is None else functional.pad(mask, (1, 0, 1, 0))
    result = functional.scaled_dot_product_attention(
        query,
        key,
        value,
        mask,
        is_causal=mask is None,
        scale=layer.scale,
        enable_gqa=key.shape[1] < query.shape[1],
    )
    return result if layer.sinks is None else result[:, :, 1:, :-8]


def _padded(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([[*row, *[row[-1]] * (width - len(row))] for row in rows], device=device)
