"""What model-written code may see of the machine, in either form of the sandbox."""

import shutil

PATH = "/usr/local/bin:/usr/bin:/bin"
READABLE = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
HIDDEN = "/usr/src"
"""A Docker image usually keeps the project here, and with it the tests and golds."""
NOBODY = 65534


class CannotStart(Exception):
    """One form of the sandbox does not work on this machine. The message says why."""


def executable(program: str, folders: str | None = None) -> str:
    if path := shutil.which(program, path=folders):
        return path
    raise CannotStart(f"{program} is not installed")
