"""VARL's reward is R = 1[the verifier passes] · D, where D is how human a discriminator finds the output.

The policy's step is GRPO without dividing by the std. A hack passes, but it does not look like the demonstrations.
"""

from offleash.engine.terms import Clipped
from offleash.methods.varl.discriminator import Discriminator
from offleash.methods.varl.settings import VarlSettings
from offleash.training.advantages import sequence_mean
from offleash.training.kl_penalty import with_kl_penalty
from offleash.training.stage import Stage


def varl(settings: VarlSettings) -> list[Stage]:
    loss = Clipped(low=settings.clip_low, high=settings.clip_high)
    rewards = (Discriminator(settings, holds_policy_back=True),)
    stage = Stage("varl", sequence_mean(loss, by_std=False), rewards=rewards, pass_or_fail=True)
    return [with_kl_penalty(stage, settings.kl)]
