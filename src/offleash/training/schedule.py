"""The learning rate schedule, which goes on smoothly where a run's `--steps` has changed."""

import math
from collections.abc import Sequence

from offleash.settings import TrainSettings
from offleash.training.timeline import ScheduledStage

Extension = Sequence[int]
"""The step at which `--steps` changed, and the value that it had until then."""


def lr_factor(step: int, steps: int, warmup_steps: int, schedule: str) -> float:
    """Return the schedule's factor at a stage's step, counted from 1. It is never 0, which would waste a step."""
    if step <= warmup_steps:
        return step / warmup_steps
    elapsed = (step - 1 - warmup_steps) / (steps - warmup_steps)
    return {"constant": 1.0, "linear": 1 - elapsed, "cosine": (1 + math.cos(math.pi * elapsed)) / 2}[schedule]


def scheduled_factor(
    step: int,
    span: ScheduledStage,
    planned_length: int,
    settings: TrainSettings,
    extensions: Sequence[Extension],
) -> float:
    """Return the factor for a step of that stage. Where `--steps` changed, the decay goes on from where it stood."""
    ratio = settings.warmup_ratio
    warmup_steps = settings.warmup_steps if ratio is None else math.ceil(round(ratio * planned_length, 6))

    def planned(at: int, last: int) -> float:
        return lr_factor(at - span.first + 1, last - span.first + 1, warmup_steps, settings.schedule)

    changes = [
        (done, last) for done, last in extensions if done >= span.first and span.last == settings.steps
    ]
    lasts = [*(last for _, last in changes), span.last]
    scale = 1.0
    for (done, last), next_last in zip(changes, lasts[1:], strict=True):
        if step <= done:
            return scale * planned(step, last)
        scale *= planned(done, last) / planned(done, next_last)
    return scale * planned(step, span.last)
