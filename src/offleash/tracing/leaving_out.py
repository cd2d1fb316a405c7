"""Leaving a rollout out of a replay changes its group's baseline, so its siblings get new advantages here.

With their old ones, a group that lost its one success would only push probabilities down. The log does not name the
rule that made a group's weights, so each known rule is tried, and is used only if it gives the logged weights.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from offleash.methods.adaptive import balanced_subset
from offleash.methods.maxrl import maxrl_advantages
from offleash.records.lineage import Row
from offleash.records.problem import Problem
from offleash.records.rollout import Group, Rollout
from offleash.tracing.rollout_table import group_of, is_of_the_reward
from offleash.training.advantages import advantages

_Rule = Callable[[Group], Iterable[tuple[Rollout, float]]]
_Weights = dict[str, float]


def _minus_the_mean(group: Group) -> Iterable[tuple[Rollout, float]]:
    return advantages([group], by_std=False)


_RULES: Sequence[_Rule] = (
    _minus_the_mean,
    lambda group: advantages([group], by_std=True),
    lambda group: maxrl_advantages(group, distinct=False),
    lambda group: maxrl_advantages(group, distinct=True),
)


def rollout_of(row: Row) -> Rollout:
    return Rollout.from_log_row(row, Problem(row["id"], row["prompt"]))


def with_advantages_without(rows: Sequence[Row], left_out: Collection[str]) -> list[Row]:
    """Return a step's rows, with new weights in the groups that lose a rollout. Other weights stay as logged."""
    groups = defaultdict(list)
    for row in rows:
        groups[group_of(row["key"])].append(row)
    weights: _Weights = {}
    for name in set(map(group_of, left_out)):
        weights |= _weights_without(groups[name], left_out)

    def reweighted(row: Row) -> Row:
        new = {"weight": weights[row["key"]]}
        return {**row, "terms": [term | new if is_of_the_reward(term) else term for term in row["terms"]]}

    return [reweighted(row) if row["key"] in weights else row for row in rows]


def _weights_without(rows: Sequence[Row], left_out: Collection[str]) -> _Weights:
    terms = [(row["key"], term["weight"]) for row in rows for term in row["terms"] if is_of_the_reward(term)]
    logged = dict(terms)
    if (
        len(logged) < len(terms)
        or any(isinstance(each, list) for each in logged.values())
        or not any(logged.values())
    ):
        return {}
    group = tuple(map(rollout_of, rows))
    rest = tuple(each for each in group if each.key not in left_out)
    for weigh in _weightings(group, logged):
        whole, without = weigh(group), weigh(rest)
        if all(
            math.isclose(weight, whole.get(key, 0), rel_tol=1e-9) for key, weight in logged.items() if weight
        ):
            # A rollout that was masked, as a truncated one may be, stays so.
            return {key: weight for key, weight in without.items() if logged.get(key) or not whole[key]}
    return {}


def _weightings(group: Group, logged: _Weights) -> Iterator[Callable[[Group], _Weights]]:
    """Yield each way in which the group's weights may have been made, as a function of its members."""
    first_round = sum(not each.follow_up for each in group) or len(group)
    share, subset = first_round / len(group), sum(map(bool, logged.values()))

    def plain(rule: _Rule, per_token: bool, members: Group) -> _Weights:
        return {each.key: advantage / (each.length if per_token else 1) for each, advantage in rule(members)}

    def adaptive(rule: _Rule, per_token: bool, members: Group) -> _Weights:
        weights = plain(rule, per_token, members)
        stands_for = balanced_subset([each for each in members if weights.get(each.key)], subset)
        return {key: weight * share * stands_for.get(key, 0) for key, weight in weights.items()}

    def recentred(per_token: bool, members: Group) -> _Weights:
        """Take the logged advantages as the rewards. That fits any rule whose advantages add up to 0."""
        rewarded = tuple(
            replace(each, reward=logged[each.key] * (each.length if per_token else 1))
            for each in members
            if each.key in logged
        )
        return plain(_minus_the_mean, per_token, rewarded)

    for way, rule, per_token in product((plain, adaptive), _RULES, (False, True)):
        yield partial(way, rule, per_token)
    for per_token in (False, True):
        yield partial(recentred, per_token)
