"""Ending user code that exceeds its time limit, or that keeps running after a stop signal.

User code runs on the caller's thread, so it may hold any state and use signals. An overdue call is ended in the
first of these ways that works:

1. A signal raises an exception in it.
2. Another thread saves the run and exits.
3. If C code holds the GIL, so that no thread can run, `faulthandler` prints the stacks and exits.
"""

import ctypes
import faulthandler
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, NoReturn

from offleash.errors import OffleashError, Terminated
from offleash.processes import TERMINATIONS, handling_stops

# Users' code is left SIGALRM. The timer of this signal counts processor time, and needs no thread of ours to fire.
_SIGNAL, _TIMER = signal.SIGVTALRM, signal.ITIMER_VIRTUAL
_TICK, _SECONDS_TO_UNWIND, _SECONDS_FOR_CLEANUP = 0.1, 1, 10
_SECONDS_BEFORE_EXITING, _SECONDS_BEFORE_FAULTHANDLER, _SECONDS_TO_SAVE = 4, 10, 600
_SHOW_CURSOR = b"\x1b[?25h"  # The progress bar hides the cursor.


class _Overdue(BaseException):
    """Passes through a user's `except Exception`, and then becomes an `OffleashError`."""


@dataclass(eq=False)
class _Call:
    name: str
    thread: int
    due: float
    stop: BaseException | None = None
    """The call raises this as it ends, even if the user's code has caught it."""
    raised_at: float = -math.inf


class _Watchdog:
    """Times the calls of user code that one command has in progress."""

    def __init__(self, limit: float) -> None:
        self._limit, self._process, self._thread = limit, os.getpid(), threading.get_ident()
        self._gets_signals = threading.current_thread() is threading.main_thread()
        self._calls: list[_Call] = []
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._is_exiting = False
        self.save: Callable[[], None] | None = None

    @contextmanager
    def call(self, name: str) -> Iterator[None]:
        if os.getpid() != self._process:
            yield
            return
        call = _Call(name, threading.get_ident(), time.monotonic() + self._limit)
        try:
            self._set_calls(lambda calls: [*calls, call])
            yield
        finally:
            self._set_calls(lambda calls: [each for each in calls if each is not call])
            if self._is_exiting:
                threading.Event().wait()
            if call.stop:
                self._abandon_unless_in_call()
                raise self._as_error(call.stop)

    def on_stop_signal(self, handler: Callable[..., Any], number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except KeyboardInterrupt as stop:
            # In a notebook, an interrupt must not kill the kernel.
            if number != signal.SIGINT or not ("ipykernel" in sys.modules or hasattr(sys, "ps1")):
                self._limit = min(self._limit, _SECONDS_FOR_CLEANUP)
                for call in self._calls:
                    call.due = min(call.due, time.monotonic() + _SECONDS_TO_UNWIND)
                self._set_calls(list)
            self._raise(stop)

    def on_timer(self, number: int, frame: FrameType | None) -> None:
        if call := self._next_to_interrupt():
            self._raise(call.stop or _Overdue(call.name))

    def forget_calls(self) -> None:
        self._set_calls(lambda calls: [])

    def before_fork(self) -> None:
        if self._calls and os.getpid() == self._process:
            faulthandler.cancel_dump_traceback_later()  # A child would wait for its thread, which it lacks.

    def after_fork(self) -> None:
        if os.getpid() == self._process:
            self._set_calls(list)

    def close(self) -> None:
        self._closed.set()
        self.forget_calls()
        if self._watcher.ident:
            self._watcher.join()

    def _set_calls(self, change: Callable[[list[_Call]], list[_Call]]) -> None:
        """Change the calls in progress, and set the timers by the one that is due first."""
        with self._lock:
            before, self._calls = self._calls, change(self._calls)
            if self._is_exiting or not (before or self._calls):
                return
            left = min((call.due for call in self._calls), default=math.inf) - time.monotonic()
            is_timed = left < threading.TIMEOUT_MAX / 2 and not self._closed.is_set()
            if self._gets_signals:
                signal.setitimer(_TIMER, max(left, _TICK) if is_timed else 0, _TICK)
            if not is_timed:
                faulthandler.cancel_dump_traceback_later()
                return
            faulthandler.dump_traceback_later(max(left, 0) + _SECONDS_BEFORE_FAULTHANDLER, file=2, exit=True)
            if not self._watcher.ident:
                self._watcher.start()

    def _watch(self) -> None:
        while not self._closed.wait(_TICK):
            first = min(self._calls, key=lambda call: call.due, default=None)
            if first is None or (late := time.monotonic() - first.due) < 0:
                continue
            if late >= _SECONDS_BEFORE_EXITING:
                self._save_and_exit(first)
            if self._gets_signals:
                signal.pthread_kill(self._thread, _SIGNAL)
            elif call := self._next_to_interrupt():
                call.stop = _Overdue(call.name)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(call.thread), ctypes.py_object(_Overdue)
                )

    def _next_to_interrupt(self) -> _Call | None:
        now = time.monotonic()
        for call in self._calls:
            if now >= max(call.due, call.raised_at + _SECONDS_TO_UNWIND):
                call.raised_at = now
                return call
        return None

    def _raise(self, stop: BaseException) -> None:
        """Raise the exception on the command's thread, and make every call in progress end with it."""
        if self._is_exiting:
            return
        for call in self._calls:
            call.stop, call.raised_at = stop, time.monotonic()
        self._abandon_unless_in_call()
        raise stop if self._is_in_call() else self._as_error(stop)

    def _is_in_call(self) -> bool:
        return any(call.thread == self._thread for call in self._calls)

    def _abandon_unless_in_call(self) -> None:
        """Stop timing other threads' calls once the command's thread is out of user code, and so can save."""
        if threading.get_ident() == self._thread and not self._is_in_call():
            self.forget_calls()

    def _as_error(self, stop: BaseException) -> BaseException:
        if not isinstance(stop, _Overdue):
            return stop
        return OffleashError(
            f"{stop} did not return within {self._limit:g} seconds. Fix it, or raise --function-timeout."
        )

    def _save_and_exit(self, call: _Call) -> NoReturn:
        self._is_exiting = True
        faulthandler.dump_traceback_later(_SECONDS_TO_SAVE, file=2, exit=True)
        stop = call.stop or _Overdue(call.name)
        if isinstance(stop, _Overdue):
            status, lines = 2, [str(self._as_error(stop))]
        else:
            status = 128 + (stop.number if isinstance(stop, Terminated) else signal.SIGINT)
            lines = [f"{call.name} would not stop. The same command goes on from what was saved."]
        try:
            if self.save:
                self.save()
        except BaseException as error:
            lines.append(f"Saving failed: {error}")
        with suppress(OSError):  # The stuck thread may hold the lock of `sys.stderr`.
            os.write(2, _SHOW_CURSOR if os.isatty(2) else b"")
            os.write(2, f"\noffleash: {' '.join(lines)}\n".encode(errors="replace"))
        os._exit(status)


