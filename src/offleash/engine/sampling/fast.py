"""The fast sampler uses continuous batching: a waiting request joins as soon as a completion finishes."""

import math
from collections import deque
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from offleash.engine.devices import default_cache_bytes, if_out_of_memory
from offleash.engine.kernels import matmul
from offleash.engine.kernels.attention import Layer
from offleash.engine.kernels.head import centred
from offleash.engine.kernels.layer import eagerly
from offleash.engine.kernels.linear import Linear, joined
from offleash.engine.policy import FastPolicy
from offleash.engine.quantised import is_quantised
from offleash.engine.sampling import layouts
from offleash.engine.sampling.base import SMALLER_CACHE, Completion, LocalSampler, Request, SamplingParams
from offleash.engine.sampling.batch import Batch
from offleash.engine.sampling.decoders import Capture, Decoder, GraphDecoder, compiled_when_decoding
from offleash.engine.sampling.kv_cache import KVCache
from offleash.engine.sampling.prefix_cache import PrefixCache
from offleash.engine.sampling.scheduler import Scheduler
from offleash.engine.swapping import Forwards, swapped

# In float32, making the sampler's copy of the weights costs as much as about this many decode steps gain from it.
STEPS_WORTH_A_COPY = 8
_WIDTH_STEP = 32


class FastSampler(LocalSampler):
    """Decodes with the fast policy, and keeps its KV cache within `cache_bytes` or the default."""

    def __init__(
        self,
        policy: FastPolicy,
        stop_ids: Collection[int],
        cache_bytes: float | None,
        capture: Capture | None = None,
        compiles: bool = False,
    ) -> None:
        self._layer_function = compiled_when_decoding if compiles else eagerly
        self._policy, self._stop_ids, self._capture = policy, stop_ids, capture
        self._given_bytes, self._bytes_per_token = cache_bytes, _bytes_per_token(policy)
        # On a CPU, more rows than this run no faster.
        self._max_num_seqs = 256 if policy.device.type == "cpu" else 1024
        self._weights_are_fixed = False
        self._forwards: Forwards = {}
        self._prefixes = PrefixCache(0, self._bytes_per_token)

    @contextmanager
    def fixed_weights(self) -> Iterator[None]:
        """Keep the copy of the weights, and the KV cache of open episodes, from one call to the next."""
        outer, self._weights_are_fixed = self._weights_are_fixed, True
        if not outer:
            self._prefixes.most_bytes = self._given_bytes or default_cache_bytes(self._policy.device)
        try:
            yield
        finally:
            self._weights_are_fixed = outer
            if not outer:
                self._forwards = {}
                self._prefixes.clear()

    def work(
        self, requests: Sequence[Request], sampling: SamplingParams
    ) -> Generator[list[Completion], None, None]:
        self._prefixes.reserve_for(requests)
        if requests:
            with self.fixed_weights(), if_out_of_memory("while sampling", SMALLER_CACHE):
                yield from self._work(requests, sampling)

    def _work(self, requests: Sequence[Request], sampling: SamplingParams) -> Iterator[list[Completion]]:
        caches = KVCache(self._policy.device), KVCache(self._policy.device)
        decoder = (
            GraphDecoder(self._policy, *caches, self._capture)
            if self._capture
            else Decoder(self._policy, *caches)
        )
        batch, in_order = Batch(decoder, self._prefixes), deque(map(Completion, requests))
        scheduler = Scheduler(
            batch,
            caches,
            self._prefixes,
            in_order,
            sampling,
            most_tokens=self._prefixes.most_bytes // self._bytes_per_token,
            max_num_seqs=self._max_num_seqs,
            width_step=layouts.SMALLEST_WIDTH_STEP if self._capture else _WIDTH_STEP,
        )
        rows = min(len(requests), self._max_num_seqs)
        steps = max(request.limit(sampling) for request in requests) * math.ceil(len(requests) / rows)
        with swapped(self._forwards_for(rows, steps)):
            while in_order:
                scheduler.schedule()
                batch.advance(sampling, self._stop_ids, scheduler.next_prompt)
                finished = []
                while in_order and in_order[0].stop:
                    finished.append(in_order.popleft())
                yield finished

    @torch.no_grad()
    def _forwards_for(self, rows: int, steps: int) -> Forwards:
        """Return the quickest forward passes. On x86 they compute with a prepacked copy of the weights, if that pays.

        A single row gains nothing from a copy, since its time all goes to reading the weights from memory.
        """
        policy, model = self._policy, self._policy.language_model
        pays = rows > 1 and steps >= STEPS_WORTH_A_COPY
        may_copy = matmul.prepacks_weights(policy.device) and not any(map(is_quantised, model.parameters()))
        if self._forwards or not (may_copy and (pays or policy.mixes_precision)):
            return self._forwards or policy.layer_forwards(self._layer_function)
        forwards = dict(policy.layer_forwards(self._layer_function, copied_for=rows))
        if policy.mixes_precision:
            head = model.get_output_embeddings()
            forwards[head] = joined([Linear(centred(head.weight)(slice(None)), head.bias)], rows).__call__
        covered = {part for module in forwards for part in module.modules()}
        forwards |= {
            each: joined([Linear.of(each)], rows).__call__
            for each in matmul.large_linears(model)
            if each not in covered
        }
        self._forwards = forwards
        return forwards


class _ByteCounter:
    """A layout that counts the bytes that one token adds to the KV cache."""

    bytes = 0

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.bytes += key.nbytes + value.nbytes
        return value.repeat_interleave(query.shape[1] // value.shape[1], dim=1)


@torch.no_grad()
def _bytes_per_token(policy: FastPolicy) -> int:
    counter, zero = _ByteCounter(), torch.zeros(1, dtype=torch.long, device=policy.device)
    policy.hidden_states(zero, zero, counter)
    return counter.bytes
