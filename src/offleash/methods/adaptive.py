"""Adaptive sampling (Reinforce-Ada, arXiv 2510.04996) samples a problem until it has both successes and failures.

The stage's own objective sees all of a problem's rollouts, so its baseline is their mean. A small balanced subset
then carries the weight of the rest. That weighting is ours: in expectation it gives the whole group's gradient.
"""

from collections.abc import Sequence
from dataclasses import replace

from offleash.engine.terms import Term
from offleash.records.rollout import Group, Rollout
from offleash.records.seeds import digest
from offleash.records.tally import known_mean
from offleash.training.stage import Stage, Step

ROUNDS = 4
ENOUGH = 2
"""A problem is closed once it has this many successes, and as many failures."""


def with_adaptive_sampling(stage: Stage, group_size: int, subset: int | None = None) -> Stage:
    """Return the stage with up to `ROUNDS` times the rollouts for a problem, of which it trains on `subset`."""
    kept = subset or max(2 * ENOUGH, group_size // 2)

    def collect(step: Step) -> list[Group]:
        groups = stage.collect(step)
        sizes = (len(group) for group in step.groups if not group[0].follow_up)
        step.record({"adaptive/group_size": known_mean(sizes)})
        return groups

    def objective(groups: Sequence[Group]) -> list[Term]:
        terms = stage.objective(groups)
        weighted = {term.rollout.key for term in terms if term.matters}
        factors: dict[str, tuple[float, float]] = {}
        for group in filter(None, groups):
            # A problem counts as one group of the usual size, however many rollouts it needed.
            share = min(1, group_size / len(group))
            stands_for = balanced_subset([each for each in group if each.key in weighted], kept)
            factors |= {each.key: (share * stands_for.get(each.key, 0), share) for each in group}
        return [_scaled(term, *factors.get(term.rollout.key, (1, 1))) for term in terms]

    return replace(stage, collect=collect, objective=objective, follow_ups=(*stage.follow_ups, top_up))


def top_up(step: Step, groups: Sequence[Group]) -> list[Group]:
    """Extend the open groups, all in one batch a round."""
    groups = list(groups)
    for _ in range(ROUNDS - 1):
        places = [place for place, group in enumerate(groups) if _is_open(group)]
        for place, longer in zip(places, step.extend([groups[place] for place in places]), strict=True):
            groups[place] = longer
    return groups


def balanced_subset(rollouts: Sequence[Rollout], size: int) -> dict[str, float]:
    """Draw successes and failures as evenly as they allow. Return how many rollouts each one stands for, by its key."""
    # The hash orders them as if at random, but identically in every process.
    shuffled = sorted(rollouts, key=lambda each: digest(each.key, each.problem.id))
    successes = [each for each in shuffled if each.correct]
    failures = [each for each in shuffled if not each.correct]
    drawn_successes = successes[: max(size // 2, size - len(failures))]
    drawn_failures = failures[: size - len(drawn_successes)]
    return {
        each.key: len(kind) / len(drawn)
        for kind, drawn in ((successes, drawn_successes), (failures, drawn_failures))
        for each in drawn
    }


def _is_open(group: Group) -> bool:
    verdicts = [rollout.correct for rollout in group]
    return min(verdicts.count(True), verdicts.count(False)) < ENOUGH


def _scaled(term: Term, weight: float, size: float) -> Term:
    """Scale a term. At weight 0 it costs the update nothing, and still counts in the step's denominator."""
    own = term.weight
    scaled = tuple(weight * each for each in own) if isinstance(own, tuple) else weight * own
    return replace(term, weight=scaled if weight else 0.0, size=size * term.size)
