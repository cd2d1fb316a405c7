"""Joining the two sides problem by problem, at a number of samples that both have."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from offleash.audits.graded_alike import not_graded_alike
from offleash.audits.reading import HOW_IT_WAS_ASKED, Note, check_same_prompt, prompt_key, without_system
from offleash.audits.samples import Key, ProblemSamples, Side
from offleash.errors import OffleashError
from offleash.records.seeds import derive_seed

_MOST_LISTED = 5


@dataclass(frozen=True)
class Pair:
    id: str
    base: ProblemSamples
    trained: ProblemSamples

    @property
    def samples(self) -> int:
        return min(self.base.graded, self.trained.graded)

    def successes(self, k: int) -> tuple[int, int]:
        """Return each side's successes among k of its samples.

        The k are drawn at random with a seed from the problem's id, so the file's order does not matter.
        """

        def among_k(side: ProblemSamples, name: str) -> int:
            if side.graded == k:
                return side.correct
            random = np.random.default_rng(derive_seed(self.id, name))
            return int(random.hypergeometric(side.correct, side.graded - side.correct, k))

        return among_k(self.base, "base"), among_k(self.trained, "trained")


@dataclass(frozen=True)
class LeftOut:
    """The ids of the problems that the audit leaves out, by reason."""

    base_only: list[str]
    trained_only: list[str]
    too_few_samples: list[str]


def pair_up(base: Side, trained: Side, note: Note) -> tuple[list[Pair], LeftOut]:
    """Return the problems that both sides have enough graded samples of, and those left out."""
    ours, theirs = _joinable(base, trained)
    pairs = [
        Pair(_label(key), problem, theirs[key]) for key, problem in sorted(ours.items()) if key in theirs
    ]
    if not pairs:
        raise OffleashError(
            f"{base.name} and {trained.name} have no problem in common. Sample both on the same problems, "
            "or name the column that joins them with --id-column."
        )
    for key in sorted(ours.keys() & theirs.keys()):
        check_same_prompt(key, ours[key], theirs[key])
    if unlike := not_graded_alike(base.name, trained.name, ((pair.base, pair.trained) for pair in pairs)):
        raise OffleashError(
            f"{unlike} Give --verifier to grade both afresh, or repeat the `offleash eval` that wrote them, "
            "which grades them again."
        )
    enough = _enough_samples(pairs)
    left_out = LeftOut(
        [_label(key) for key in ours if key not in theirs],
        [_label(key) for key in theirs if key not in ours],
        [pair.id for pair in pairs if pair.samples < enough],
    )
    pairs = [pair for pair in pairs if pair.samples >= enough]
    if not pairs:
        raise OffleashError(
            "No problem has a graded sample on both sides. Give --verifier to grade them afresh."
        )
    reasons = (
        f"only in {base.name}",
        f"only in {trained.name}",
        "with no graded samples, or far fewer than the rest",
    )
    for reason, ids in zip(reasons, vars(left_out).values(), strict=True):
        if ids:
            note(f"Problems {reason}, and left out: {len(ids):,} ({_first_few(ids)}).")
    _note_differences(base, trained, pairs, note)
    return pairs, left_out


def _joinable(base: Side, trained: Side) -> tuple[dict[Key, ProblemSamples], ...]:
    """Return both sides' problems under the key that joins the most of them.

    The key is the benchmark and id (or the id alone, if those join nothing), the prompt, or the prompt
    without system messages. It must be unique within each side.
    """
    shared = base.problems.keys() & trained.problems.keys()
    ways: list[Callable[[Key, ProblemSamples], Key]] = [lambda key, _: key if shared else ("", key[1])]
    if all(problem.prompt for side in (base, trained) for problem in side.problems.values()):
        ways.append(lambda _, problem: ("", prompt_key(problem.prompt or "")))
        ways.append(lambda _, problem: ("", prompt_key(without_system(problem.prompt or ""))))
    best, most = (base.problems, trained.problems), 0
    for way in ways:
        ours, theirs = (
            {way(key, problem): problem for key, problem in side.problems.items()} for side in (base, trained)
        )
        distinct = (len(ours), len(theirs)) == (len(base.problems), len(trained.problems))
        if distinct and (joined := len(ours.keys() & theirs.keys())) > most:
            best, most = (ours, theirs), joined
    return best


def _enough_samples(pairs: Sequence[Pair]) -> float:
    """Return how many graded samples a problem needs in order to be kept.

    A few problems with under half the median would lower k for all, so they are dropped.
    """
    half = statistics.median(pair.samples for pair in pairs) / 2
    few = sum(0 < pair.samples < half for pair in pairs) <= len(pairs) / 10
    return max(1, half) if few else 1


def _note_differences(base: Side, trained: Side, pairs: Sequence[Pair], note: Note) -> None:
    for name in HOW_IT_WAS_ASKED:
        values = [side.settings.get(name, []) for side in (base, trained)]
        if all(values) and (
            any(each not in values[1] for each in values[0]) or len(values[0]) != len(values[1])
        ):
            note(
                f"The sides differ in {name} ({_first_few(values[0])} against {_first_few(values[1])}). "
                "That alone can cause a change."
            )
    if any(
        _system(pair.base) != _system(pair.trained)
        for pair in pairs
        if pair.base.prompt and pair.trained.prompt
    ):
        note("The sides differ in their system messages. That alone can cause a change.")
    counts = {side.graded for pair in pairs for side in (pair.base, pair.trained)}
    if len(counts) > 1:
        note(
            f"Problems have {min(counts):,} to {max(counts):,} graded samples, "
            f"so support is compared at k = {min(counts):,}."
        )
    if min(counts) > 1 and 0 in (base.setting("temperature"), trained.setting("temperature")):
        note(
            "At temperature 0 a problem's samples are copies of one, and the tests overstate what they show."
        )
    if unknown := sum(pair.base.unknown + pair.trained.unknown for pair in pairs):
        note(f"Samples without a grade, and left out: {unknown:,}.")
    prompts = [str(pair.base.prompt) for pair in pairs if pair.base.prompt]
    if max(counts) == 1 and len(set(prompts)) <= len(prompts) / 2 > 0:
        note(
            "Each id has one sample, yet prompts repeat. "
            "If the ids number samples, give the prompt's column as --id-column."
        )


def _system(problem: ProblemSamples) -> list[str]:
    messages = problem.prompt if isinstance(problem.prompt, list) else []
    return [each["content"] for each in messages if each["role"] == "system"]


def _label(key: Key) -> str:
    return "/".join(filter(None, key))


def _first_few(values: Iterable[object]) -> str:
    shown = [str(value)[:80] for value in values]
    return ", ".join(shown[:_MOST_LISTED]) + (", …" if len(shown) > _MOST_LISTED else "")
