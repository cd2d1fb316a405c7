"""Finding the data files in a folder, and telling its splits apart."""

import re
from collections.abc import Callable
from pathlib import Path

from offleash.data.formats.tables import SUFFIXES, read_rows
from offleash.errors import OffleashError

_SUMMARY = re.compile(
    r"(?<![a-z])(?:results?|config|metrics?|summary|stats|statistics|scores|args|infos?|state|meta(?:data)?|manifest)(?![a-z])"
)
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "eval"), "validation"),
    "dev": "dev",
}
_SPLIT_FALLBACKS = {"train": ("train", None), "test": ("test", "validation", "dev", None)}


def data_files(folder: Path) -> list[Path]:
    """Return the files in and below a folder that may hold rows, with shard 2 before shard 10."""
    files = []
    for file in folder.rglob("*"):
        hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
        if file.suffix.lower() in SUFFIXES and file.is_file() and not hidden and not _is_summary(file):
            files.append(file)
    return sorted(files, key=lambda file: [re.sub(r"\d+", lambda n: n[0].zfill(20), p) for p in file.parts])


def shards(folder: Path, split: str, note: Callable[[str], None]) -> list[Path]:
    """Return the files of one split: the one asked for, or else the nearest to it that the folder has."""
    by_split: dict[str | None, list[Path]] = {}
    for file in data_files(folder):
        by_split.setdefault(_split_of(file.relative_to(folder)), []).append(file)
    if not by_split:
        raise OffleashError(f"{folder} holds no file of rows. Give one that ends in {', '.join(SUFFIXES)}.")
    if len(by_split) == 1:
        return next(iter(by_split.values()))
    for name in _SPLIT_FALLBACKS[split]:
        if files := by_split.pop(name, None):
            others = [file for left_out in by_split.values() for file in left_out]
            note(
                f"Files of {folder} outside the {name or split} split, and not read: "
                f"{len(others):,} (first: {others[0].name})."
            )
            return files
    raise OffleashError(
        f"{folder} has the splits {' and '.join(map(str, by_split))}, and no {split} split. "
        "Give one file, or a folder that holds one split."
    )


def _split_of(path: Path) -> str | None:
    """Return the split that a path names.

    The file name wins over its folders, and a later word over an earlier.
    """
    for part in reversed(path.parts):
        for word in reversed(re.findall(r"[A-Z]?[a-z]+|[A-Z]+", part)):
            if split := _SPLITS.get(re.sub(r"(?:set|data|split)$", "", word.lower())):
                return split
    return None


def _is_summary(file: Path) -> bool:
    """Return whether the file is named like a summary, and is one JSON value that is not a list of rows."""
    if file.suffix.lower() != ".json" or not _SUMMARY.search(file.stem.lower()):
        return False
    rows = read_rows(file)
    try:
        next(rows, None)
    except OffleashError:
        return True
    return next(rows, None) is None
