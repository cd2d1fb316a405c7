"""Measures of text that need no model: shared phrases, and the distance between two vocabularies."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from os.path import commonprefix

Phrase = tuple[str, ...]

_WORD = re.compile(r"\w+(?:['’]\w+)?")
_UP_TO_THE_LAST_BREAK = re.compile(r".*(?:\n|[.:?] )", re.DOTALL)


def words_in(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def trigrams(words: Sequence[str]) -> list[Phrase]:
    return list(zip(words, words[1:], words[2:], strict=False))


def shared_with_others(texts: Sequence[Collection[Phrase]]) -> list[float]:
    """Return for each of two or more sets of phrases the share of them that another set has too, on average.

    Unlike the share of distinct phrases, it does not depend on the number of texts.
    """
    counts, others = Counter(phrase for own in texts for phrase in own), len(texts) - 1
    return [sum(counts[phrase] - 1 for phrase in own) / (len(own) * others) for own in texts]


def word_distance(first: Counter[str], second: Counter[str]) -> float | None:
    """Return the Jensen–Shannon divergence of two sets of word counts: 0 if alike, and 1 with no word in common."""
    sizes = first.total(), second.total()
    if not all(sizes):
        return None
    pairs = ((first[word] / sizes[0], second[word] / sizes[1]) for word in first | second)
    return math.fsum(own * math.log2(2 * own / sum(pair)) for pair in pairs for own in pair if own) / 2


def shared_openings(prompts: Collection[str]) -> dict[str, int]:
    """Return how much of each prompt is an opening, in whole lines or clauses, that a fifth of the others share."""
    ordered = sorted(set(prompts))
    reach, lengths = max(1, len(ordered) // 5), {}
    for place, prompt in enumerate(ordered):
        others = (ordered[at] for at in (place - reach, place + reach) if 0 <= at < len(ordered))
        shared = (commonprefix([prompt.rstrip()[:-1], each]) for each in others)  # noqa: RUF071
        opening = _UP_TO_THE_LAST_BREAK.match(max(shared, key=len, default=""))
        lengths[prompt] = opening.end() if opening else 0
    return lengths


def without_opening(prompt: str, opening: int) -> str:
    return f"… {prompt[opening:]}" if opening else prompt
