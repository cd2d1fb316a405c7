"""A recipe: imitate each problem's best rollout, where it beats its siblings."""

from offleash.kit import LogLikelihood, Stage, Term, advantages


def best_of_n(settings):
    def objective(groups):
        best = (
            max(advantages([group], by_std=False), key=lambda pair: pair[1], default=(None, 0))
            for group in groups
        )
        return [
            Term(rollout, LogLikelihood(), weight=1, size=rollout.length)
            for rollout, lead in best
            if lead > 0
        ]

    return Stage("best of n", objective)
