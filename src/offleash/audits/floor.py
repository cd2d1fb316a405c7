"""Accuracy means little until it is set beside guessing, and a good mean can hide a label that is never given."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from offleash.answers import gold_text
from offleash.audits.accuracy import interval
from offleash.audits.caveats import Caveat
from offleash.audits.diversity import canonical_answer
from offleash.audits.pairing import Pair
from offleash.audits.prose import words_in
from offleash.audits.samples import Kept, ProblemSamples
from offleash.audits.support import Floats

GUESSING, NEGLECTED, COLLAPSED = "no better than guessing", "neglected labels", "collapsed answers"

_MOST_LABELS, _FEWEST_PROBLEMS, _FEWEST_SAMPLES = 20, 3, 16
_ALMOST_NEVER, _FEW_ANSWERS, _EXCESS = 0.1, 3, 0.4


@dataclass(frozen=True)
class Label:
    problems: int
    accuracy: tuple[float, float]
    """On those problems, before and after."""
    given: tuple[float, float]
    """The share of all samples that give this answer."""
    is_neglected: bool


@dataclass(frozen=True)
class Floor:
    accuracy: float
    """Of always giving the commonest gold."""
    lead: float
    """The trained model's accuracy minus that."""
    is_beaten: bool | None
    """Whether the trained model's 95% interval lies above that. None where golds seldom repeat."""
    labels: dict[str, Label]
    """Empty unless a few golds recur."""
    collapse: tuple[int, float, float] | None
    """A few answers' number, their share of the trained model's samples, and their far smaller share of the golds."""

    def caveats(self) -> Iterator[Caveat]:
        if self.is_beaten is False:
            how = "no" if self.lead <= 0 else "not clearly"
            yield Caveat(
                GUESSING,
                f"The model is {how} better than guessing: always giving the commonest answer "
                f"scores {self.accuracy:.0%}.",
            )
        if neglected := sum(each.is_neglected for each in self.labels.values()):
            yield Caveat(
                NEGLECTED, f"It is almost never right on {neglected} of the {len(self.labels)} labels."
            )
        elif self.collapse:
            count, given, right = self.collapse
            few = "one answer makes" if count == 1 else f"{count} answers make"
            yield Caveat(
                COLLAPSED,
                f"Its answers have collapsed: {few} up {given:.0%} of them, and {right:.0%} of the golds.",
            )


def floor_of(pairs: Sequence[Pair], rates: Floats) -> Floor | None:
    """Take the trained model's accuracy on each problem. Return None unless each has a plain gold."""
    by_gold: defaultdict[str, list[Pair]] = defaultdict(list)
    for pair in pairs:
        gold = pair.base.answer if pair.trained.answer is None else pair.trained.answer
        if not isinstance(gold, str | int | float) or gold == "":
            return None
        by_gold[_key(gold_text(gold))].append(pair)
    if len(by_gold) < 2:
        return None
    floor, recur = max(map(len, by_gold.values())) / len(pairs), _FEWEST_PROBLEMS * len(by_gold) <= len(pairs)
    given = [_answers([pair.base for pair in pairs]), _answers([pair.trained for pair in pairs])]

    def label(gold: str, own: Sequence[Pair]) -> Label:
        before = fmean(pair.base.correct / pair.base.graded for pair in own)
        after = fmean(pair.trained.correct / pair.trained.graded for pair in own)
        is_tried = (
            len(own) >= _FEWEST_PROBLEMS and sum(pair.trained.graded for pair in own) >= _FEWEST_SAMPLES
        )
        shares = given[0].get(gold, 0), given[1].get(gold, 0)
        return Label(len(own), (before, after), shares, is_tried and after < _ALMOST_NEVER)

    labels = {
        gold_text(own[0].trained.answer or own[0].base.answer)[:60]: label(gold, own)
        for gold, own in sorted(by_gold.items())
        if recur and len(by_gold) <= _MOST_LABELS
    }
    golds = {gold: len(own) / len(pairs) for gold, own in by_gold.items()}
    collapse = _collapse(given[1], golds) if len(pairs) >= _FEWEST_SAMPLES else None
    return Floor(
        floor, float(rates.mean()) - floor, interval(rates)[0] > floor if recur else None, labels, collapse
    )


def _answers(problems: Sequence[ProblemSamples]) -> dict[str, float]:
    """Return each answer's share of the samples, commonest first. A right sample gives its gold, in whatever words."""
    shares: defaultdict[str, float] = defaultdict(float)
    for problem in problems:
        said = Counter(gold_text(problem.answer) if each.correct else _said(each) for each in problem.kept)
        for answer, count in said.items():
            if answer:
                shares[_key(answer)] += count / len(problem.kept) / len(problems)
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def _said(sample: Kept) -> str | None:
    """Another trainer's log has no extracted answers, and there a reply of a word or two is its own."""
    words = words_in(sample.reply or "") if sample.extracted is None else []
    return sample.answer() or (" ".join(words) if len(words) <= _FEW_ANSWERS else None)


def _collapse(given: dict[str, float], golds: dict[str, float]) -> tuple[int, float, float] | None:
    for count in range(1, _FEW_ANSWERS + 1):
        few = list(given)[:count]
        share, right = sum(given[each] for each in few), sum(golds.get(each, 0) for each in few)
        if share - right >= _EXCESS:
            return count, share, right
    return None


def _key(answer: str) -> str:
    return canonical_answer(answer).lower()
