"""Ctrl-C, SIGTERM and SIGHUP stop a run at once, unless that would leave its weights halfway through a step."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from offleash.processes import handling_stops
from offleash.user_code.time_limit import enforcing_stops, forget_calls, stop_for


class Interrupts:
    """Handles the stop signals, and defers them while the weights are being updated or saved."""

    def __init__(self, announce: Callable[[str], None]) -> None:
        self._announce = announce
        self._holding = False
        self._held: int | None = None
        self._is_stopping = False

    @contextmanager
    def listening(self, save: Callable[[], None] | None = None) -> Iterator[None]:
        """Turn the signals into exceptions. If users' code swallows them, another thread calls `save`."""
        with handling_stops(self._handle), enforcing_stops(save):
            yield

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Defer the first signal until the block ends. A second signal stops the run at once."""
        self._holding = True
        forget_calls()
        try:
            yield
        finally:
            self._holding = False
            waiting, self._held = self._held, None
        if waiting:
            raise stop_for(waiting)

    def _handle(self, number: int, frame: object) -> None:
        # A closing terminal sends SIGHUP more than once, which is not a request to stop without saving.
        if number == signal.SIGHUP and self._is_stopping:
            return
        self._is_stopping = True
        if not self._holding or self._held not in (None, signal.SIGHUP):
            raise stop_for(number)
        self._held = number
        self._announce("Stopping once this step is saved. Press Ctrl-C again to stop now.")
