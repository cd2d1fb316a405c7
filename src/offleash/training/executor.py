"""The thread pool on which environments step.

Its threads are daemons, because `ThreadPoolExecutor` would wait at exit for one that hangs.
"""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import copy_context
from queue import SimpleQueue
from threading import Event, Thread
from typing import Any

Submit = Callable[[Callable[[], Any]], Future[Any]]

_SECONDS_TO_FINISH = 2


@contextmanager
def executor(workers: int) -> Iterator[Submit]:
    """Yield a function that submits work and returns a future. With one worker, the work runs inline."""
    if workers == 1:
        yield _run_inline
        return
    queue = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()
    threads: list[Thread] = []
    closed = Event()

    def work() -> None:
        while (task := queue.get()) and not closed.is_set():
            function, future = task
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    def submit(function: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        queue.put((function, future))
        if len(threads) < workers:
            # Copy the context, because it holds the time limit for users' code.
            thread = Thread(target=copy_context().run, args=(work,), daemon=True)
            thread.start()
            threads.append(thread)
        return future

    try:
        yield submit
    finally:
        closed.set()
        for _ in range(workers):
            queue.put(None)
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))


def _run_inline(function: Callable[[], Any]) -> Future[Any]:
    """Run the function on this thread, where users' code may use signals and needs no locks."""
    future: Future[Any] = Future()
    future.set_result(function())
    return future
