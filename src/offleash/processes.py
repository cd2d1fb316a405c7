"""A process's rank in a torchrun job, and the signals that stop it."""

import gc
import os
import signal
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

TERMINATIONS = (signal.SIGTERM, signal.SIGHUP)


def process_count() -> int:
    return _from_torchrun("WORLD_SIZE", 1)


def local_world_size() -> int:
    return _from_torchrun("LOCAL_WORLD_SIZE", 1)


def process_rank() -> int:
    return _from_torchrun("RANK", 0)


def local_rank() -> int:
    return _from_torchrun("LOCAL_RANK", 0)


def _from_torchrun(name: str, default: int) -> int:
    launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
    return int(os.environ.get(name, default)) if launched else default


@contextmanager
def handling_stops(handler: Any, signals: Collection[int] = (signal.SIGINT, *TERMINATIONS)) -> Iterator[None]:
    """Send the signals, by default Ctrl-C, SIGTERM and SIGHUP, to the handler while the block runs.

    Only the main thread gets signals, so on any other thread this does nothing.
    """
    numbers = set(signals) if threading.current_thread() is threading.main_thread() else set()
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup ignores it, and it must stay ignored.
        numbers.discard(signal.SIGHUP)
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous_handler in previous.items():
            signal.signal(number, previous_handler)


_CLAIMED = threading.Event()


def claim_process() -> None:
    """Declare that this process runs nothing but Offleash, which may therefore change it for good."""
    _CLAIMED.set()
    gc.freeze()  # What has been imported lasts until the end, and each full collection would search it again.


def is_own_process() -> bool:
    return _CLAIMED.is_set()
