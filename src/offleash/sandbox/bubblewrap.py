"""The usual form of the sandbox, in which bubblewrap gives the code namespaces of its own."""

import os
import subprocess
from functools import cache
from pathlib import Path

from offleash.sandbox import system
from offleash.sandbox.system import executable

ARCHIVE = "/opt/inside/programs.zip"
_WRITABLE = ("/work", "/tmp", "/dev/shm")
# Before 0.8, bubblewrap can neither limit a folder's size nor forbid further namespaces. So a namespace around it
# does both. It leaves room for the two that bubblewrap makes itself.
_AROUND_AN_OLD_ONE = """
set -e
echo 2 > /proc/sys/user/max_user_namespaces
mount -t tmpfs none /dev/shm
for name in 0 1 2; do mkdir /dev/shm/$name; mount -t tmpfs -o size=$0,mode=755 none /dev/shm/$name; done
exec "$@"
"""


def command_for(disk: int, programs: int) -> list[str]:
    """Return what goes before the code's own command. `programs` is a descriptor of the archive."""
    command, bwrap = [], executable("bwrap")
    if os.getuid() == 0:  # The process limit does not apply to root, even in a namespace.
        nobody = str(system.NOBODY)
        command += [executable("setpriv"), "--reuid", nobody, "--regid", nobody, "--clear-groups"]
    if is_recent := _is_recent(bwrap):
        command += [bwrap, "--disable-userns"]
    else:
        command += [executable("unshare"), "--user", "--map-root-user", "--mount"]
        command += ["sh", "-c", _AROUND_AN_OLD_ONE, str(disk), bwrap, "--cap-drop", "ALL"]
    command += ["--unshare-all", "--unshare-user", "--as-pid-1", "--die-with-parent"]
    command += ["--hostname", "sandbox", "--uid", "1000", "--gid", "1000"]
    for path in map(Path, system.READABLE):
        if path.is_symlink():
            command += ["--symlink", str(path.readlink()), str(path)]
        elif path.exists():
            command += ["--ro-bind", str(path), str(path)]
    if Path(system.HIDDEN).is_dir():
        command += ["--tmpfs", system.HIDDEN, "--remount-ro", system.HIDDEN]
    command += ["--file", str(programs), ARCHIVE, "--proc", "/proc", "--dev", "/dev"]
    for index, folder in enumerate(_WRITABLE):
        command += (
            ["--size", str(disk), "--tmpfs", folder] if is_recent else ["--bind", f"/dev/shm/{index}", folder]
        )
    return [*command, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/work"]


@cache
def _is_recent(bwrap: str) -> bool:
    return b"--disable-userns" in subprocess.run([bwrap, "--help"], capture_output=True).stdout