_watchdog: ContextVar[_Watchdog | None] = ContextVar("watchdog", default=None)
os.register_at_fork(
    before=lambda: watchdog.before_fork() if (watchdog := _watchdog.get()) else None,
    after_in_parent=lambda: watchdog.after_fork() if (watchdog := _watchdog.get()) else None,
)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Limit each call of user code in the block. 0 means no limit."""
    if not seconds >= 0:
        raise OffleashError(f"--function-timeout cannot be {seconds:g}. Give seconds, or 0 for no limit.")
    with ExitStack() as stack:
        watchdog = _Watchdog(seconds or math.inf)
        stack.callback(_watchdog.reset, _watchdog.set(watchdog))
        stack.enter_context(handling_stops(watchdog.on_timer, [_SIGNAL]))
        stack.callback(watchdog.close)
        stack.enter_context(enforcing_stops())
        yield


def timed(name: str) -> AbstractContextManager[None]:
    """Run the block as one call of user code, under the command's time limit if it has one."""
    return watchdog.call(name) if (watchdog := _watchdog.get()) else nullcontext()


@contextmanager
def enforcing_stops(save: Callable[[], None] | None = None) -> Iterator[None]:
    """Make the command's current stop signals end user code too. `save` is called before a forced exit."""
    with ExitStack() as stack:
        if watchdog := _watchdog.get():
            for number in (signal.SIGINT, *TERMINATIONS):
                handler: Any = signal.getsignal(number)
                if _stops_the_command(handler):
                    stack.enter_context(handling_stops(partial(watchdog.on_stop_signal, handler), [number]))
            stack.callback(setattr, watchdog, "save", watchdog.save)
            watchdog.save = save
        yield


def forget_calls() -> None:
    """Stop timing the calls in progress. A signal can interrupt one before it has reported its end."""
    if watchdog := _watchdog.get():
        watchdog.forget_calls()


def exit_despite_threads(status: int) -> None:
    """Force an exit in a few seconds if non-daemon threads remain. Call this as a failed program ends.

    Python would otherwise wait forever on a user's thread pool whose work hangs.
    """

    def exit_if_waiting() -> None:
        if any(
            not thread.daemon and thread is not threading.main_thread() for thread in threading.enumerate()
        ):
            os._exit(status)

    timer = threading.Timer(_SECONDS_BEFORE_EXITING, exit_if_waiting)
    timer.daemon = True
    timer.start()


def stop_for(number: int) -> KeyboardInterrupt:
    return KeyboardInterrupt() if number == signal.SIGINT else Terminated(number)


def _stops_the_command(handler: object) -> bool:
    """Return whether the handler is Python's default or ours. A caller's own may not mean to stop."""
    return handler is signal.default_int_handler or str(getattr(handler, "__module__", "")).startswith(
        "offleash."
    )
