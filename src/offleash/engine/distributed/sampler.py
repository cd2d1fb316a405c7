"""Sampling on every rank of a worker group, each with its own copy of the policy."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby

from offleash.engine.distributed.placement import Placement
from offleash.engine.policy import Policy
from offleash.engine.sampling.base import Completion, LocalSampler, Request, SamplingParams

# All ranks sample for this long between reports, so that none sits idle and Ctrl-C takes effect soon.
_SECONDS_BETWEEN_REPORTS = 1.0


class DistributedSampler:
    def __init__(self, placement: Placement, sampler_of: Callable[[Policy], LocalSampler]) -> None:
        self._placement, self._workers, self._sampler_of = placement, placement.workers, sampler_of
        self._work: Generator[list[Completion], None, None]
        self._sampler: LocalSampler | None = None
        self._held = ExitStack()
        self._ranks_of_episodes: dict[tuple[int, ...], int] = {}
        self._workers.register(self)

    @contextmanager
    def fixed_weights(self) -> Iterator[None]:
        """Keep each rank's sampler, and each episode on the rank that has its KV cache."""
        if self._sampler:
            yield
            return
        self._ranks_of_episodes = {}
        try:
            self._workers.all(self, DistributedSampler._hold)
            yield
        finally:
            self._workers.all(self, DistributedSampler._release)

    def sample(
        self, requests: Sequence[Request], sampling: SamplingParams
    ) -> Generator[Completion, None, None]:
        if requests:
            with self.fixed_weights():
                yield from self._sample(requests, sampling)

    def before_update(self, upcoming: Sequence[Request], sampling: SamplingParams) -> None:
        """Do nothing, because this sampler holds no memory outside `fixed_weights`."""

    def _sample(self, requests: Sequence[Request], sampling: SamplingParams) -> Iterator[Completion]:
        earlier, self._ranks_of_episodes = self._ranks_of_episodes, {}
        ranks = [
            earlier.get(request.prompt[: request.earlier_tokens], rank)
            for request, rank in zip(requests, _assign_ranks(requests, self._workers.count), strict=True)
        ]
        shares: list[list[Request]] = [[] for _ in range(self._workers.count)]
        for request, rank in zip(requests, ranks, strict=True):
            shares[rank].append(request)
        finished: list[deque[Completion]] = [deque() for _ in shares]
        try:
            self._workers.each(self, DistributedSampler._begin, [(share, sampling) for share in shares])
            for rank in ranks:
                while not finished[rank]:
                    reports = self._workers.all(self, DistributedSampler._sample_for_interval)
                    for queue, completions in zip(finished, reports, strict=True):
                        queue.extend(completions)
                completion = finished[rank].popleft()
                if completion.request.may_go_on:
                    self._ranks_of_episodes[(*completion.request.prompt, *completion.ids)] = rank
                yield completion
        finally:
            self._workers.all(self, DistributedSampler._end)

    def _hold(self) -> None:
        # Sharded weights are gathered once, because gathering them for every token would take far longer.
        self._sampler = self._sampler_of(self._placement.whole_policy())
        self._held.enter_context(self._sampler.fixed_weights())

    def _release(self) -> None:
        self._sampler = None
        self._held.close()

    def _begin(self, requests: Sequence[Request], sampling: SamplingParams) -> None:
        assert self._sampler
        self._work = self._sampler.work(requests, sampling)

    def _sample_for_interval(self) -> list[Completion]:
        finished, until = [], time.monotonic() + _SECONDS_BETWEEN_REPORTS
        for completions in self._work:
            finished += completions
            if time.monotonic() > until:
                break
        return finished

    def _end(self) -> None:
        self._work.close()


def _assign_ranks(requests: Sequence[Request], count: int) -> list[int]:
    """Return a rank for each request. A prompt's requests stay together unless that would unbalance the ranks."""
    ranks: list[int] = []
    loads, fair_share = [0] * count, math.ceil(len(requests) / count)
    for _, group in groupby(requests, key=lambda request: request.prompt):
        left = len(list(group))
        while left:
            rank = loads.index(min(loads))
            taken = min(left, fair_share - loads[rank])
            ranks += [rank] * taken
            loads[rank] += taken
            left -= taken
    return ranks
