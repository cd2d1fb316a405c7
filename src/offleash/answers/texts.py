"""Finding and comparing answers that are text: names, labels, dates, codes and symbols.

Only the gold could tell where a name ends, so a passage has several readings: all of it, and then ever less of it.
"""

import re
from collections.abc import Iterator

from offleash.answers.notation import plain_punctuation, rewriter, unwrapped
from offleash.answers.qualifiers import RETRACTION
from offleash.answers.statements import Form, Statement

_LONGEST_PASSAGE, _MOST_LAYERS, _MOST_WORDS_OF_A_NAME = 1000, 6, 6
_ABBREVIATED = (
    r"(?:(?<=\b[A-Zv])|(?<=\b[SMF]t|\b[MDJS]r|\bMs|\bvs|\bNo)|(?<=\bMrs|\bGen|\bRev)|(?<=\bProf|\bCapt))"
)
_SENTENCE_END = re.compile(
    rf"""
      (?: (?!{_ABBREVIATED})\. | ! ) [*`"”]* [ ]+ (?![a-z])
    | \.[ ]+ (?=(?:It|Th[eia]\w*|He|She|We|I|So|Or)\b)       # Even an initial ends a sentence before one of these.
    | 。 | (?<![:\s]) \s*?\n\s*
    """,
    re.VERBOSE,
)
_REASON = re.compile(
    r",? (?:because|since|which|as (?:it|th\w+|s?he))\b"
    r"|, (?:as|who|not|(?:al)?though|[a-z]{3,}ed (?:in|by|on|at))\b| [-–—] | \((?![^()]*\) \w)|,? ?因为"
)
_ANOTHER = re.compile(r"\W*(?:or|maybe|perhaps|possibly|alternatively)\b", re.IGNORECASE)
_BULLET = re.compile(r"^\s*(?:[-*+•]|\d\.) ", re.MULTILINE)
_LAYER = re.compile(
    r"""
      (?: [-*+•>:] | \#+ | 1\. ) \s+ (?=[*_`"“]*\w) (.+)                   # a bullet or a heading
    | (.*[\w*`"'”$)\]}]) [.!。]
    | ```\w*\n (.+) ``` | (?P<mark>[*_`"'$]) (.+) (?P=mark) | [“‘«] (.+) [”’»] | \\[(\[] (.+) \\[)\]]
    | (?: \*\* | : ) (.+) | (.+?) (?: \*\* | \$\$? | \\[)\]] )               # Its other half was in the marker.
    """,
    re.DOTALL | re.VERBOSE,
)
_MARKED = re.compile(r"\*\*([^*\n]*[^*\n:])\*\*(?!:)|`([^`\n]+)`|\$([^$\n]+)\$")
_COPULA = re.compile(
    r"(?:\b(?:is|are|was|were|be|(?:known|classified) as|called|evaluates to):?|(?<=t)['’]s|:\**)\s+"
)
_PREPOSITION = re.compile(r" (?:by|in|on|at) ")
_HEDGE = re.compile(
    r"\b(?:not|never|neither|nor|or|if|whether|unless|than|except|wrong|incorrect|maybe|perhaps)\b|n['’]t|\?",
    re.IGNORECASE,
)
_CONCLUDES = re.compile(r"\b(?:so|therefore|thus|hence)\b", re.IGNORECASE)
_SMALL_TALK = re.compile(
    r"\W*(?:sure|ok(?:ay)?|well|hmm+|certainly|of course|let|i|we|step|\w+ question)\b", re.IGNORECASE
)
_CONTENT_WORD = re.compile(r"\b(?!(?i:the|an?|of|to|in|on|at|by|is|are|was|were|it|he|she|they|s)\b)\w+")
_respelled = rewriter(
    (r"^\(([^\W\d_][^(),]+)\)$", r"\1"),
    (r"^(?:the (?=\w)|an? (?=\w\w))", ""),
    (r"(?<![\[(,\d])\d{1,3}(?:,\d{3})+\b", lambda number: number[0].replace(",", "")),
    (r"\b([a-z])\. ?(?=[a-z]\.)", r"\1"),  # J. K. is JK.
    (r"(?<=[a-z])\.(?= )|(?<=[a-z]{2})-(?=[a-z]{2})|(?<=[^,]),(?=[^,])|(?<=[^.])[.。]$", " "),
    ("’", "'"),
)
_TOKEN = re.compile(r"\w+|\S")


def same_text(gold: str, answer: str) -> bool:
    """Ignore letter case, spacing, a leading article and the punctuation between words. All else counts."""
    return _tokens(gold) == _tokens(answer) != []


def stated_readings(statement: Statement, question: str) -> Iterator[str]:
    whole = statement.whole.strip()
    yield from _layers(whole)
    sentence, rest = _first_sentence(whole)
    if statement.form in (Form.BOX, Form.FIELD):
        if not rest:
            yield from _layers(_core(sentence, question))
    elif len(_BULLET.findall(whole, 0, len(sentence) + 9)) < 2 and not _ANOTHER.match(rest):
        yield from _layers(whole.partition("\n")[0])
        yield from _sentence_readings(sentence, question)


