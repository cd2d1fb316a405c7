"""The form of the sandbox for machines that forbid namespaces, as a default Docker container does.

`main` takes the limits, a folder and a command as its arguments. It runs the command under Landlock and seccomp, and
stays beside it. Nothing can leave its process group, so killing that leaves nothing running.
"""

import errno
import json
import os
import resource
import select
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from offleash.sandbox import system

_UNUSED_IDS = 2_000_000_000
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_MILLISECONDS_BETWEEN_LOOKS, _BYTES_OF_A_FILE = 200, 4096
_ROOM_FOR_OTHER_SANDBOXES = 32

# These reach the network, other processes or the user's files, past Landlock.
_FORBIDDEN = """socket socketcall io_uring_setup ptrace process_vm_readv process_vm_writev pidfd_getfd bpf
    perf_event_open userfaultfd unshare setns add_key request_key keyctl ipc shmget shmat shmctl msgget msgsnd msgrcv
    msgctl semget semop semtimedop semctl mq_open mq_unlink inotify_add_watch fanotify_init truncate truncate64
    setpriority ioprio_set"""
_ONLY_ON_ITSELF = "prlimit64 sched_setaffinity sched_setscheduler sched_setparam sched_setattr"
# Landlock does not guard these. Where the code is a user of its own, permissions do.
_BY_PATH = (
    "chmod fchmodat chown lchown fchownat utime utimes futimesat setxattr lsetxattr removexattr lremovexattr"
)
# fchmodat2, setxattrat, removexattrat and file_setattr.
_BY_PATH_AND_NEWER_THAN_LIBSECCOMP = (452, 463, 466, 469)


def main() -> NoReturn:
    limits, folder, command = json.loads(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]
    if not os.fork():
        try:
            _confine(folder, limits["processes"])
            os.execv(command[0], command)
        except Exception as error:
            print(error, file=sys.stderr, flush=True)
        os._exit(1)
    os.close(1)  # The host must see the end of the output when the code dies.
    host = select.poll()
    host.register(0, select.POLLHUP)
    while not host.poll(_MILLISECONDS_BETWEEN_LOOKS) and _size_of(folder) <= 3 * limits["disk"]:
        pass
    os.killpg(os.getpid(), signal.SIGKILL)
    sys.exit(1)


def _size_of(folder: Path) -> float:
    """A folder that cannot be read may hide anything."""
    size, unread = 0, list[OSError]()
    for parent, folders, files in os.walk(folder, onerror=unread.append):
        for name in (*folders, *files):
            with suppress(OSError):
                size += max(_BYTES_OF_A_FILE, os.lstat(Path(parent, name)).st_size)
    return float("inf") if any(isinstance(each, PermissionError) for each in unread) else size


def _confine(folder: Path, processes: int) -> None:
    supervisor, writable = os.getppid(), [folder / "work", folder / "tmp"]
    Path("/proc/self/oom_score_adj").write_text("1000")
    for each in writable:
        each.mkdir()
    os.chdir(writable[0])
    # The libraries load first, since another user may not be able to read them.
    import py_landlock
    import pyseccomp  # noqa: F401

    if os.getuid() == 0:
        _leave_root(_UNUSED_IDS + supervisor, [folder, *writable])
    is_alone = os.getuid() >= _UNUSED_IDS
    if not is_alone:  # The limit counts all of a user's threads.
        processes = _threads_of_this_user() + processes * _ROOM_FOR_OTHER_SANDBOXES
    most = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    resource.setrlimit(resource.RLIMIT_NPROC, (processes if most < 0 else min(processes, most),) * 2)
    try:
        _restrict_files(folder, writable)
    except py_landlock.LandlockError:
        raise OSError("this kernel has no Landlock") from None
    _restrict_system_calls(is_alone=is_alone)


def _leave_root(own_id: int, folders: list[Path]) -> None:
    """Become a user of its own or, in a container that has few ids, nobody."""
    try:
        os.chown(folders[0], user := own_id, own_id)
    except OSError:
        user = system.NOBODY
    for each in folders:
        os.chown(each, user, user)
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)


def _threads_of_this_user() -> int:
    count = 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            tasks = (process / "task").stat()
            count += (tasks.st_uid == os.getuid()) * (tasks.st_nlink - 2)
    return count


def _restrict_files(folder: Path, writable: list[Path]) -> None:
    from py_landlock import AccessFs, Landlock

    # Landlock can only allow, so /usr is allowed folder by folder.
    paths = [*map(Path, system.READABLE), *Path("/usr").iterdir()]
    readable = [each for each in paths if str(each) not in ("/usr", system.HIDDEN) and not each.is_symlink()]
    rules, reading = Landlock(strict=False), AccessFs.READ_FILE | AccessFs.EXECUTE
    rules.add_path_rule(*filter(Path.is_file, readable), access=reading)
    rules.add_path_rule(folder, *filter(Path.is_dir, readable), access=reading | AccessFs.READ_DIR)
    rules.add_path_rule(*filter(os.path.exists, _DEVICES), access=AccessFs.READ_FILE | AccessFs.WRITE_FILE)
    rules.add_path_rule(*writable, access=~(AccessFs.MAKE_CHAR | AccessFs.MAKE_BLOCK))
    rules.apply()


def _restrict_system_calls(*, is_alone: bool) -> None:
    from pyseccomp import ALLOW, ERRNO, MASKED_EQ, NE, Arg, SyscallFilter

    rules, refuse = SyscallFilter(ALLOW), ERRNO(errno.EPERM)
    for call in _FORBIDDEN.split():
        rules.add_rule(refuse, call)
    for call in _ONLY_ON_ITSELF.split():
        rules.add_rule(refuse, call, Arg(0, NE, 0))
    for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):  # Such a pair could send to any socket's path.
        rules.add_rule(refuse, "socketpair", Arg(1, MASKED_EQ, 0xF, kind))
    for call in ("setsid", "setpgid"):
        rules.add_rule(ERRNO(0), call)  # They seem to work, so that the programs which call them do.
    if not is_alone:
        for each in (*_BY_PATH.split(), *_BY_PATH_AND_NEWER_THAN_LIBSECCOMP):
            rules.add_rule(refuse, each)
        rules.add_rule(refuse, "utimensat", Arg(1, NE, 0))
    rules.load()
