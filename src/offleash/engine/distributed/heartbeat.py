"""The ranks of a job share a heartbeat, so that none waits for ever on one that has died or failed."""

import os
import sys
from threading import Event, Thread
from typing import Any, Self

import torch
from torch import distributed

from offleash.errors import OffleashError

_SECONDS_BETWEEN_BEATS = 0.2
# The main thread gets this long to notice a failure and save. torchrun kills a process after 30 seconds.
SECONDS_OF_GRACE = 20.0


def lost_contact(rank: int, cause: object = None) -> OffleashError:
    detail = f" ({str(cause).strip().splitlines()[0]})" if cause else ""
    return OffleashError(
        f"Process {rank} lost contact with another process of the job{detail}. "
        "Repeat the command, on any number of processes: it goes on from what was saved."
    )


class Heartbeat:
    """Runs an all-reduce on a thread, and exits this process if that hangs after another has ended."""

    def __init__(self, group: Any) -> None:
        self._group, self._ended = group, Event()
        self._thread = Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        self._thread.join(SECONDS_OF_GRACE)

    def _beat(self) -> None:
        ended = torch.zeros(1)
        try:
            while not ended:
                ended.fill_(self._ended.wait(_SECONDS_BETWEEN_BEATS))
                distributed.all_reduce(ended, group=self._group)
        except RuntimeError:
            pass
        if not self._ended.wait(SECONDS_OF_GRACE):
            # The main thread may be inside a collective operation on a GPU, where no exception can reach it.
            print(f"offleash: {lost_contact(distributed.get_rank())}", file=sys.stderr, flush=True)
            os._exit(2)
