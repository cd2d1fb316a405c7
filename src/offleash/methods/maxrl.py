"""MaxRL (arXiv 2602.02710) ascends the logarithm of each problem's chance of success, so a rare success weighs most."""

from collections import Counter
from collections.abc import Iterator, Sequence

from offleash.engine.terms import Clipped, Term
from offleash.errors import OffleashError
from offleash.methods.base import Method, Recipe
from offleash.records.rollout import Group, Rollout
from offleash.settings import ClipSettings
from offleash.settings.base import about
from offleash.training.advantages import advantages
from offleash.training.kl_penalty import with_kl_penalty
from offleash.training.setup import Setup
from offleash.training.stage import Stage


class MaxRLSettings(ClipSettings):
    distinct: bool = about("Share a group's credit evenly among its different correct replies.", False)


def maxrl(settings: MaxRLSettings) -> list[Stage]:
    loss = Clipped(low=settings.clip_low, high=settings.clip_high)

    def objective(groups: Sequence[Group]) -> list[Term]:
        return [
            Term(rollout, loss, weight=advantage, size=settings.max_new_tokens)
            for group in groups
            for rollout, advantage in maxrl_advantages(group, distinct=settings.distinct)
        ]

    return [with_kl_penalty(Stage("maxrl", objective, prepare=_check_verifier), settings.kl)]


def maxrl_advantages(group: Group, *, distinct: bool) -> Iterator[tuple[Rollout, float]]:
    """Yield (c − p̂)/p̂ for each rollout, where c is 1 if it is correct, plus what else it earned above the mean.

    Only correctness is divided by p̂. Dividing a length penalty too would multiply it by up to the group's size, on
    the problems that most need long answers.
    """
    centred = list(advantages([group], by_std=False))
    solutions = Counter(_solution(rollout, distinct) for rollout, _ in centred if rollout.correct)
    if not solutions:
        yield from centred
        return
    success_rate = solutions.total() / len(centred)
    for rollout, advantage in centred:
        correct = bool(rollout.correct)
        # The group's credit goes evenly to its solutions, and then to their copies. With one solution it is c/p̂.
        credit = len(centred) / (len(solutions) * solutions[_solution(rollout, distinct)]) if correct else 0
        of_other_rewards = advantage - (correct - success_rate)
        yield rollout, credit - 1 + of_other_rewards


def _solution(rollout: Rollout, distinct: bool) -> str:
    return " ".join(" ".join(rollout.replies).split()) if distinct else ""


def _check_verifier(setup: Setup) -> None:
    pipeline = setup.task.pipeline
    if pipeline.verifier is None:
        raise OffleashError(
            "maxrl weighs a problem by how often it is solved, and nothing says which answers are correct. "
            "Give golds or a --verifier, or train with dr-grpo."
        )
    if pipeline.verifier_weight != 1 or pipeline.normalises_each:
        given = "--multi-objective-aggregation" if pipeline.normalises_each else "--verifier-weight"
        raise OffleashError(f"maxrl pays 1 for a correct answer. Leave out {given}, and weigh each --reward.")


METHOD = Method(
    recipes=[
        Recipe(
            "maxrl",
            "Weighs rare successes most, which keeps coverage.",
            MaxRLSettings,
            maxrl,
            defaults={"clip_low": 0.2, "clip_high": 0.2},
        )
    ]
)
