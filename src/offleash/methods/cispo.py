"""CISPO (arXiv 2506.13585) caps the importance weight and not the update, so that every token has a gradient."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from offleash.engine.terms import Loss, Scores, TokenMetrics
from offleash.methods.base import Method, Recipe
from offleash.settings import UpperClipSettings
from offleash.training.advantages import token_mean
from offleash.training.kl_penalty import with_kl_penalty
from offleash.training.stage import Stage

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class CappedImportance(Loss):
    """The loss of a token is −stopgrad(min(r, 1 + high))·w·ln π."""

    high: float
    needs_old = True

    def __call__(self, scores: Scores, weights: "Tensor") -> tuple["Tensor", TokenMetrics]:
        ratio = scores.log_ratio.detach().exp()
        token_metrics = {"cispo_clip_ratio": (ratio > 1 + self.high) & (weights > 0)}
        return -ratio.clamp(max=1 + self.high) * weights * scores.current, token_metrics


def cispo(settings: UpperClipSettings) -> list[Stage]:
    loss = CappedImportance(high=settings.clip_high)
    return [with_kl_penalty(Stage("cispo", token_mean(loss, by_std=True)), settings.kl)]


METHOD = Method(
    recipes=[
        Recipe(
            "cispo",
            "Caps importance weights in place of clipping.",
            UpperClipSettings,
            cispo,
            defaults={"clip_high": 4.0},
        )
    ],
    losses=[CappedImportance],
    metrics=["cispo_clip_ratio"],
)
