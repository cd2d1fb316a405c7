"""Advantages: how much better a rollout did than the others of its group."""

from collections.abc import Iterable, Iterator

from offleash.records.rollout import Group, Rollout
from offleash.training.rewards.centring import centred


def advantages(groups: Iterable[Group], *, by_std: bool) -> Iterator[tuple[Rollout, float]]:
    """Yield each rollout that has a reward, with that reward minus its group's mean.

    `by_std` also divides by the group's standard deviation, as GRPO does. Equal rewards give exact zeros.

    Example:
        def objective(groups):
            return [
                Term(rollout, LogLikelihood(), weight=advantage, size=rollout.length)
                for rollout, advantage in advantages(groups, by_std=False)
            ]
    """
    for group in groups:
        scored = [rollout for rollout in group if rollout.reward is not None]
        rewards = [rollout.reward for rollout in group if rollout.reward is not None]
        yield from zip(scored, centred(rewards, by_std=by_std), strict=True)
