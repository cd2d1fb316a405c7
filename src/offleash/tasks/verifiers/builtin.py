"""The built-in verifiers, by name."""

from offleash.errors import OffleashError
from offleash.tasks.verifiers.base import Verifier

BUILT_IN_NAMES = ("math", "countdown", "exact", "gym:NAME")


def is_built_in(name: str) -> bool:
    return name in BUILT_IN_NAMES or name.startswith("gym:")


def built_in_verifier(name: str) -> Verifier:
    raise OffleashError(f"There is no verifier called {name!r}. Choose from {', '.join(BUILT_IN_NAMES)}.")
