"""Sampling on servers, from a fixed model or from one that is being trained."""

import math
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import cast

from offleash.engine.devices import release_cached_memory
from offleash.engine.sampling.base import Completion, Request, SamplingParams
from offleash.servers.client import Version
from offleash.servers.pool import ServerPool
from offleash.servers.vllm import VllmServer
from offleash.servers.weight_sync import WeightSync

# Completions are yielded in order, so this many batches are queued to keep the servers busy behind a long one.
_BATCHES_AHEAD = 16


class ServerSampler:
    def __init__(self, pool: ServerPool, version: Version) -> None:
        self._pool, self._version = pool, version
        self._true_temperatures = {1.0}
        """At these temperatures, the server's log-probabilities are known to be those that it sampled with."""

    def sample(
        self, requests: Sequence[Request], sampling: SamplingParams
    ) -> Generator[Completion, None, None]:
        if requests:
            self._prepare(requests, sampling)
        futures = (self._submit(request, sampling) for request in requests)
        pending = deque(islice(futures, _BATCHES_AHEAD * self._pool.capacity))
        estimates_entropy = (
            sampling.top_p == 1 and not sampling.top_k and sampling.temperature in self._true_temperatures
        )
        try:
            while pending:
                completion = pending[0].result()
                pending.popleft()
                pending.extend(islice(futures, 1))
                # A server gives no entropies. A sampled token's surprisal is an unbiased estimate of one.
                completion.total_entropy = (
                    -math.fsum(completion.logprobs) if estimates_entropy and completion.logprobs else None
                )
                yield completion
        finally:
            for future in pending:
                future.cancel()

    def fixed_weights(self) -> AbstractContextManager[None]:
        """Do nothing, because a server has a prefix cache of its own."""
        return nullcontext()

    def before_update(self, upcoming: Sequence[Request], sampling: SamplingParams) -> None:
        """Do nothing, because no weights are trained."""

    def _prepare(self, requests: Sequence[Request], sampling: SamplingParams) -> None:
        self._pool.load_version(self._version)

    def _submit(self, request: Request, sampling: SamplingParams) -> Future[Completion]:
        return self._pool.submit(request, sampling)


class TrainingSampler(ServerSampler):
    """Sends the learner's weights to the servers before it samples."""

    def __init__(self, pool: ServerPool, weight_sync: WeightSync, *, shares_device: bool) -> None:
        super().__init__(pool, Version(""))
        self._weight_sync, self._shares_device, self._awake = weight_sync, shares_device, True
        self._true_temperatures.add(weight_sync.learner.temperature)
        self._ahead: dict[tuple[Request, SamplingParams], Future[Completion]] = {}

    def sample(
        self, requests: Sequence[Request], sampling: SamplingParams
    ) -> Generator[Completion, None, None]:
        early = {request for request in requests if (request, sampling) in self._ahead}
        for completion in super().sample(requests, sampling):
            completion.steps_behind = int(completion.request in early)
            yield completion

    def before_update(self, upcoming: Sequence[Request], sampling: SamplingParams) -> None:
        """Start on the next step's requests or, if there are none, put servers that share the GPU to sleep."""
        for unused in self._ahead.values():
            unused.cancel()
        self._ahead = {}
        if upcoming:
            self._prepare(upcoming, sampling)
            self._ahead = {(each, sampling): self._pool.submit(each, sampling) for each in upcoming}
        elif self._shares_device:
            self._set_awake(False)

    def _prepare(self, requests: Sequence[Request], sampling: SamplingParams) -> None:
        if all((request, sampling) in self._ahead for request in requests):
            return
        wait(self._ahead.values())  # A server holds one version at a time.
        self._set_awake(True)
        self._weight_sync.update(requests, sampling)

    def _submit(self, request: Request, sampling: SamplingParams) -> Future[Completion]:
        return self._ahead.pop((request, sampling), None) or self._pool.submit(request, sampling)

    def _set_awake(self, awake: bool) -> None:
        if awake != self._awake:
            workers = self._weight_sync.learner.workers
            workers.all(workers, release_cached_memory)
            self._pool.on_each(lambda server: cast(VllmServer, server).set_awake(awake))
            self._awake = awake
