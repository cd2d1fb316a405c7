"""GRPO (arXiv 2402.03300) standardises advantages, averages over each sequence, and adds a KL penalty."""

from collections.abc import Sequence

from offleash.engine.terms import Clipped, Term
from offleash.methods.base import Method, Recipe
from offleash.records.rollout import Group
from offleash.settings import ClipSettings
from offleash.training.advantages import advantages
from offleash.training.kl_penalty import with_kl_penalty
from offleash.training.stage import Stage


def grpo(settings: ClipSettings) -> list[Stage]:
    loss = Clipped(low=settings.clip_low, high=settings.clip_high)

    def objective(groups: Sequence[Group]) -> list[Term]:
        return [
            Term(rollout, loss, weight=advantage / rollout.length, size=1)
            for rollout, advantage in advantages(groups, by_std=True)
        ]

    return [with_kl_penalty(Stage("grpo", objective), settings.kl)]


METHOD = Method(
    recipes=[
        Recipe(
            "grpo",
            "Standardised advantages and a KL penalty.",
            ClipSettings,
            grpo,
            defaults={"clip_low": 0.2, "clip_high": 0.2, "kl": 0.04},
        )
    ]
)
