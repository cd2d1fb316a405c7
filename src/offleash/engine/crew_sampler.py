"""Sampling on every process of a crew, with each process's own copy of the policy."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from itertools import groupby

from offleash.engine.draws import Draw, LocalSampler, Request, Sampling
from offleash.engine.placement import Placement
from offleash.engine.policy import Policy

# Equal stints keep all processes busy between two reports, and let a stop be heard soon.
_SECONDS_IN_A_STINT = 1.0


class CrewSampler:
    def __init__(self, placement: Placement, sampler_of: Callable[[Policy], LocalSampler]) -> None:
        self._placement, self._crew, self._sampler_of = placement, placement.crew, sampler_of
        self._work: Generator[list[Draw], None, None]
        self._crew.enrol(self)

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> Generator[Draw, None, None]:
        if not requests:
            return
        ranks = _dealt(requests, self._crew.count)
        shares: list[list[Request]] = [[] for _ in range(self._crew.count)]
        for request, rank in zip(requests, ranks, strict=True):
            shares[rank].append(request)
        finished: list[deque[Draw]] = [deque() for _ in shares]
        try:
            self._crew.each(self, CrewSampler._begin, [(share, sampling) for share in shares])
            for rank in ranks:
                while not finished[rank]:
                    for queue, draws in zip(finished, self._crew.all(self, CrewSampler._stint), strict=True):
                        queue.extend(draws)
                yield finished[rank].popleft()
        finally:
            self._crew.all(self, CrewSampler._end)

    def stand_by(self, upcoming: Sequence[Request], sampling: Sampling) -> None:
        """It holds nothing between two calls."""

    def _begin(self, requests: Sequence[Request], sampling: Sampling) -> None:
        # Sharded weights are gathered once, as gathering them for every token would take far longer.
        self._work = self._sampler_of(self._placement.whole_policy()).work(requests, sampling)

    def _stint(self) -> list[Draw]:
        finished, until = [], time.monotonic() + _SECONDS_IN_A_STINT
        for draws in self._work:
            finished += draws
            if time.monotonic() > until:
                break
        return finished

    def _end(self) -> None:
        self._work.close()


def _dealt(requests: Sequence[Request], count: int) -> list[int]:
    """A process for each request. Those of one prompt stay together, unless that would leave a process idle."""
    ranks: list[int] = []
    loads, fair = [0] * count, math.ceil(len(requests) / count)
    for _, alike in groupby(requests, key=lambda request: request.prompt):
        left = len(list(alike))
        while left:
            rank = loads.index(min(loads))
            taken = min(left, fair - loads[rank])
            ranks += [rank] * taken
            loads[rank] += taken
            left -= taken
    return ranks
