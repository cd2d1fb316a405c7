"""DAPO (arXiv 2503.14476) raises the upper clip, refills batches, averages over tokens and penalises length."""

from offleash.engine.terms import Clipped
from offleash.methods.base import Method, Recipe
from offleash.methods.refill import with_refill
from offleash.records.rollout import Group
from offleash.settings import ClipSettings
from offleash.training.advantages import token_mean
from offleash.training.kl_penalty import with_kl_penalty
from offleash.training.rewards.centring import varies
from offleash.training.rewards.overlong import Overlong
from offleash.training.stage import Stage


def dapo(settings: ClipSettings) -> list[Stage]:
    loss = Clipped(low=settings.clip_low, high=settings.clip_high)
    overlong = Overlong(settings.max_new_tokens)

    def informative(group: Group) -> bool:
        """Return whether the rewards differ by more than the length penalty."""
        return varies(r.reward - (r.scores[overlong.name] or 0) for r in group if r.reward is not None)

    stage = Stage("dapo", token_mean(loss, by_std=True), rewards=(overlong,), wrong_reward=-1)
    return [with_kl_penalty(with_refill(stage, informative, settings.prompts_per_step), settings.kl)]


METHOD = Method(
    recipes=[
        Recipe(
            "dapo",
            "A higher clip, dynamic sampling, a length penalty.",
            ClipSettings,
            dapo,
            defaults={"clip_low": 0.2, "clip_high": 0.28},
        )
    ]
)
