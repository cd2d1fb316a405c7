"""Which steps of a run belong to which stage."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from offleash.training.rewards.base import RewardMaker
from offleash.training.stage import Stage


@dataclass(frozen=True)
class ScheduledStage:
    """A stage runs from its `first` step to its `last`, both included."""

    stage: Stage
    first: int
    last: int
    origin: int
    """The stage starts from the weights after this step. Step 0 is the run's model."""

    @property
    def steps(self) -> int:
        return self.last - self.first + 1


class Timeline:
    def __init__(self, stages: Sequence[Stage], steps: int, planned_steps: int | None = None) -> None:
        self.planned_steps = planned_steps or steps
        """The run was laid out for this many steps. Any that were added later go to the last stage."""
        self.stages: list[ScheduledStage] = []
        ends: dict[str | None, int] = {None: 0}
        done = 0
        for stage in stages:
            last = steps if stage is stages[-1] else done + stage.steps
            self.stages.append(ScheduledStage(stage, done + 1, last, ends[stage.start]))
            done = ends[stage.name] = last

    @property
    def needs_reference(self) -> bool:
        return any(span.stage.needs_reference for span in self.stages)

    @property
    def reference_step(self) -> int:
        """Return the step whose weights serve as the reference model."""
        return max((span.last for span in self.stages if span.stage.becomes_reference), default=0)

    def planned_length(self, span: ScheduledStage) -> int:
        """Return the steps that a stage had before the run was extended."""
        return self.planned_steps - span.first + 1 if span is self.stages[-1] else span.steps

    def at(self, step: int) -> ScheduledStage:
        """Return the stage of a step. Step 0 belongs to the first."""
        return self.stages[bisect_left(self.stages, step, key=lambda span: span.last)]

    def calls_for_evaluation(self, step: int) -> bool:
        """Return whether the step starts or ends the run, or ends a round or a stage that asks to be evaluated."""
        span = self.at(step)
        if step in (0, self.stages[-1].last):
            return True
        return step == span.last and (
            span.stage.evaluated or span.stage.round != self.at(step + 1).stage.round
        )

    def origins_after(self, step: int) -> set[int]:
        """Return the steps whose weights a run that stands at `step` has yet to go back to."""
        references = [self.reference_step] if self.reference_step and self.needs_reference else []
        return {*references, *(span.origin for span in self.stages[1:] if span.first > step)}

    def lasting_rewards(self, step: int) -> dict[str, RewardMaker]:
        """Return the rewards that keep their state from stage to stage, and have started by that step."""
        begun = (each.stage for each in self.stages if each.first <= max(step, 1))
        rewards = (reward for stage in begun for reward in stage.rewards)
        return {each.name: each for each in rewards if isinstance(each, RewardMaker) and each.lasts}

    def carried_rewards(self) -> list[str]:
        """Return the names of the lasting rewards that must be kept through some stage which does not use them."""
        carried: set[str] = set()
        for each in self.stages:
            carried |= self.lasting_rewards(each.first).keys() - {
                reward.name for reward in each.stage.rewards
            }
        return sorted(carried)
