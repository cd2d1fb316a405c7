"""GSPO (arXiv 2507.18071) takes one importance ratio for each sequence, and clips it tightly."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from offleash.engine.terms import Clipped, Scores
from offleash.methods.base import Method, Recipe
from offleash.settings import ClipSettings
from offleash.training.advantages import sequence_mean
from offleash.training.kl_penalty import with_kl_penalty
from offleash.training.stage import Stage

if TYPE_CHECKING:
    from torch import Tensor

SEQUENCE_CLIP = {"clip_low": 3e-4, "clip_high": 4e-4}


@dataclass(frozen=True)
class SequenceClipped(Clipped):
    """PPO's loss with one ratio for the whole sequence: the geometric mean of its tokens' ratios."""

    def ratio(self, scores: Scores) -> "Tensor":
        return scores.log_ratio.mean().exp().expand_as(scores.current)


def gspo(settings: ClipSettings) -> list[Stage]:
    loss = SequenceClipped(low=settings.clip_low, high=settings.clip_high)
    return [with_kl_penalty(Stage("gspo", sequence_mean(loss, by_std=True)), settings.kl)]


METHOD = Method(
    recipes=[
        Recipe("gspo", "One importance ratio for each sequence.", ClipSettings, gspo, defaults=SEQUENCE_CLIP)
    ],
    losses=[SequenceClipped],
)
