"""Two sides are compared only if the same verifier graded both, against the same golds."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations

from offleash.audits.layout import ReadingOptions
from offleash.audits.samples import ProblemSamples, Side
from offleash.grading.verifiers.builtin import is_built_in
from offleash.grading.verifiers.label import LabelVerifier, as_label
from offleash.records.graded_by import VERIFIER_OPTIONS, differences, options_in

REGRADED = "The sides were graded under different rules of the {} verifier, so both were graded again."


def corrected_verifier(sides: Sequence[Side]) -> str | None:
    """Return the built-in verifier that graded every side, if it did so under different rules."""
    name = sides[0].setting("verifier")
    if not (
        isinstance(name, str)
        and is_built_in(name)
        and all(side.setting("verifier") == name for side in sides)
    ):
        return None
    problems = (problem for side in sides for problem in side.problems.values())
    fingerprints = {each.get("verifier") for problem in problems for each in problem.graded_by}
    return name if len(fingerprints - {None}) > 1 else None


def grading_alike(sides: Sequence[Side], verifier: str, options: ReadingOptions) -> ReadingOptions:
    """Return the options that grade every side by today's rules of a verifier, and with the labels of all."""
    if verifier != LabelVerifier.name:
        return replace(options, verifier=verifier)
    carried = (options_in(each) for side in sides for each in side.settings.get(VERIFIER_OPTIONS, ()))
    golds = (as_label(problem.answer) for side in sides for problem in side.problems.values())
    labels = [
        *options.labels,
        *(label for each in carried for label in each.get("labels", ())),
        *filter(None, golds),
    ]
    return replace(options, verifier=verifier, labels=sorted(set(labels)))


def not_graded_alike(
    base: str, trained: str, pairs: Iterable[tuple[ProblemSamples, ProblemSamples]]
) -> str | None:
    """Say what differs in the grading of the two named sides, if anything does."""
    for ours, theirs in pairs:
        for first, second in combinations([*ours.graded_by, *theirs.graded_by], 2):
            if changed := differences(first, second):
                return (
                    f"The samples of {base} and {trained} were not graded alike: {' and '.join(changed)} changed "
                    f"between them (first at {theirs.origin}). A difference in accuracy could come from that alone."
                )
    return None
