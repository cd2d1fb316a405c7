"""DAPO's loss alone is the default of TRL and verl: standardised advantages, averaged over all tokens."""

from offleash.engine.terms import Clipped
from offleash.methods.base import Method, Recipe
from offleash.settings import ClipSettings
from offleash.training.advantages import token_mean
from offleash.training.kl_penalty import with_kl_penalty
from offleash.training.stage import Stage


def dapo_loss(settings: ClipSettings) -> list[Stage]:
    loss = Clipped(low=settings.clip_low, high=settings.clip_high)
    return [with_kl_penalty(Stage("dapo-loss", token_mean(loss, by_std=True)), settings.kl)]


METHOD = Method(
    recipes=[
        Recipe(
            "dapo-loss",
            "DAPO's loss alone, as in TRL's default.",
            ClipSettings,
            dapo_loss,
            defaults={"clip_low": 0.2, "clip_high": 0.2},
        )
    ]
)
