"""A script, called with `FOLDER COMMAND...`, that stops all that the command started once standard input closes.

The system closes that pipe when the parent dies, however it dies, so a server never outlives its run. The folder,
which holds the server's socket, is removed at the end.
"""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from threading import Thread

_SECONDS_TO_STOP = 10


def run(command: list[str]) -> int:
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)

    def send(number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, number)

    def stop_when_orphaned() -> None:
        os.read(0, 1)
        send(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            child.wait(_SECONDS_TO_STOP)
        send(signal.SIGKILL)

    signal.signal(signal.SIGTERM, lambda number, frame: send(number))
    Thread(target=stop_when_orphaned, daemon=True).start()
    status = child.wait()
    send(signal.SIGKILL)  # The server's workers may still be running, and they hold the GPU.
    return status


if __name__ == "__main__":
    try:
        sys.exit(run(sys.argv[2:]))
    finally:
        shutil.rmtree(sys.argv[1], ignore_errors=True)
