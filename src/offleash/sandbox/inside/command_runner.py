"""Running the host's jobs in turn in the working folder, and killing what each one leaves running."""

from __future__ import annotations

import json
import os
import select
import signal
import sys
import time
from contextlib import suppress
from types import ModuleType

from .confinement import IS_CONFINED, confine, tell

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_POLL_SECONDS = 0.01


def main() -> None:
    seconds = confine()
    for line in sys.stdin.buffer:
        job = json.loads(line)
        for path, text in job["files"].items():
            _write(path, text)
        tell(_run(job, seconds))


def _write(path: str, text: str) -> None:
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "wb") as file:
        file.write(text.encode(errors="surrogateescape"))
        if text.startswith("#!"):
            os.fchmod(file.fileno(), 0o755)


def _run(job: dict[str, Any], seconds: float) -> dict[str, Any]:
    (child_stdin, to_child), (from_child, child_stdout) = os.pipe(), os.pipe()
    child = os.fork()
    if not child:
        _run_in_child(job, child_stdin, child_stdout)
    os.close(child_stdin)
    os.close(child_stdout)
    os.set_blocking(to_child, False)
    unsent, output = memoryview(job["stdin"].encode(errors="replace")), bytearray()
    readable, writable, status = [from_child], [to_child], None
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and len(output) <= job["most_output"] and (readable or status is None):
        can_read, can_write, _ = select.select(readable, writable, [], _POLL_SECONDS if readable else 0.001)
        if can_write:
            try:
                unsent = unsent[os.write(to_child, unsent) :]
            except BrokenPipeError:
                unsent = unsent[:0]
            if not unsent:
                os.close(writable.pop())
        if can_read:
            output += (chunk := os.read(from_child, 1 << 16))
            readable = readable if chunk else []
        if status is None and (ended := os.waitpid(child, os.WNOHANG))[0]:
            status = os.waitstatus_to_exitcode(ended[1])
            _kill_leftovers(child)  # Its background processes would hold the pipe open.
    _kill_leftovers(child)
    for descriptor in (from_child, *writable):
        os.close(descriptor)
    flooded = len(output) > job["most_output"]
    stopped = "output" if flooded else "time" if status is None else None
    return {
        "status": status,
        "output": output[: job["most_output"]].decode(errors="replace"),
        "stopped": stopped,
    }


def _run_in_child(job: dict[str, Any], child_stdin: int, child_stdout: int) -> None:
    """Run the job in the forked child, and exit.

    Python source runs in this process itself, whose memory the programs that it starts cannot read.
    """
    status: object = 1
    try:
        os.setsid()
        for source, target in (
            (child_stdin, 0),
            (child_stdout, 1),
            (child_stdout if job["errors"] else os.open(os.devnull, 1), 2),
        ):
            os.dup2(source, target)
        os.closerange(3, 128)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        if job["command"]:
            os.execvp(job["command"][0], job["command"])
        sys.argv, sys.stdin = ["check"], open(0)  # noqa: SIM115
        module = sys.modules["__main__"] = ModuleType("__main__")  # unittest looks for tests here.
        exec(compile(job["python"], "check", "exec"), vars(module))
        status = 0
    except SystemExit as stop:
        status = stop.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
    except BaseException as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
    finally:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(status if isinstance(status, int) and 0 <= status < 256 else 1)


def _kill_leftovers(child: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(-1 if IS_CONFINED else -child, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            os.wait()
