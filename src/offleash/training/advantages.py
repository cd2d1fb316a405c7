"""Advantages: how much better a rollout did than the others of its group, and the usual objectives on them."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from offleash.engine.terms import Loss, Term
from offleash.records.rollout import Group, Rollout
from offleash.training.rewards.centring import centred

Objective = Callable[[Sequence[Group]], list[Term]]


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


def sequence_mean(loss: Loss, *, by_std: bool) -> Objective:
    """Average the loss over each rollout's tokens, and then over the rollouts."""
    return lambda groups: [
        Term(rollout, loss, weight=advantage / rollout.length, size=1)
        for rollout, advantage in advantages(groups, by_std=by_std)
    ]


def token_mean(loss: Loss, *, by_std: bool) -> Objective:
    """Average the loss over all tokens of the step, so that a longer rollout counts for more."""
    return lambda groups: [
        Term(rollout, loss, weight=advantage, size=rollout.length)
        for rollout, advantage in advantages(groups, by_std=by_std)
    ]
