"""A pool holds a command's servers. Its requests run on their own thread, so they go on during an update."""

import asyncio
import resource
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

from anyio.from_thread import BlockingPortal, start_blocking_portal

from offleash.engine.sampling.base import Completion, Request, SamplingParams
from offleash.errors import OffleashError
from offleash.servers.client import REQUESTS_AT_ONCE, Server, Version

_Result = TypeVar("_Result")
_OTHER_FILES = 512


class ServerPool:
    """Spreads requests over its servers, and limits how many are in flight."""

    def __init__(self, portal: BlockingPortal, servers: Sequence[Server], max_num_seqs: int) -> None:
        self.servers = servers
        self.capacity = _open_sockets(max(REQUESTS_AT_ONCE, max_num_seqs) * len(servers))
        self._portal = portal
        self._busy = dict.fromkeys(servers, 0)
        self._in_flight = asyncio.Semaphore(self.capacity)

    def load_version(self, version: Version) -> None:
        self.on_each(lambda server: server.load_version(version))

    def on_each(self, action: Callable[[Server], Awaitable[None]]) -> None:
        """Run the action on all servers at once, and wait until all have finished."""
        for future in [self._portal.start_task_soon(action, server) for server in self.servers]:
            future.result()

    def ask(self, question: Callable[[], Awaitable[_Result]]) -> _Result:
        """Run a coroutine function on the pool's thread, and return its result."""
        return self._portal.call(question)

    def submit(
        self, request: Request, sampling: SamplingParams, server: Server | None = None
    ) -> Future[Completion]:
        """Send the request to the given server, or else to the least busy one."""
        return self._portal.start_task_soon(self._complete, request, sampling, server)

    async def _complete(
        self, request: Request, sampling: SamplingParams, server: Server | None
    ) -> Completion:
        async with self._in_flight:
            server = server or min(self.servers, key=self._busy.__getitem__)
            self._busy[server] += 1
            try:
                return await server.complete(request, sampling)
            finally:
                self._busy[server] -= 1


def _open_sockets(wanted: int) -> int:
    """Raise the limit on open files to leave room for so many requests, and return how many it does."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted + _OTHER_FILES:
        soft = wanted + _OTHER_FILES if hard < 0 else min(hard, wanted + _OTHER_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return wanted if soft < 0 else min(wanted, max(soft - _OTHER_FILES, soft // 4))


@contextmanager
def open_pool(servers: Sequence[Server], context: int, max_num_seqs: int = 0) -> Iterator[ServerPool]:
    """Connect to the servers, and check that each can take `context` tokens of prompt and completion."""
    with start_blocking_portal() as portal:
        pool = ServerPool(portal, servers, max_num_seqs)
        try:
            pool.on_each(Server.connect)
            for server in servers:
                if (limit := server.context) < context:
                    raise OffleashError(
                        f"The server {server.name} takes {limit:,} tokens, and a prompt with its completion can have "
                        f"{context:,}. Start it with {server.context_flag} {context}, or lower --max-new-tokens."
                    )
            yield pool
        finally:
            pool.on_each(lambda server: server.close())
