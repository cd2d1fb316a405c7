"""Novelty is a bonus for a correct completion that is unlike the earlier ones."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from offleash.settings import Settings
from offleash.training.rewards.base import LearningReward
from offleash.training.setup import Change

if TYPE_CHECKING:
    from offleash.engine.learner import Learner


_NOT_LENGTH = Change(
    "novelty",
    1,
    "Novelty now leaves out a completion's first state and its trend with length, starts its networks from Xavier "
    "weights, and pays 0 while its memory is empty.",
)


@dataclass(frozen=True)
class Novelty:
    """Each stage starts this reward afresh, so that no explorer knows what another one found."""

    kind: str
    weight: float
    name: str = "novelty"
    lasts = False
    changes = (_NOT_LENGTH,)

    def start(self, learner: "Learner", seed: int) -> LearningReward:
        from offleash.methods.expdis.bonuses import BONUSES  # It imports torch.

        return BONUSES[self.kind](self, learner, seed)


def novelty(kind: str, settings: Settings, weight: float) -> Novelty:
    return Novelty(kind, weight)
