"""Importing reasoning-gym, an optional source of tasks."""

import difflib
from types import ModuleType

from offleash.errors import OffleashError


def reasoning_gym(task: str) -> ModuleType:
    """Return the library, after checking that it is installed and has the task."""
    try:
        import reasoning_gym as library
    except ImportError:
        raise OffleashError(f"gym:{task} needs reasoning-gym: pip install 'offleash[gym]'.") from None
    if task not in library.factory.DATASETS:
        nearest = difflib.get_close_matches(task, library.factory.DATASETS, n=3, cutoff=0)
        raise OffleashError(f"reasoning-gym has no task {task!r}. The nearest are {', '.join(nearest)}.")
    module: ModuleType = library
    return module
