"""Reading from a run's folder which weights each step began from, and which rollouts it sampled."""

from collections.abc import Collection, Iterator
from itertools import groupby
from typing import Any

from offleash.records.config import RunConfig
from offleash.records.files import whole_rows
from offleash.records.run import RunFolder

Row = dict[str, Any]


def origins(config: RunConfig) -> dict[int, int]:
    """Map the first step of each stage to the step whose weights the stage starts from."""
    ends: dict[str | None, int] = {None: 0}
    found, done = {}, 0
    for stage in config.stages:
        found[done + 1] = ends[stage.start]
        done = ends[stage.name] = done + stage.steps
    return found


def stand_ins(config: RunConfig, checkpoints: Collection[int]) -> dict[int, int]:
    """Map each step to the latest checkpoint among the weights that sampled it and their ancestors.

    Checkpoint 0 is the starting model.
    """
    starts, nearest, found = origins(config), {0: 0}, {}
    for step in range(1, max(checkpoints) + 1):
        found[step] = nearest[starts.get(step, step - 1)]
        nearest[step] = step if step in checkpoints else found[step]
    return found


def logged_steps(run: RunFolder, last: int) -> Iterator[tuple[int, list[Row]]]:
    """Yield every step up to `last` with its rollouts, even a step that has none."""
    steps = groupby(whole_rows(run.rollouts_file), lambda row: row["step"])
    upcoming = next(steps, None)
    for step in range(1, last + 1):
        if upcoming and upcoming[0] == step:
            yield step, list(upcoming[1])
            upcoming = next(steps, None)
        else:
            yield step, []
