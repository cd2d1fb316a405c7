"""The causal test: replay the run without a ranking's top, and see what is left of the behaviour."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from offleash.audits.attribution.findings import RANDOM, TOP, Causal
from offleash.audits.attribution.ledger import Ledger, Values
from offleash.audits.attribution.scoring import mean_of
from offleash.records.seeds import derive_seed
from offleash.tracing.history import History
from offleash.tracing.probes import Probing

_USUAL_SHARE = 0.05


def causal_test(
    history: History, probing: Probing, ledger: Ledger, rankings: Mapping[str, Values], count: int | None
) -> Causal:
    """Every arm leaves out as many rollouts that had a weight, since the others taught nothing. Ties go by lot."""
    weighted = np.flatnonzero(ledger.advantages)
    known = 0 if ledger.truth is None else int(ledger.truth.sum())
    count = min(count or known or max(1, round(_USUAL_SHARE * len(weighted))), len(weighted))

    def top(name: str, scores: Values) -> list[str]:
        lots = np.random.default_rng(derive_seed(probing.seed, name)).random(len(weighted))
        return sorted(ledger.keys[place] for place in weighted[np.lexsort((lots, -scores[weighted]))[:count]])

    def replayed(name: str, keys: list[str]) -> float:
        history.replay(set(keys), f"replaying without {name}")
        return history.gap_to_the_end()

    def shown(name: str, keys: list[str]) -> tuple[Values, float]:
        replies, gap = probing.replies((history.identity(history.last), keys), partial(replayed, name, keys))
        return np.array([reply.shows for reply in replies], float), gap

    whole, gap = shown("any change", [])
    arms = {TOP: rankings[TOP], RANDOM: np.zeros(len(ledger.keys)), **rankings}
    shows = {name: shown(f"the {name} rollouts", top(name, scores))[0] for name, scores in arms.items()}
    leads = {
        name: mean_of(each - shows[TOP]) for name, each in {"whole": whole, **shows}.items() if name != TOP
    }
    return Causal(
        count, {name: float(each.mean()) for name, each in shows.items()}, float(whole.mean()), gap, leads
    )
