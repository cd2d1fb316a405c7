"""Running a program under bubblewrap, and exchanging lines of JSON with it."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any

from offleash.errors import OffleashError

_INSIDE = Path(__file__).parent
_ARCHIVE = "/opt/inside/programs.zip"
_COMPILE = "import zipfile\nwith zipfile.PyZipFile('programs.zip', 'w') as archive: archive.writepy('inside')"
_PATH = "/usr/local/bin:/usr/bin:/bin"
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
# A Docker image usually keeps the project here, and with it the tests and golds.
_HIDDEN = "/usr/src"
_NOBODY = "65534"
_ENVIRONMENT = {
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",
    "PYTHONNOUSERSITE": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "OMP_NUM_THREADS": "1",
}
_SECONDS_TO_START, _SECONDS_OF_GRACE = 60, 3
_LONGEST_POLL = 2**31 - 1
_REMEDY = (
    "It needs Linux with user namespaces, bubblewrap 0.8 or later, and a python3 in /usr: on Debian or Ubuntu, "
    "`apt install bubblewrap python3`. Or give --unsafe-no-sandbox, which runs the model's code as you."
)


@dataclass(frozen=True)
class Sandbox:
    """The limits on model-written code. With `unsafe`, it runs without bubblewrap."""

    seconds: float = 10
    memory: int = 2**30
    """Bytes for each process."""
    processes: int = 32
    disk: int = 64 * 2**20
    """Bytes for each of the three writable folders."""
    output: int = 2**16
    unsafe: bool = False

    def check(self) -> None:
        """Start and stop a sandbox, to raise an error early if this machine cannot run one."""
        SandboxProcess(self, "command_runner").close()


class SandboxProcess:
    """One running sandbox, whose program answers each job with one line of JSON."""

    def __init__(self, sandbox: Sandbox, program: str) -> None:
        self._seconds, self._unread = sandbox.seconds, bytearray()
        self._resources, self._closing = ExitStack(), Lock()
        try:
            errors = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._process = self._start(sandbox, program, errors)
            if self._read(_SECONDS_TO_START) != {"ready": True}:
                errors.seek(0)
                lines = errors.read(4096).decode(errors="replace").strip().splitlines()
                raise _cannot_start(lines[-1] if lines else "it gave no reason")
        except BaseException:
            self._resources.close()
            raise

    def ask(self, job: Mapping[str, Any], time_limits: int = 1) -> dict[str, Any] | None:
        """Send a job, and return the reply.

        Return None if the program dies, or hangs for `time_limits` times the time limit. Only the code under
        test can cause either.
        """
        assert self._process.stdin
        with suppress(OSError, ValueError):
            self._process.stdin.write(json.dumps(job, default=str).encode() + b"\n")
            self._process.stdin.flush()
            if reply := self._read(time_limits * self._seconds + _SECONDS_OF_GRACE):
                return reply
        self.close()
        return None

    def close(self) -> None:
        with self._closing:
            self._resources.close()

    def _start(self, sandbox: Sandbox, program: str, errors: Any) -> subprocess.Popen[bytes]:
        with ExitStack() as opened:
            if sandbox.unsafe:
                folder = self._resources.enter_context(
                    tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
                )
                command, root, files = [sys.executable], str(_INSIDE), []
                environment = {"PATH": os.environ.get("PATH", _PATH), "HOME": folder}
            else:
                programs = opened.enter_context(tempfile.TemporaryFile())
                programs.write(_compiled_programs())
                programs.seek(0)
                files = [programs.fileno()]
                command, root, folder = [*_bubblewrap(sandbox, files[0]), "python3"], _ARCHIVE, "/"
                environment = {"PATH": _PATH, "HOME": "/work"}
            # With -c the working folder, which the model can write, would come first on the path.
            start = f"import sys; sys.path[0] = {root!r}; from inside.{program} import main; main()"
            process = subprocess.Popen(
                [*command, "-c", start, json.dumps(vars(sandbox))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                cwd=folder,
                env=environment | _ENVIRONMENT,
                pass_fds=files,
                start_new_session=True,
            )
        self._resources.callback(_stop, process)
        return process

    def _read(self, seconds: float) -> dict[str, Any] | None:
        assert self._process.stdout
        deadline, waiting = time.monotonic() + seconds, select.poll()
        waiting.register(self._process.stdout, select.POLLIN)
        while not self._unread.endswith(b"\n"):
            if not waiting.poll(min(max(0, deadline - time.monotonic()) * 1000, _LONGEST_POLL)):
                return None
            if not (chunk := os.read(self._process.stdout.fileno(), 1 << 16)):
                return None
            self._unread += chunk
        line, self._unread = self._unread, bytearray()
        return dict(json.loads(line))


@cache
def _compiled_programs() -> bytes:
    """Have the system's Python compile the sandbox's programs to a zip, so that no sandbox spends time on that."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "inside").mkdir()
        for source in _INSIDE.glob("inside/*.py"):
            shutil.copyfile(source, Path(folder, "inside", source.name))
        command = [_executable("python3", _PATH), "-I", "-c", _COMPILE]
        done = subprocess.run(command, cwd=folder, env={}, capture_output=True, text=True)
        if done.returncode:
            raise _cannot_start(done.stderr.strip().rpartition("\n")[2])
        return Path(folder, "programs.zip").read_bytes()


def _bubblewrap(sandbox: Sandbox, programs: int) -> list[str]:
    command = []
    if os.getuid() == 0:  # The process limit does not apply to root, even in a namespace.
        command += [_executable("setpriv"), "--reuid", _NOBODY, "--regid", _NOBODY, "--clear-groups"]
    command += [_executable("bwrap"), "--unshare-all", "--unshare-user", "--disable-userns", "--as-pid-1"]
    command += ["--die-with-parent", "--hostname", "sandbox", "--uid", "1000", "--gid", "1000"]
    for path in map(Path, _SYSTEM):
        if path.is_symlink():
            command += ["--symlink", str(path.readlink()), str(path)]
        elif path.exists():
            command += ["--ro-bind", str(path), str(path)]
    if Path(_HIDDEN).is_dir():
        command += ["--tmpfs", _HIDDEN, "--remount-ro", _HIDDEN]
    command += ["--file", str(programs), _ARCHIVE]
    command += ["--proc", "/proc", "--dev", "/dev"]
    for folder in ("/work", "/tmp", "/dev/shm"):
        command += ["--size", str(sandbox.disk), "--tmpfs", folder]
    return [*command, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/work"]


def _executable(program: str, folders: str | None = None) -> str:
    if path := shutil.which(program, path=folders):
        return path
    raise _cannot_start(f"{program} is not installed")


def _cannot_start(reason: str) -> OffleashError:
    return OffleashError(f"The sandbox for model-written code cannot start: {reason.rstrip('.')}. {_REMEDY}")


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(BrokenPipeError):
        process.__exit__(None, None, None)
