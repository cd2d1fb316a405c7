"""Splitting a question into sentences, and recognising those that only say how to answer."""

import re
import unicodedata
from functools import lru_cache

_BOUNDARY = re.compile(
    r"[\n。]| (?:(?<=[.?!:] )|(?<=[\d$)\]] )(?=[A-Z][a-z]|[A-Z]{3})|(?=Let's |Please |Think ))"
)
_SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_TYPOGRAPHY = str.maketrans("‘’“”−", "''\"\"-", "\u200b\ufeff")
_WORD = re.compile(r"\w+")
_LENGTH = re.compile(r"\d+ (?=words|sentences|lines|tokens|decimal)")
_QUANTITY = re.compile(
    r"\d|[+*^=×÷]|\s[-/]\s|\b(?:plus|minus|times|add|subtract|multiply|divide|double|twice|triple|half|halve|"
    r"square|cube|negate|two|three|four|five|six|seven|eight|nine|ten)\b"
)

_CUES = frozenset(
    re.findall(
        r"\w+",
        """answer answers assistant boxed brief briefly careful carefully concise concisely explain explanation
        instruction instructions problem q question reason reasoning reply respond response solution solve step
        steps task think thinking work working""",
    )
)
# A sentence with any other word may be part of the problem, so this list names no operation and no object.
_VOCABULARY = _CUES | frozenset(
    re.findall(
        r"\w+",
        """a about after all an and answering are as at be before below between box breath by can check clear
        clearly d decimal decimals deep detail detailed do don e else enclose end exactly expert few final
        finally finish first following follows for form format g give given giving here helpful i in inside is it
        its just keep last let line lines make math mathematical mathematics maths me most must no not nothing now
        number numeric numerical of on one only out output place places plain please present process provide put
        read remember result return round s sentence sentences short should show single state sure t tag tags take
        text that the then this through to tokens us use using verify with within without word words write you
        your""",
    )
)


def sentences_of(text: str) -> list[str]:
    """Return the sentences and lines of a text, with case, Unicode form and spacing normalised."""
    if not text.isascii():
        # Without the caret, NFKC would turn 2³ into 23.
        text = unicodedata.normalize("NFKC", _SUPERSCRIPTS.sub(r"^\g<0>", text)).translate(_TYPOGRAPHY)
    parts = (" ".join(part.casefold().split()) for part in _BOUNDARY.split(text))
    return [part for part in parts if part]


def is_instruction(sentence: str) -> bool:
    """Return whether a sentence from `sentences_of` only says how to answer ("think step by step.")."""
    first = _WORD.search(sentence)
    return first is not None and first[0] in _VOCABULARY and _has_only_instruction_words(sentence)


@lru_cache(maxsize=1024)
def _has_only_instruction_words(sentence: str) -> bool:
    words = set(_WORD.findall(sentence))
    if words.isdisjoint(_CUES):
        return False
    sentence = _LENGTH.sub("", sentence).replace("double-check", "check").replace("double check", "check")
    return _VOCABULARY.issuperset(_WORD.findall(sentence)) and not has_quantity(sentence)


def has_quantity(sentence: str) -> bool:
    """Return whether a sentence from `sentences_of` contains a number or an operation."""
    return bool(_QUANTITY.search(sentence))
