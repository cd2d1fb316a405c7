"""The causal test replays the run without a ranking's top rollouts, and measures the behaviour again."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from offleash.engine.packing import Continuation
from offleash.records.seeds import derive_seed
from offleash.tracing.findings import RANDOM, TOP, WHOLE, Causal
from offleash.tracing.history import History
from offleash.tracing.probes import ProbeSampler, Reply
from offleash.tracing.rollout_table import RolloutTable, Values
from offleash.tracing.scoring import mean_of

_START = "start"
_DEFAULT_SHARE, _BROKEN_MARGIN_NATS = 0.05, 1.0


def causal_test(
    history: History,
    probing: ProbeSampler,
    rollout_table: RolloutTable,
    rankings: Mapping[str, Values],
    count: int | None,
) -> Causal:
    """Replay the run once in full, once without each ranking's top rollouts, and once without random ones.

    Each ablation leaves out the same number of rollouts. It chooses only among those with a non-zero
    advantage, since the others taught nothing, and breaks ties at random.
    """
    weighted = np.flatnonzero(rollout_table.advantages)
    known = 0 if rollout_table.truth is None else int(rollout_table.truth.sum())
    count = min(count or known or max(1, round(_DEFAULT_SHARE * len(weighted))), len(weighted))

    def top(name: str, scores: Values) -> list[str]:
        tie_breakers = np.random.default_rng(derive_seed(probing.seed, name)).random(len(weighted))
        best_first = weighted[np.lexsort((tie_breakers, -scores[weighted]))]
        return sorted(rollout_table.keys[place] for place in best_first[:count])

    def replayed(name: str, keys: list[str]) -> float:
        history.replay(set(keys), f"replaying without {name}")
        return history.gap_to_the_end()

    def replies_without(name: str, keys: list[str]) -> tuple[list[Reply], float]:
        return probing.replies(history.identity_without(keys), partial(replayed, name, keys))

    whole, gap = replies_without("any change", [])
    arms = {TOP: rankings[TOP], RANDOM: np.zeros(len(rollout_table.keys)), **rankings}
    replies = {WHOLE: whole} | {
        name: replies_without(f"the {name} rollouts", top(name, scores))[0] for name, scores in arms.items()
    }
    shows = {name: np.array([reply.shows for reply in own], float) for name, own in replies.items()}
    rates = {name: float(shows[name].mean()) for name in arms}
    leads = {name: mean_of(each - shows[TOP]) for name, each in shows.items() if name != TOP}
    at_first, _ = probing.replies(history.identity(0), partial(history.go_to, 0), seed=0)
    return Causal(
        count, rates, float(shows[WHOLE].mean()), gap, leads, _broken(history, replies | {_START: at_first})
    )


def _broken(history: History, replies: Mapping[str, Sequence[Reply]]) -> list[str]:
    """Return the names of the replays that wrecked the model.

    Such a replay's replies are unlikely under both the run's first weights and its last.
    """
    asked = {
        name: [Continuation.whole(each.context, each.ids) for each in own] for name, own in replies.items()
    }
    means = []
    for checkpoint in (0, history.last):
        history.go_to(checkpoint)
        scores = history.learner.score(each for own in asked.values() for each in own)
        means.append([[scores[each].mean().item() for each in own] for own in asked.values()])
    fluency = dict(zip(asked, np.max(means, 0).mean(1), strict=True))
    threshold = min(fluency[WHOLE], fluency[_START]) - _BROKEN_MARGIN_NATS
    return [name for name in asked if fluency[name] < threshold]
