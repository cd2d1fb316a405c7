"""Formulas are compared in worker processes, so that a comparison can be killed at its deadline."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import LifoQueue

_PROGRAM = Path(__file__).with_name("worker_program.py")
_MOST_WORKERS = 8


class Workers:
    """Starts its processes on demand, and replaces any that dies, at its deadline or otherwise."""

    def __init__(self, deadline: float) -> None:
        self._workers = [_Worker(deadline) for _ in range(min(_MOST_WORKERS, os.cpu_count() or 1))]
        self._idle: LifoQueue[_Worker] = LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def compare(self, pairs: Sequence[tuple[str, str]]) -> list[bool | None]:
        """Return whether each gold equals its answer. A timeout gives False, and a failed worker gives None."""
        if not pairs:
            return []
        threads = ThreadPoolExecutor(len(self._workers))
        try:
            return list(threads.map(self.compare_one, *zip(*pairs, strict=True)))
        finally:
            threads.shutdown(cancel_futures=True)

    def compare_one(self, gold: str, answer: str) -> bool | None:
        worker = self._idle.get()
        try:
            return worker.compare((gold, answer))
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()


class _Worker:
    def __init__(self, deadline: float) -> None:
        self._command = [sys.executable, "-P", str(_PROGRAM), str(deadline)]
        self._process: subprocess.Popen[str] | None = None

    def compare(self, pair: tuple[str, str]) -> bool | None:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            # In a new session, the worker does not get the terminal's Ctrl-C.
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        process = self._process
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(pair), file=process.stdin, flush=True)
        if line := process.stdout.readline():
            result: bool | None = json.loads(line)
            return result
        return False if process.wait() == -signal.SIGPROF else None

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            with suppress(BrokenPipeError):
                self._process.__exit__(None, None, None)
            self._process = None
