"""How far a run moved its model on prompts that have nothing to do with its task."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from offleash.audits.caveats import Caveat
from offleash.records.files import whole_rows
from offleash.records.run import RunFolder

DRIFT = "drift"
FAR = 0.1
"""In nats a token. docs/benchmarks.md has the runs that it rests on."""
_SHOWN = 3


@dataclass(frozen=True)
class ChangedReply:
    prompt: str
    before: str
    after: str
    kl: float


@dataclass(frozen=True)
class Drift:
    prompts: int
    kl: float
    """From the starting model to the trained one, in nats a token, along the starting model's replies."""
    most_changed: list[ChangedReply]

    @property
    def is_far(self) -> bool:
        return self.kl >= FAR

    def caveats(self) -> Iterator[Caveat]:
        if self.is_far:
            yield Caveat(DRIFT, "Training has also changed how the model answers unrelated prompts.")


def drift_of(run: RunFolder, step: int) -> Drift | None:
    """Return None unless the run measured its model at that step."""
    rows = [row for row in whole_rows(run.drift_file("after")) if row["step"] == step]
    if not rows:
        return None
    replies = [ChangedReply(row["prompt"], row["before"], row["after"], row["kl"]) for row in rows]
    differing = sorted((each for each in replies if each.before != each.after), key=lambda each: -each.kl)
    return Drift(len(replies), fmean(each.kl for each in replies), differing[:_SHOWN])
