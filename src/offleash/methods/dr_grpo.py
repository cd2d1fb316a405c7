"""Dr. GRPO (arXiv 2503.20783) removes GRPO's two biases: it divides by neither the std nor a rollout's length."""

from collections.abc import Sequence

from offleash.engine.terms import Clipped, Term
from offleash.methods.base import Method, Recipe
from offleash.records.rollout import Group
from offleash.settings import ClipSettings
from offleash.training.advantages import advantages
from offleash.training.kl_penalty import with_kl_penalty
from offleash.training.stage import Stage


def dr_grpo(settings: ClipSettings) -> list[Stage]:
    loss = Clipped(low=settings.clip_low, high=settings.clip_high)

    def objective(groups: Sequence[Group]) -> list[Term]:
        return [
            Term(rollout, loss, weight=advantage, size=settings.max_new_tokens)
            for rollout, advantage in advantages(groups, by_std=False)
        ]

    return [with_kl_penalty(Stage("dr-grpo", objective), settings.kl)]


METHOD = Method(
    recipes=[
        Recipe(
            "dr-grpo",
            "GRPO without its length and difficulty biases.",
            ClipSettings,
            dr_grpo,
            defaults={"clip_low": 0.2, "clip_high": 0.2},
        )
    ]
)
