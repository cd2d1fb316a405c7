"""The ExpDis paper's "DAPO" is its baseline, and also the RL step of its explorers and its student.

It differs from `dapo` in four ways: no standard deviation, a constant denominator, no gradient for a truncated
rollout, and a refill that goes by the total reward.
"""

from collections.abc import Sequence

from offleash.engine.terms import Clipped, Term
from offleash.methods.refill import with_refill
from offleash.records.rollout import Group
from offleash.settings import ClipSettings
from offleash.training.advantages import advantages
from offleash.training.kl_penalty import with_kl_penalty
from offleash.training.rewards.centring import varies
from offleash.training.rewards.overlong import Overlong
from offleash.training.stage import Stage


def expdis_dapo(settings: ClipSettings) -> list[Stage]:
    """Return Dr. GRPO with DAPO's clip, refill and length penalty."""
    loss = Clipped(low=settings.clip_low, high=settings.clip_high)

    def objective(groups: Sequence[Group]) -> list[Term]:
        return [
            Term(rollout, loss, weight=0 if rollout.truncated else advantage, size=settings.max_new_tokens)
            for rollout, advantage in advantages(groups, by_std=False)
        ]

    overlong = Overlong(settings.max_new_tokens)
    stage = Stage("expdis-dapo", objective, rewards=(overlong,), wrong_reward=-1)
    # The refill goes by the total reward, so a group of correct answers still teaches which was the most novel.
    stage = with_refill(stage, lambda group: varies(each.reward for each in group), settings.prompts_per_step)
    return [with_kl_penalty(stage, settings.kl)]
