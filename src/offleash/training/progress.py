"""The protocol through which the loop reports its progress."""

from collections.abc import Mapping
from typing import Any, Protocol

from offleash.records.rollout import Rollout
from offleash.records.tally import Tally


class Progress(Protocol):
    def note(self, text: str) -> None:
        """Tell the user something. The same text is shown only once."""

    def working(self, activity: str, done: int, total: int) -> None: ...

    def stepped(self, metrics: Mapping[str, Any], steps: int, staged: bool) -> None: ...

    def sampled(self, best: Rollout, worst: Rollout) -> None:
        """Show one problem of a step, with two of its rollouts."""

    def evaluated(self, name: str, step: int, tally: Tally) -> None: ...
