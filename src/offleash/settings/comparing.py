"""Deciding whether a stored run, samples file or study may go on, and naming what differs.

Each of them describes itself as JSON, once when it begins and again now. `compare` finds the differences, and
`refuse_mismatches` raises those that matter.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offleash.errors import OffleashError
from offleash.settings.base import OnChange, Settings, flag

_PYTHON_FILE = re.compile(r"(?:[^\n]*/)?([^/\n]+\.py(?::\w+)?(?:=.+)?)")
_LONGEST_SHOWN = 200


@dataclass(frozen=True)
class Mismatch:
    name: str
    description: str
    """A clause, such as "--seed was 0 and is now 1"."""
    on_change: OnChange = "refuse"


def compare(
    before: Any, now: Any, name: str = "", *, hashes: Mapping[str, str] | None = None
) -> Iterator[Mismatch]:
    """Yield each value in which two JSON documents differ. A missing key counts as null.

    A fingerprint's values mean nothing to a user, so `hashes` has what to say instead, by its key.
    """
    hashes, key = hashes or {}, name.rpartition("/")[2]
    if isinstance(before, Mapping) and isinstance(now, Mapping):
        for each in {**before, **now}:
            yield from compare(before.get(each), now.get(each), f"{name}/{each}".lstrip("/"), hashes=hashes)
    elif before == now:
        return
    elif key in hashes:
        yield Mismatch(name, hashes[key])
    elif isinstance(before, Mapping) or isinstance(now, Mapping):
        yield Mismatch(name, f"{name} is {'gone' if now is None else 'new'}")
    else:
        yield Mismatch(name, f"{name} was {_shown(before)} and is now {_shown(now)}")


def compare_settings(
    kind: type[Settings], before: Mapping[str, Any], now: Mapping[str, Any]
) -> Iterator[Mismatch]:
    """Yield the differences in the settings that `now` has, each with the `on_change` that its field declares."""
    for name, value in now.items():
        for each in compare(comparable(before.get(name)), comparable(value), flag(name)):
            yield Mismatch(each.name, each.description, kind.trait(name, "on_change") or "refuse")


def within(place: str, differences: Iterable[Mismatch]) -> Iterator[Mismatch]:
    return (Mismatch(each.name, f"in {place}, {each.description}", each.on_change) for each in differences)


def refuse_mismatches(
    folder: Path,
    differences: Iterable[Mismatch],
    remedy: str = "Go back to what it had, or give another --out.",
) -> list[Mismatch]:
    """Raise if any difference would make it something else. Return those that the user should still hear of."""
    found = list(differences)
    if refused := [each.description for each in found if each.on_change == "refuse"]:
        raise OffleashError(f"{folder} cannot be resumed: {'; '.join(dict.fromkeys(refused))}. {remedy}")
    return [each for each in found if each.on_change in ("rounding", "sampling")]


def comparable(value: Any) -> Any:
    """Return a value without the way in which a path was typed. A Python file may also move."""
    if isinstance(value, list):
        return [comparable(each) for each in value]
    if isinstance(value, str) and (code := _PYTHON_FILE.fullmatch(value)):
        return code[1]
    if isinstance(value, str) and "/" in value and len(value) < 256 and Path(value).is_dir():
        return os.path.relpath(value)
    return value


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= _LONGEST_SHOWN else text[:_LONGEST_SHOWN] + "…"
