"""Writing files so that a crash leaves the old content or the new, never half of either."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from offleash.errors import OffleashError


def json_line(row: Mapping[str, Any]) -> str:
    return json.dumps(row, default=str) + "\n"


def sync(path: Path) -> None:
    """Wait until the file, or the folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write, which takes the place of `path` once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def replacing_folder(target: Path) -> Iterator[Path]:
    draft = target.with_name(f".{target.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for written in (*draft.iterdir(), draft):
            sync(written)
        if target.exists():
            discard_folder(target)
        draft.rename(target)
        sync(target.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def discard_folder(folder: Path) -> None:
    """Renamed first, so that a half-deleted folder never passes for a whole one."""
    doomed = folder.with_name(f".{folder.name}.old")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2, default=str) + "\n")


def append_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(map(json_line, rows))


def whole_rows(path: Path, offset: int = 0) -> Iterator[dict[str, Any]]:
    """The rows of a log of ours, without a last line that a crash cut short or a writer is still writing."""
    if path.exists():
        with path.open("rb") as file:
            file.seek(offset)
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n"):
                    try:
                        yield dict(json.loads(line))
                    except (ValueError, TypeError):
                        place = f"line {number} after byte {offset}" if offset else f"line {number}"
                        raise OffleashError(f"{path}, {place} is not a JSON object. Remove it.") from None


def drop_torn_line(path: Path) -> None:
    if path.exists():
        with path.open("rb") as file:
            whole = sum(len(line) for line in file if line.endswith(b"\n"))
        os.truncate(path, whole)


@contextmanager
def locked(lock: Path, target: Path, remedy: str = "Wait for it, or give another --out.") -> Iterator[None]:
    """Refuse a second writer. The system frees the lock when its holder dies, however it dies."""
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise OffleashError(f"Another process is writing {target}. {remedy}") from None
    with held:
        yield


@contextmanager
def explaining_disk_errors(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OffleashError(
            f"Could not write {error.filename or target}: {error.strerror or error}. "
            "Put that right and repeat the command, which goes on from what was saved."
        ) from error
