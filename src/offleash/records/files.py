"""Writing files atomically, so that a crash leaves either the old content or the new."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from offleash.errors import OffleashError
from offleash.records.drafts import file_draft, folder_draft, keep_mode

_ENCODE = json.JSONEncoder(default=str).encode


def json_line(row: Mapping[str, Any]) -> str:
    return _ENCODE(row) + "\n"


def sync(path: Path) -> None:
    """Wait until the file, or the folder's list of entries, has been flushed to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, sources: Sequence[Path] = ()) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path`, or its link target, when the block succeeds.

    The file keeps its permissions, and they are never wider than those of the `sources` of its content.
    """
    target = Path(os.path.realpath(path))
    with file_draft(target, sources) as draft:
        yield draft
        sync(draft)
        keep_mode(draft, target, sources)
        draft.replace(target)


@contextmanager
def replacing_folder(target: Path) -> Iterator[Path]:
    """Yield a folder to fill, which replaces `target` when the block succeeds.

    The old one stays until then.
    """
    target = Path(os.path.realpath(target))
    restore_folder(target)
    with folder_draft(target) as draft:
        yield draft
        for written in (*draft.rglob("*"), draft):
            if not written.is_symlink():
                sync(written)
        try:
            if target.exists():
                target.rename(_hidden(target, "previous"))
            draft.rename(target)
            sync(target.parent)
        finally:
            restore_folder(target)


def restore_folder(target: Path) -> None:
    """Clean up after replacing `target`.

    Put the old folder back if the new one is missing, and otherwise delete the old one.
    """
    previous, to_delete = _hidden(target, "previous"), _hidden(target, "old")
    shutil.rmtree(to_delete, ignore_errors=True)
    if previous.exists() and target.exists():
        shutil.rmtree(previous.rename(to_delete))
    elif previous.exists():
        previous.rename(target)


def discard_folder(folder: Path) -> None:
    """The folder is renamed first, so that a half-deleted one never passes for a whole one."""
    restore_folder(folder)
    shutil.rmtree(folder.rename(_hidden(folder, "old")))


def _hidden(folder: Path, suffix: str) -> Path:
    return folder.with_name(f".{folder.name}.{suffix}")


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2, default=str) + "\n")


def append_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(map(json_line, rows))


def whole_rows(path: Path, offset: int = 0) -> Iterator[dict[str, Any]]:
    """Yield the rows of one of Offleash's JSONL logs, starting at byte `offset`.

    A last line that a crash cut short, or that is still being written, is skipped.
    """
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


def sort_rows(path: Path, key: Callable[[dict[str, Any]], Any]) -> None:
    """Sort a log's lines, of which only the keys and the places are held in memory."""
    keys = [key(row) for row in whole_rows(path)]
    if keys == sorted(keys):
        return
    with replacing(path) as draft, path.open("rb") as old, draft.open("wb") as new:
        starts = list(accumulate(map(len, old), initial=0))
        for _, start in sorted(zip(keys, starts, strict=False)):
            old.seek(start)
            new.write(old.readline())


def drop_torn_line(path: Path) -> None:
    if path.exists():
        with path.open("rb") as file:
            whole = sum(len(line) for line in file if line.endswith(b"\n"))
        os.truncate(path, whole)


@contextmanager
def locked(lock: Path, target: Path, remedy: str = "Wait for it, or give another --out.") -> Iterator[None]:
    """Hold a lock that refuses a second writer. The OS releases it when its holder dies, however it dies."""
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise OffleashError(f"Another process is writing {target}. {remedy}") from None
    with held:
        yield


@contextmanager
def explaining_disk_errors(target: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into an `OffleashError` that names the file and a remedy."""
    try:
        yield
    except OSError as error:
        raise OffleashError(
            f"Could not write {error.filename or target}: {error.strerror or error}. "
            "Put that right and repeat the command, which goes on from what was saved."
        ) from error
