"""VARL's reward is R = 1[the verifier passes] · D, where D is how human a discriminator finds the output.

The policy's step is GRPO without dividing by the std. A hack passes, but it does not look like the demonstrations.
"""

from collections.abc import Sequence

from offleash.engine.terms import Clipped, Term
from offleash.methods.varl.discriminator import Discriminator
from offleash.methods.varl.settings import VarlSettings
from offleash.records.rollout import Group
from offleash.training.advantages import advantages
from offleash.training.kl_penalty import with_kl_penalty
from offleash.training.stage import Stage


def varl(settings: VarlSettings) -> list[Stage]:
    loss = Clipped(low=settings.clip_low, high=settings.clip_high)

    def objective(groups: Sequence[Group]) -> list[Term]:
        return [
            Term(rollout, loss, weight=advantage / rollout.length, size=1)
            for rollout, advantage in advantages(groups, by_std=False)
        ]

    stage = Stage(
        "varl", objective, rewards=(Discriminator(settings, holds_policy_back=True),), pass_or_fail=True
    )
    return [with_kl_penalty(stage, settings.kl)]