def unstated_readings(reply: str, question: str) -> Iterator[str]:
    """Read the whole reply, and then its first sentence if that answers and the rest explains, or else its last."""
    reply = reply.strip()
    yield from _layers(reply)
    first, rest = _first_sentence(reply[:_LONGEST_PASSAGE])
    *_, last = filter(None, ["?", *_SENTENCE_END.split(reply[-_LONGEST_PASSAGE:])])
    concludes = _CONCLUDES.match(last) or _restates(last, question) or RETRACTION.search(rest)
    is_explained = len(_first_sentence(rest)[0].split()) > 3 and not _ANOTHER.match(rest)
    if rest and not concludes and (_restates(first, question) or (is_explained and _is_name(first))):
        yield from _sentence_readings(first, question)
    elif not rest:
        yield from _sentence_readings(last, question)
    elif not _ANOTHER.match(last):
        yield from _core_readings(last, question)


def _sentence_readings(sentence: str, question: str) -> Iterator[str]:
    yield from _layers(sentence)
    yield from _layers(_without_reason(sentence))
    yield from _core_readings(sentence, question)


def _core_readings(sentence: str, question: str) -> Iterator[str]:
    claim = _without_reason(sentence)
    core = _core(claim, question)
    yield from _layers(core)
    # "It was written by Jane Austen" adds only a verb to the question's words.
    for preposition in _PREPOSITION.finditer(claim) if question else ():
        before, after = claim[: preposition.start()], claim[preposition.end() :]
        new = _new_words(before, question)
        if (
            len(new) < 2
            and all(map(str.islower, new))
            and not _is_hedged(before)
            and after in (core or claim)
        ):
            yield from _layers(after)


def _core(sentence: str, question: str) -> str:
    """Return what a sentence asserts: the words that it marks up, its subject, or what follows its last "is"."""
    *_, copula = None, *_COPULA.finditer(sentence)
    before, predicate = (sentence[: copula.start()], sentence[copula.end() :]) if copula else ("", sentence)
    clause = before.rpartition(",")[2]
    if _is_hedged(clause):
        return ""
    marked = {"".join(found) for found in _MARKED.findall(predicate)}
    if len(marked) == 1:
        return "" if _is_hedged(predicate) else marked.pop()
    if _is_hedged(predicate):
        return predicate if copula else ""
    if _MARKED.fullmatch(before.strip()) or (
        copula and _only_echoes(predicate, question) and _new_words(before, question)
    ):
        return before
    if copula:
        return predicate
    # "Fleming discovered penicillin" has only the question's words after its answer.
    *_, last_new = "", *_new_words(sentence, question)
    head, word, rest = sentence.rpartition(last_new or " ")
    return head + word if _only_echoes(rest, question) and _is_name(head + word) else ""


def _only_echoes(text: str, question: str) -> bool:
    """Return whether the text says the question again. A description, as "the first Roman emperor", may add a word."""
    new = len(_new_words(text, question))
    return len(_CONTENT_WORD.findall(text)) - new > 1 and new <= text.startswith("the ")


def _is_hedged(text: str) -> bool:
    return _HEDGE.search(_MARKED.sub("", text)) is not None


def _first_sentence(text: str) -> tuple[str, str]:
    bullet = _BULLET.match(text)
    end = _SENTENCE_END.search(text, bullet.end() if bullet else 0)
    return (text[: end.end()].strip(), text[end.end() :]) if end else (text, "")


def _without_reason(sentence: str) -> str:
    reason = _REASON.search(sentence, 2)
    return sentence[: reason.start()] if reason and not _ANOTHER.match(sentence, reason.end()) else sentence


def _is_name(text: str) -> bool:
    is_short = len(text.split()) <= _MOST_WORDS_OF_A_NAME
    return is_short and not _COPULA.search(text) and not _SMALL_TALK.match(text)


def _restates(sentence: str, question: str) -> bool:
    """Return whether one side of the sentence's "is" has only the question's words."""
    sides = _COPULA.split(_without_reason(sentence), maxsplit=1)
    return len(sides) == 2 and any(
        _CONTENT_WORD.search(side) and not _new_words(side, question) for side in sides
    )


def _new_words(text: str, question: str) -> list[str]:
    known = set(re.findall(r"\w+", question[-_LONGEST_PASSAGE:].casefold()))
    return [word for word in _CONTENT_WORD.findall(text) if word.casefold() not in known]


def _layers(text: str) -> Iterator[str]:
    """Yield the text, and then what is inside each layer of its markup, which the gold may have too."""
    for _ in range(_MOST_LAYERS):
        if text := text.strip():
            yield text
        if not (layer := _LAYER.fullmatch(text)):
            return
        text = layer[layer.lastindex or 0]


def _tokens(text: str) -> list[str]:
    return _TOKEN.findall(_respelled(unwrapped(plain_punctuation(text)).casefold()))
