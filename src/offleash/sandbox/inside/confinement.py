"""The sandbox's first process limits itself before any model-written code runs, and reports to the host."""

from __future__ import annotations

import json
import os
import resource
import signal
import sys
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

_SET_DUMPABLE, _SET_CHILD_SUBREAPER = 4, 36
_LIMITS = json.loads(sys.argv[-1])


def is_first_process() -> bool:
    """Nothing inside the sandbox can signal its PID 1, and all else dies with it."""
    return os.getpid() == 1


def _can_signal_its_parent() -> bool:
    try:
        os.kill(os.getppid(), 0)
    except PermissionError:
        return False
    return True


IS_CONFINED = not _LIMITS["unsafe"] and (is_first_process() or not _can_signal_its_parent())
"""Whether this process can signal only the sandbox's own. It is tried, since the runner will signal all that it can."""


def confine() -> float:
    """Apply the resource limits from the command line, report ready to the host, and return the time limit."""
    if not (IS_CONFINED or _LIMITS["unsafe"]):
        raise OSError("the code could signal your processes, which Landlock prevents from Linux 6.12 on")
    caps = {resource.RLIMIT_FSIZE: _LIMITS["disk"], resource.RLIMIT_NOFILE: 128, resource.RLIMIT_CORE: 0}
    if sys.platform == "linux":
        import ctypes

        # Under Landlock that file is out of reach, and was written before.
        with suppress(PermissionError), open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")  # The OOM killer then picks this process before the trainer.
        # No other process can then read this one's memory, or reach its pipes through /proc.
        if ctypes.CDLL(None).prctl(_SET_DUMPABLE, 0, 0, 0, 0):
            raise OSError("prctl failed")
        # Orphans then come to it, as they do to PID 1.
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, IS_CONFINED, 0, 0, 0)
        caps[resource.RLIMIT_AS] = _LIMITS["memory"]
    if is_first_process():
        # Outside a namespace, this limit would count all of the user's processes.
        caps[resource.RLIMIT_NPROC] = _LIMITS["processes"]
    for kind, cap in caps.items():
        most = resource.getrlimit(kind)[1]
        cap = cap if most == resource.RLIM_INFINITY else min(cap, most)
        resource.setrlimit(kind, (cap, cap))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # PID 1 receives only the signals that it handles.
    tell({"ready": True})
    return float(_LIMITS["seconds"])


def tell(message: object) -> None:
    with open(1, "wb", closefd=False) as host:
        host.write(json.dumps(message).encode() + b"\n")


def give_verdict(
    passed: bool | None, why: str = "", part: int | None = None, where: list[int] | None = None
) -> NoReturn:
    """Send the verdict and exit at once, so that no `except` in a test can turn a failure into a pass."""
    tell({"passed": passed, "why": why[:1000], "part": part, "where": where or []})
    os._exit(0)
