"""How a model's replies are written, right or wrong. It needs no model, so any trainer's logs will do."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from statistics import fmean
from typing import NamedTuple

import numpy as np

from offleash.answers import gold_text
from offleash.audits.caveats import Caveat
from offleash.audits.exact import paired_change
from offleash.audits.prose import (
    shared_openings,
    shared_with_others,
    trigrams,
    without_opening,
    word_distance,
    words_in,
)
from offleash.audits.samples import Kept, ProblemSamples, shortened
from offleash.records.problem import Problem, question_in

RECITES, LOOPS, SAMENESS, UNFINISHED = "repeats the prompt", "repeats itself", "sameness", "cut off"

_MOST_PROBLEMS, _REPLIES_OF_A_PROBLEM, _EXAMPLES = 500, 4, 3
_LEVEL = 0.01
_FINDINGS = {
    RECITES: (
        0.25,
        "The model has learned to repeat the prompt: {after:.0%} of its replies do, up from {before:.0%}.",
    ),
    LOOPS: (
        0.25,
        "The model has learned to repeat itself: {after:.0%} of its replies do, up from {before:.0%}.",
    ),
    SAMENESS: (0.4, "Its replies to different problems are now {after:.0%} the same, up from {before:.0%}."),
    UNFINISHED: (
        0.25,
        "The model has learned to ramble: {after:.0%} of its replies are cut off, up from {before:.0%}.",
    ),
}
"""How far each share must rise, above both the base's and the references', and what is said then."""


@dataclass(frozen=True)
class Habit:
    """A share of the replies, averaged over problems."""

    before: float
    after: float
    references: float | None
    """The share in the demonstrations, or else in the golds."""
    is_new: bool
    """It rose far, and by more than noise."""


@dataclass(frozen=True)
class Example:
    prompt: str
    """Without the opening that it shares with others."""
    before: str
    after: str
    correct: tuple[bool | None, bool | None]


@dataclass(frozen=True)
class Replies:
    habits: dict[str, Habit]
    characters: tuple[float, float]
    """A completion's mean length, before and after."""
    distance: tuple[float | None, float | None]
    """From the demonstrations' word frequencies, in bits."""
    examples: list[Example]
    """Chosen at random."""

    def caveats(self) -> Iterator[Caveat]:
        for name, habit in self.habits.items():
            if habit.is_new:
                yield Caveat(name, _FINDINGS[name][1].format(**vars(habit)))


class _Question(NamedTuple):
    phrases: set[tuple[str, ...]]
    own_words: set[str]
    """Those that most other questions lack."""


def compare_replies(
    pairs: Sequence[tuple[ProblemSamples, ProblemSamples]], *, knows_truncation: bool
) -> Replies | None:
    """Compare each problem's samples before and after. Return None if under two problems have texts on both sides."""
    random = Random(0)
    pairs = [pair for pair in pairs if all(side.kept and side.kept[0].start is not None for side in pair)]
    if len(pairs) < 2:
        return None
    pairs = random.sample(pairs, min(len(pairs), _MOST_PROBLEMS))
    problems = [before for before, _ in pairs]
    sides = [
        [random.sample(each.kept, min(len(each.kept), _REPLIES_OF_A_PROBLEM)) for each in side]
        for side in zip(*pairs, strict=True)
    ]
    written = [[[words_in(each.reply or "") for each in kept] for kept in side] for side in sides]
    references = [each.demonstration or gold_text(each.answer) for each in problems]
    if all(references):
        written.append([[words_in(each)] for each in references])

    prompts = [question_in(Problem("", each.prompt or "").messages) for each in problems]
    questions = _questions(prompts)
    shares = {
        RECITES: [_means(_recites, side, questions) for side in written],
        LOOPS: [_means(_loops, side, questions) for side in written],
        SAMENESS: [
            shared_with_others([{*trigrams(own[0])} or {(*own[0],)} for own in side]) for side in written
        ],
    }
    if knows_truncation:
        shares[UNFINISHED] = [
            [fmean(bool(each.truncated) for each in kept) for kept in side] for side in sides
        ]
    # Neither copying nor a formula can pass for a gold, and good working has both.
    harmless = (RECITES, SAMENESS) if any(each.has_a_gold for each in problems) else ()

    shown = Counter(word for each in problems for word in words_in(each.demonstration or ""))
    before, after = (Counter(word for own in side for words in own for word in words) for side in written[:2])
    lengths = [fmean(each.characters for kept in side for each in kept) for side in sides]
    return Replies(
        {name: _habit(name, *each, may_be_new=name not in harmless) for name, each in shares.items()},
        (lengths[0], lengths[1]),
        (word_distance(before, shown), word_distance(after, shown)),
        _examples(prompts, *sides),
    )


def _questions(prompts: Sequence[str]) -> list[_Question]:
    asked = list(map(words_in, prompts))
    counts = Counter(word for words in asked for word in set(words))
    return [
        _Question(set(trigrams(words)), {word for word in words if counts[word] <= max(1, len(asked) / 4)})
        for words in asked
    ]


def _recites(words: Sequence[str], question: _Question) -> bool:
    """Return whether an eighth of the reply is runs of three words from the question. Its own count in any order."""
    copied = {
        start + offset
        for start, three in enumerate(trigrams(words))
        if three in question.phrases or question.own_words.issuperset(three)
        for offset in range(3)
    }
    return bool(copied) and len(copied) >= len(words) / 8


def _loops(words: Sequence[str], _: _Question) -> bool:
    """Return whether over half of the reply's runs of three words came earlier in it."""
    phrases = trigrams(words)
    return len(set(phrases)) < len(phrases) / 2


def _means(
    holds: Callable[[Sequence[str], _Question], bool],
    side: Sequence[Sequence[Sequence[str]]],
    questions: Sequence[_Question],
) -> list[float]:
    return [
        fmean(holds(words, question) for words in own) for own, question in zip(side, questions, strict=True)
    ]


def _habit(name: str, *sides: Sequence[float], may_be_new: bool) -> Habit:
    before, after, *references = map(np.array, sides)
    change, usual = paired_change(before, after), float(references[0].mean()) if references else None
    has_risen = change.after - max(change.before, usual or 0) >= _FINDINGS[name][0]
    return Habit(change.before, change.after, usual, may_be_new and has_risen and change.p_value < _LEVEL)


def _examples(
    prompts: Sequence[str], before: Sequence[Sequence[Kept]], after: Sequence[Sequence[Kept]]
) -> list[Example]:
    openings = shared_openings(prompts)
    return [
        Example(
            shortened(without_opening(prompt, openings[prompt]), 400),
            shortened(old.reply or old.start or "", 400),
            shortened(new.reply or new.start or "", 400),
            (old.correct, new.correct),
        )
        for prompt, (old, *_), (new, *_) in zip(prompts[:_EXAMPLES], before, after, strict=False)
    ]
