"""A change in accuracy may only be a change in how often a model finishes within the length limit."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from offleash.audits.pairing import Pair
from offleash.audits.samples import ProblemSamples


@dataclass(frozen=True)
class Truncation:
    """Each pair of figures is the base's and the trained model's, with every problem weighted alike."""

    cut_off: tuple[float, float]
    """The share of samples that reached the length limit without a correct answer."""
    accuracy_of_the_rest: tuple[float | None, float | None]
    """None if every sample was cut off."""
    explains: float
    """The change in pass@1, had the side with more cut-off samples got those right as often as its others."""


def truncation_of(pairs: Sequence[Pair]) -> Truncation:
    cut_before, right_before = _shares([pair.base for pair in pairs])
    cut_after, right_after = _shares([pair.trained for pair in pairs])
    cut_more = [pair.base if cut_before > cut_after else pair.trained for pair in pairs]
    finished = sum(each.graded - each.misses["truncated"] for each in cut_more)
    # One more success keeps a side that finished nothing from seeming hopeless.
    if_finished = (sum(each.correct for each in cut_more) + 1) / (finished + 1)
    change, freed = right_after - right_before, (cut_before - cut_after) * if_finished
    return Truncation(
        (cut_before, cut_after),
        (
            right_before / (1 - cut_before) if cut_before < 1 else None,
            right_after / (1 - cut_after) if cut_after < 1 else None,
        ),
        min(change, freed, key=abs) if change * freed > 0 else 0.0,
    )


def _shares(problems: Sequence[ProblemSamples]) -> tuple[float, float]:
    """Return the shares of samples that were cut off and that were correct, averaged over problems."""
    return (
        statistics.fmean(problem.misses["truncated"] / problem.graded for problem in problems),
        statistics.fmean(problem.correct / problem.graded for problem in problems),
    )
