"""GSPO (arXiv 2507.18071): one importance ratio for each sequence, clipped tightly."""

from collections.abc import Sequence

from offleash.engine.terms import SequenceClipped, Term
from offleash.recipes.anchor import anchored
from offleash.records.rollout import Group
from offleash.settings import TrainSettings
from offleash.training.advantages import advantages
from offleash.training.stage import Stage


def gspo(settings: TrainSettings) -> list[Stage]:
    loss = SequenceClipped(low=settings.clip_low or 3e-4, high=settings.clip_high or 4e-4)

    def objective(groups: Sequence[Group]) -> list[Term]:
        return [
            Term(rollout, loss, weight=advantage / rollout.length, size=1)
            for rollout, advantage in advantages(groups, by_std=True)
        ]

    return [anchored(Stage("gspo", objective), settings.kl, per_sequence=True)]
