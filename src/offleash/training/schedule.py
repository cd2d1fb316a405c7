"""The learning rate schedule, which goes on smoothly where a run's `--steps` has changed."""

import math
from collections.abc import Sequence

from offleash.settings import TrainSettings
from offleash.training.optimising import lr_factor
from offleash.training.timeline import ScheduledStage

Extension = Sequence[int]
"""The step at which `--steps` changed, and the value that it had until then."""


def with_warmup_steps(settings: TrainSettings, planned_length: int) -> TrainSettings:
    if settings.warmup_ratio is None:
        return settings
    steps = math.ceil(round(settings.warmup_ratio * planned_length, 6))
    return settings.model_copy(update={"warmup_steps": steps})


def scheduled_factor(
    step: int, span: ScheduledStage, settings: TrainSettings, extensions: Sequence[Extension] = ()
) -> float:
    """Return the factor for a step of that stage. Where `--steps` changed, the decay goes on from where it stood."""

    def planned(at: int, last: int) -> float:
        return lr_factor(at - span.first + 1, last - span.first + 1, settings)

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
