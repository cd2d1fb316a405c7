"""What the loop tells whoever is watching."""

from collections.abc import Mapping
from typing import Any, Protocol

from offleash.records.tally import Tally


class Progress(Protocol):
    def note(self, text: str) -> None:
        """Something that the user should know. The same text is shown once."""

    def working(self, activity: str, done: int, total: int) -> None: ...

    def stepped(self, metrics: Mapping[str, Any], steps: int, staged: bool) -> None: ...

    def evaluated(self, name: str, step: int, tally: Tally) -> None: ...
