"""Ctrl-C and SIGTERM stop a run at once, unless that would leave its weights halfway through a step."""

import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from offleash.errors import Terminated
from offleash.processes import handling_stops


class Interrupts:
    def __init__(self, announce: Callable[[str], None]) -> None:
        self._announce = announce
        self._holding = False
        self._held: KeyboardInterrupt | None = None

    def listening(self) -> AbstractContextManager[None]:
        return handling_stops(self._handle)

    @contextmanager
    def held(self) -> Iterator[None]:
        """The first signal waits for the end of the block. A second does not."""
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
            waiting, self._held = self._held, None
        if waiting:
            raise waiting

    def _handle(self, number: int, frame: object) -> None:
        stop = Terminated() if number == signal.SIGTERM else KeyboardInterrupt()
        if not self._holding or self._held:
            raise stop
        self._held = stop
        self._announce("Stopping once this step is saved. Press Ctrl-C again to stop now.")
