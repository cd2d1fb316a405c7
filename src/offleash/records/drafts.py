"""Drafts: hidden temporary files or folders, each of which replaces its target once it is complete.

The writer holds a lock, which the OS releases however the writer dies. So an unlocked draft has been abandoned.
"""

import fcntl
import os
import re
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def file_draft(target: Path, sources: Sequence[Path] = ()) -> Iterator[Path]:
    """Yield an empty file whose permissions are no wider than those of `target` or any of the `sources`."""
    draft = _fresh_name(target)
    replaced = target.stat() if target.exists() else None
    # A new file follows the umask. A replacement stays private until its group has been set.
    mode = 0o600 if replaced else 0o666
    for source in sources:
        mode &= source.stat().st_mode | stat.S_IRWXU
    try:
        with _locking(os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)):
            if replaced:
                with suppress(PermissionError):
                    os.chown(draft, replaced.st_uid if os.geteuid() == 0 else -1, replaced.st_gid)
            else:
                _set_mode(draft, draft.stat().st_mode, sources)
            yield draft
    finally:
        draft.unlink(missing_ok=True)


def keep_mode(draft: Path, target: Path, sources: Sequence[Path] = ()) -> None:
    """Give a finished draft the permissions of the file that it replaces, as far as the `sources` allow."""
    if target.exists():
        _set_mode(draft, target.stat().st_mode, [target, *sources])


@contextmanager
def folder_draft(target: Path) -> Iterator[Path]:
    """Yield an empty folder with the permissions of `target`."""
    draft = _fresh_name(target)
    try:
        draft.mkdir()
        with _locking(os.open(draft, os.O_RDONLY)):
            if target.exists():
                _set_mode(draft, target.stat().st_mode | stat.S_IRWXU, [target])
            yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _fresh_name(target: Path) -> Path:
    """Return the name of this process's draft, after removing those that dead writers have left."""
    target.parent.mkdir(parents=True, exist_ok=True)
    is_draft = re.compile(rf"\.{re.escape(target.name)}(?:\.\d+)?\.partial").fullmatch
    for entry in target.parent.glob(".*.partial"):
        if is_draft(entry.name):
            with suppress(OSError):  # The draft is locked, or belongs to another user.
                _remove_if_abandoned(entry)
    return target.with_name(f".{target.name}.{os.getpid()}.partial")


def _remove_if_abandoned(draft: Path) -> None:
    descriptor = os.open(draft, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink()
    finally:
        os.close(descriptor)


@contextmanager
def _locking(descriptor: int) -> Iterator[None]:
    """The lock is exclusive, and the descriptor is closed after the block."""
    try:
        with suppress(OSError):  # On a file system without locks, no draft is removed as abandoned either.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _set_mode(draft: Path, mode: int, limits: Sequence[Path]) -> None:
    """Set `mode`, without the rights that any of the `limits` denies to its group or to others."""
    own = draft.stat()
    for limit in map(Path.stat, limits):
        mode &= limit.st_mode | ~(stat.S_IRWXG | stat.S_IRWXO)
        if limit.st_gid != own.st_gid:  # For that file, the draft's group counts as "others".
            mode &= (limit.st_mode & stat.S_IRWXO) << 3 | ~stat.S_IRWXG
    if mode != own.st_mode:
        with suppress(PermissionError):  # Some mounts fix every file's mode.
            draft.chmod(stat.S_IMODE(mode))
