"""Running a program in the first form of the sandbox that works here, and exchanging lines of JSON with it."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

from offleash.errors import OffleashError
from offleash.sandbox import bubblewrap
from offleash.sandbox.system import PATH, CannotStart, executable

_INSIDE = Path(__file__).parent
_COMPILE = "import zipfile\nwith zipfile.PyZipFile('programs.zip', 'w') as archive: archive.writepy('inside')"
_ENVIRONMENT = {
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",
    "PYTHONNOUSERSITE": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "OMP_NUM_THREADS": "1",
}
_SECONDS_TO_START, _SECONDS_OF_GRACE = 60, 3
_LONGEST_POLL = 2**31 - 1
_APPARMOR = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv")


@dataclass(frozen=True)
class Sandbox:
    """The limits on model-written code. With `unsafe`, it runs in no sandbox."""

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
        reasons = []
        for form in [_unconfined] if sandbox.unsafe else list(_forms):
            try:
                self._start(form, sandbox, program)
            except BaseException as error:
                self._resources.close()
                if not isinstance(error, CannotStart):
                    raise
                reasons.append(str(error).rstrip("."))
            else:
                if not sandbox.unsafe:  # The grades of one run must not come from two forms.
                    _forms[:] = [form]
                return
        raise OffleashError(
            f"The sandbox for model-written code cannot start: {'; and '.join(dict.fromkeys(reasons))}. "
            f"{_remedy(reasons[0])} Or give --unsafe-no-sandbox, which runs the model's code as you."
        )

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

    def _start(self, form: "_Form", sandbox: Sandbox, program: str) -> None:
        errors = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        launch = form(sandbox, self._resources)
        # With -c the working folder, which the model can write, would come first on the path.
        start = f"import sys; sys.path[0] = {launch.programs!r}; from inside.{program} import main; main()"
        self._process = subprocess.Popen(
            [*launch.python, "-c", start, json.dumps(vars(sandbox))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            cwd=launch.folder,
            env={"PATH": PATH, **launch.environment, **_ENVIRONMENT},
            pass_fds=launch.descriptors,
            start_new_session=True,
        )
        self._resources.callback(_stop, self._process)
        if self._read(_SECONDS_TO_START) != {"ready": True}:
            errors.seek(0)
            lines = errors.read(4096).decode(errors="replace").strip().splitlines()
            raise CannotStart(lines[-1] if lines else "it gave no reason")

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


class _Launch(NamedTuple):
    python: list[str]
    """The command that starts the confined Python."""
    programs: str
    """Where that finds the package `inside`."""
    environment: dict[str, str]
    folder: str = "/"
    descriptors: tuple[int, ...] = ()


_Form = Callable[[Sandbox, ExitStack], _Launch]


def in_namespaces(sandbox: Sandbox, resources: ExitStack) -> _Launch:
    programs = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    programs.write(_compiled_programs())
    programs.seek(0)
    command = [*bubblewrap.command_for(sandbox.disk, programs.fileno()), "python3"]
    return _Launch(command, bubblewrap.ARCHIVE, {"HOME": "/work"}, descriptors=(programs.fileno(),))


def under_landlock(sandbox: Sandbox, resources: ExitStack) -> _Launch:
    if sys.platform != "linux":
        raise CannotStart("this is not Linux")
    # The code may become another user, who could not enter the user's own TMPDIR.
    folder = resources.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True))
    (programs := Path(folder, "programs.zip")).write_bytes(_compiled_programs())
    programs.chmod(0o444)
    start = f"import sys; sys.path[:] = {[str(Path(each).absolute()) for each in sys.path]!r}"
    launcher = [sys.executable, "-IS", "-c", f"{start}; from offleash.sandbox.landlock import main; main()"]
    command = [*launcher, json.dumps(vars(sandbox)), folder, executable("python3", PATH)]
    return _Launch(command, str(programs), {"HOME": f"{folder}/work", "TMPDIR": f"{folder}/tmp"})


def _unconfined(sandbox: Sandbox, resources: ExitStack) -> _Launch:
    folder = resources.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    return _Launch(
        [sys.executable], str(_INSIDE), {"PATH": os.environ.get("PATH", PATH), "HOME": folder}, folder
    )


_forms: list[_Form] = [in_namespaces, under_landlock]


def _remedy(reason: str) -> str:
    """Return what would let bubblewrap start on this system, given why it did not."""
    if sys.platform != "linux":
        return "It needs Linux: on a Mac, train in a Linux container or virtual machine."
    is_root = os.getuid() == 0
    if "not installed" in reason and not (
        any(map(os.path.exists, _CONTAINER_MARKS)) and "python3" not in reason
    ):
        return f"On Debian or Ubuntu, run `{'sudo ' * (not is_root)}apt install bubblewrap python3`."
    if any(map(os.path.exists, _CONTAINER_MARKS)):
        options = " ".join(
            f"--security-opt {name}=unconfined" for name in ("seccomp", "apparmor", "systempaths")
        )
        as_root = "Run the container as root, with libseccomp2 and on Linux 5.13 or later. Or install"
        return f"{'Install' if is_root else as_root} bubblewrap, and start the container with `{options}`."
    if _APPARMOR.exists() and _APPARMOR.read_text().strip() == "1":
        return f"AppArmor forbids its namespaces. Run `sudo sysctl kernel.{_APPARMOR.name}=0`."
    return "Allow user namespaces: `sudo sysctl user.max_user_namespaces=10000`."


@cache
def _compiled_programs() -> bytes:
    """Have the system's Python compile the sandbox's programs to a zip, so that no sandbox spends time on that."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "inside").mkdir()
        for source in _INSIDE.glob("inside/*.py"):
            shutil.copyfile(source, Path(folder, "inside", source.name))
        command = [executable("python3", PATH), "-I", "-c", _COMPILE]
        done = subprocess.run(command, cwd=folder, env={}, capture_output=True, text=True)
        if done.returncode:
            raise CannotStart(done.stderr.strip().rpartition("\n")[2])
        return Path(folder, "programs.zip").read_bytes()


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(BrokenPipeError):
        process.__exit__(None, None, None)
