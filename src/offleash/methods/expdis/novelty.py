"""Novelty is a bonus for a correct completion that is unlike the earlier ones."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from offleash.settings import Settings
from offleash.training.rewards.base import LearningReward

if TYPE_CHECKING:
    from offleash.engine.learner import Learner


@dataclass(frozen=True)
class Novelty:
    """Each stage starts this reward afresh, so that no explorer knows what another one found."""

    kind: str
    weight: float
    name: str = "novelty"
    lasts = False

    def start(self, learner: "Learner", seed: int) -> LearningReward:
        from offleash.methods.expdis.bonuses import BONUSES  # It imports torch.

        return BONUSES[self.kind](self, learner, seed)


def novelty(kind: str, settings: Settings, weight: float) -> Novelty:
    return Novelty(kind, weight)
