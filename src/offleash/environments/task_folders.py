"""A user's terminal task is a folder with `task.md`, a check, and optionally `files/` and `solution.sh`."""

from itertools import chain
from pathlib import Path
from typing import Any

from offleash.data.problems import problem_id
from offleash.environments.terminal import MOST_BYTES, MOST_FILES, too_large
from offleash.errors import OffleashError
from offleash.records.problem import Problem, ProblemSet

_LAYOUT = "A task is a folder with task.md, and check.sh or check.py."


def read_task_folders(path: Path) -> ProblemSet:
    """Read one task's folder, or a folder of such folders."""
    try:
        folders = [path] if "task.md" in _entries(path) else sorted(path.glob("[!._]*/"))
        if not folders:
            raise OffleashError(f"{path} holds no task. {_LAYOUT}")
        return ProblemSet(str(path), tuple(map(_task, folders)))
    except OSError as error:
        raise OffleashError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _entries(folder: Path) -> dict[str, Path]:
    return {entry.name.lower(): entry for entry in folder.iterdir()}


def _task(folder: Path) -> Problem:
    entries = _entries(folder)
    checks = [name for name in ("check.sh", "check.py") if name in entries]
    if "task.md" not in entries or len(checks) != 1:
        raise OffleashError(f"{folder} has {', '.join(sorted(entries)[:10]) or 'nothing'}. {_LAYOUT}")
    prompt, check = (_text(entries[name]) for name in ("task.md", checks[0]))
    columns: dict[str, Any] = {
        "task": folder.name,
        "files": _files(entries["files"]) if "files" in entries else {},
        "check": f"#!{'python' if checks == ['check.py'] else 'bash'}\n{check}",
        "solution": _text(entries["solution.sh"]) if "solution.sh" in entries else None,
    }
    return Problem(problem_id(prompt), prompt, columns=columns, origin=str(folder))


def _text(file: Path) -> str:
    if file.stat().st_size > MOST_BYTES:
        raise too_large(str(file))
    try:
        text = file.read_text(encoding="utf-8-sig").strip()
    except UnicodeDecodeError:
        raise OffleashError(f"{file} is not UTF-8. Save it as that.") from None
    if not text:
        raise OffleashError(f"{file} is empty. Write it, or remove the task.")
    return text


def _files(folder: Path) -> dict[str, str]:
    """Read the files under the folder as text that keeps every byte, through surrogate escapes."""
    files: dict[str, str] = {}
    size = 0
    for file in chain([folder], folder.rglob("*")):
        if file.is_symlink():
            raise OffleashError(
                f"{file} is a link, which could lead the model to your own files. Copy its target."
            )
        if file.is_file() and file != folder:
            size += file.stat().st_size
            if size > MOST_BYTES or len(files) == MOST_FILES:
                raise too_large(str(folder))
            files[file.relative_to(folder).as_posix()] = file.read_bytes().decode(errors="surrogateescape")
    return dict(sorted(files.items()))
