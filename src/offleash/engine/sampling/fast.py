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
from offleash.engine.kernels.fused import sampling_forwards
from offleash.engine.policy import FastPolicy
from offleash.engine.sampling.base import SMALLER_CACHE, Completion, LocalSampler, Request, SamplingParams
from offleash.engine.sampling.batch import Batch
from offleash.engine.sampling.decoders import Capture, Decoder, GraphDecoder
from offleash.engine.sampling.kv_cache import KVCache
from offleash.engine.sampling.prefix_cache import PrefixCache
from offleash.engine.swapping import Forwards, swapped

# In float32, making the sampler's copy of the weights costs as much as about this many decode steps gain from it.
STEPS_WORTH_A_COPY = 8


class FastSampler(LocalSampler):
    """Decodes with the fast policy, and keeps its KV cache within `cache_bytes` or the default."""

    def __init__(
        self,
        policy: FastPolicy,
        stop_ids: Collection[int],
        cache_bytes: float | None,
        capture: Capture | None = None,
    ) -> None:
        self._policy, self._stop_ids, self._capture = policy, stop_ids, capture
        self._given_bytes, self._bytes_per_token = cache_bytes, _bytes_per_token(policy)
        # On a CPU, more rows than this run no faster.
        self._most_rows = 256 if policy.device.type == "cpu" else 1024
        self._weights_are_fixed = False
        self._forwards: Forwards = {}
        self._prefixes = PrefixCache(0)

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
        most_tokens = max(request.limit(sampling) for request in requests)
        rows, prompts, longest = self._capacity(requests, most_tokens)
        grows = self._capture is None
        caches = KVCache(prompts, longest, grows=grows), KVCache(rows, most_tokens, grows=grows)
        decoder = (
            GraphDecoder(self._policy, *caches, self._capture)
            if self._capture
            else Decoder(self._policy, *caches)
        )
        batch = Batch(decoder, self._prefixes)
        waiting = deque(requests)
        in_order: deque[Completion] = deque()
        steps = most_tokens * math.ceil(len(requests) / rows)
        with swapped(self._forwards_for(rows, steps)):
            while waiting or in_order:
                while (
                    waiting
                    and batch.size < rows
                    and (waiting[0].prompt in batch.prompts or len(batch.prompts) < prompts)
                ):
                    in_order.append(batch.admit(waiting.popleft()))
                batch.advance(sampling, self._stop_ids, next_prompt=waiting[0].prompt if waiting else None)
                finished = []
                while in_order and in_order[0].stop:
                    finished.append(in_order.popleft())
                yield finished

    def _forwards_for(self, rows: int, steps: int) -> Forwards:
        """Return fused and prepacked forward passes, which compute with a copy of the weights, if that pays.

        A single row gains nothing from them, since its time all goes to reading the weights from memory.
        """
        policy = self._policy
        pays = rows > 1 and steps >= STEPS_WORTH_A_COPY
        if not self._forwards and matmul.prepacks_weights(policy.device) and (pays or policy.mixes_precision):
            self._forwards = sampling_forwards(policy.language_model, rows, fuses=policy.fuses)
        return self._forwards

    def _capacity(self, requests: Sequence[Request], most_tokens: int) -> tuple[int, int, int]:
        """Return how many rows and prompts fit the KV cache at full length, and the longest prompt's length."""
        distinct = {request.prompt for request in requests}
        longest = max(map(len, distinct))
        # One long completion keeps its prompt in the cache, so allow more prompts than full groups would need.
        prompts_per_row = min(1.0, 3 * len(distinct) / len(requests))
        affordable = int(
            self._prefixes.most_bytes // self._bytes_per_token / (most_tokens + prompts_per_row * longest)
        )
        rows = max(1, min(len(requests), self._most_rows, affordable))
        return rows, min(len(distinct), max(min(rows, 2), int(rows * prompts_per_row))), longest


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
