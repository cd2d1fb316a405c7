"""The overthinking penalty scales a correct answer's reward down by what its reasoning wasted."""

from collections.abc import Sequence
from dataclasses import dataclass

from offleash.errors import OffleashError
from offleash.overthinking_audit.markers import Markers, read_markers
from offleash.overthinking_audit.patterns import RULES_VERSION, Patterns
from offleash.overthinking_audit.penalty import penalty
from offleash.overthinking_audit.trace import ReasoningTrace
from offleash.overthinking_audit.user_patterns import with_patterns
from offleash.records.problem import question_in
from offleash.records.rollout import Group, Rollout
from offleash.reports.page import RunData
from offleash.reports.summaries import mean_of
from offleash.settings import OverthinkingSettings
from offleash.training.setup import Setup


@dataclass(eq=False)
class Overthinking:
    """The verifier's reward R becomes R·(1 − weight·penalty), so a right answer always beats a wrong one."""

    patterns: Patterns
    markers: Markers
    half: float
    weight: float
    name: str = "overthinking"

    @classmethod
    def of(cls, settings: OverthinkingSettings, weight: float) -> "Overthinking":
        if not 0 <= weight <= 1:
            raise OffleashError(
                f"At a weight of {weight:g}, overthinking could cost a right answer more than its reward. Give 0 to 1."
            )
        half = settings.max_new_tokens / 4
        return cls(with_patterns(settings.pattern), read_markers(settings.markers), half, weight)

    def prepare(self, setup: Setup) -> None:
        setup.shortens = True
        setup.rule_versions["the overthinking detectors"] = RULES_VERSION

    def score(self, groups: Sequence[Group]) -> list[float | None]:
        return [self._score(rollout) if rollout.correct else 0.0 for group in groups for rollout in group]

    @property
    def factor(self) -> str:
        return f"(1 - {self.weight:g} × {self.name} penalty)"

    def scale(self, score: float) -> float:
        return 1 + self.weight * score

    def _score(self, rollout: Rollout) -> float:
        return 0.0 - penalty(traces_of(rollout, self.markers), self.patterns, self.half)


def traces_of(rollout: Rollout, markers: Markers) -> list[ReasoningTrace]:
    """Return the reasoning of each reply. An episode has several."""
    question = question_in(rollout.problem.messages)
    last = ReasoningTrace(
        rollout.text, rollout.in_reasoning, question, None, rollout.correct, rollout.truncated, markers
    )
    return last.after(rollout.replies[:-1])


def penalty_summary(run: RunData) -> str | None:
    if (score := mean_of(run, "rewards/overthinking/mean")) is None:
        return None
    if not score:
        return "The overthinking penalty found nothing to penalise."
    return f"The overthinking penalty was {-score:.3g} a rollout on average."
