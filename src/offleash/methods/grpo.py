"""GRPO (arXiv 2402.03300) standardises advantages, averages over each sequence, and adds a KL penalty."""

from offleash.engine.terms import Clipped
from offleash.methods.base import Method, Recipe
from offleash.settings import ClipSettings
from offleash.training.advantages import sequence_mean
from offleash.training.kl_penalty import with_kl_penalty
from offleash.training.stage import Stage


def grpo(settings: ClipSettings) -> list[Stage]:
    loss = Clipped(low=settings.clip_low, high=settings.clip_high)
    return [with_kl_penalty(Stage("grpo", sequence_mean(loss, by_std=True)), settings.kl)]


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
