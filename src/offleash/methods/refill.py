"""DAPO's dynamic sampling fills a step with useful groups, usually in one batch."""

import math
from collections.abc import Callable
from dataclasses import replace

from offleash.records.rollout import Group
from offleash.training.stage import Stage, Step

_MOST_DRAWN = 10
"""A step draws at most this many problems for each group that it needs."""
_DECAY = 0.75
"""A step's groups count this much less with each later step, so that the share follows the model as it learns."""
_MARGIN = 0.85
"""This many standard deviations fill about four steps in five. More would lengthen all steps to spare few a top-up."""


def with_refill(stage: Stage, useful: Callable[[Group], bool], groups: int) -> Stage:
    """Return the stage with steps that sample until they hold at least that many useful groups, and train on all."""
    limit = _MOST_DRAWN * groups

    def collect(step: Step) -> list[Group]:
        recent, problems = step.carried, len(step.task.problems)

        def draw_size(missing: int, drawn: int) -> int:
            # One useful group is made up, so that the share starts at 1 and is never 0.
            share = (recent["useful"] + 1) / (recent["drawn"] + 1)
            size = min(problems_for(missing, share), limit - drawn)
            # No problem is drawn again while those that are left could still fill the step.
            return min(size, problems - drawn) if problems - drawn >= missing else size

        recent |= {name: recent.get(name, 0.0) for name in ("drawn", "useful")}
        kept: list[Group] = []
        drawn = 0
        while len(kept) < groups and drawn < limit:
            size = draw_size(groups - len(kept), drawn)
            found = list(filter(useful, step.sample(step.next_problems(size))))
            kept += found
            drawn += size
            recent["drawn"] += size
            recent["useful"] += len(found)
        recent |= {name: _DECAY * recent[name] for name in ("drawn", "useful")}
        step.next_draw = draw_size(groups, 0)
        if len(kept) < groups:
            step.progress.note(
                f"{limit:,} problems did not fill a step with useful groups. Such steps go on with what there is."
            )
        return kept

    return replace(stage, collect=collect)


def problems_for(groups: int, share: float) -> int:
    """Return how many problems usually give that many useful groups. The number needed is negative binomial."""
    return round((groups + _MARGIN * math.sqrt(groups * (1 - share))) / share)
