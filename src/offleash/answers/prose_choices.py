"""Finding the option that a reply chooses without a marker. To mention or review an option is not to choose it."""

import re
from collections.abc import Sequence

from offleash.answers.choices import LETTER, WORD, in_order, options_in, stated_letters
from offleash.answers.qualifiers import RETRACTION

_LONGEST_PASSAGE, _MOST_WORDS_OF_AN_OPTION = 2000, 3
_NAMED = r"(?:\*\*|[(\[]|(?:[Oo]ption|[Cc]hoice|letter)[ ]|选项)"
_AN_OPTION = rf"(?!{WORD.pattern}|.[ ]?=)({LETTER})"
_MENTIONED = re.compile(rf"(?:{_NAMED}| (?=.\) \w)){_AN_OPTION}")
_CHOSEN = re.compile(
    rf"""
      (?: \b(?i:choose|pick|select|say|go[ ]with|is|it['’]s|be|so|hence|therefore|thus|leaves|matches
               |corresponds[ ]to) [,:]?[ ]
        | 选 | ^[^\W\d_]+:[ ] ) {_NAMED}* {_AN_OPTION}
    | ({LETTER}) (?= [)*]*[ ] (?:(?:is|seems)[ ](?:the[ ])?(?:correct|right|best|answer|only|closest)|fits|matches)\b
                   | 项?正确 )
    """,
    re.VERBOSE,
)
_HEADING = re.compile(
    rf"[-*•#\s]*(?:(?i:for|next|finally|now),? )?{_NAMED}*{_AN_OPTION}(?P<label>\**(?:[)\].:]|$))?"
)
_SENTENCE_END = re.compile(r"(?<=[\w)*]{2})[.!] +|(?<=\w [A-J])\. +|。")
_DECIDES = re.compile(
    r"\b(?:best|correct|right|answer|likel\w+|closest|choose|pick|select|go with|so|therefore|thus|hence)\b|选",
    re.IGNORECASE,
)
_WAVERS = re.compile(
    rf"{RETRACTION.pattern}|^(?:but|however|or|no(?=,))\b|\b(?:could|might|may|maybe|perhaps|if)\b|\?",
    re.IGNORECASE,
)
_APPROVES = re.compile(r"(?:\bis |[-–—:(.][* ]*)(?:the )?(?:[Cc]orrect|right answer)\b|[✓✔✅]")
_DISMISSED = re.compile(r"\b(?:not|cannot|wrong|incorrect|false)\b|n['’]t|不|错")
# These dismiss only the letter beside them: "with A ruled out, the best is B".
_SET_ASIDE = re.compile(r"\b(?:unlikely|except|ruled? out|eliminated?|look at|consider)\b|排除")


def with_further_options(text: str, whole: str, question: str) -> str:
    """Join to a stated option those listed under it, so that going through every option chooses all of them."""
    before, *lines = _labels_only(whole, question).split("\n")
    first, *further = filter(None, (line.strip(" *:") for line in (before, *lines, "?")))
    # Under "Answer: A) Iron", only more bare options are a list. Anything else explains the choice.
    is_review = not before.strip(" *:") and not _is_bare(first, question)
    last = _label(first)
    for line in further:
        letter = _label(line)
        if (
            not last
            or letter <= last
            or _DISMISSED.search(line)
            or not (is_review or _is_bare(line, question))
        ):
            break
        text, last = f"{text}, ({letter})", letter
    return text


def opening_letters(line: str, next_line: str, question: str) -> str | None:
    """Return the letter that is alone on a reply's first line, or there with only its option's text."""
    letter = _label(line := _labels_only(line, question))
    is_alone = letter and line.strip(" *.:()[]#") == letter
    return letter if is_alone and _label(next_line) != chr(ord(letter) + 1) else None


def closing_letters(reply: str, question: str) -> str | None:
    passage = _labels_only(reply[-_LONGEST_PASSAGE:], question)
    lines = [line for line in passage.splitlines() if line.strip(" .*$\\[]")]
    sentences = [each for line in lines for each in _SENTENCE_END.split(line) if each.strip(" .*")]
    if not sentences:
        return None
    if _stands_apart(lines) and not _is_dismissed(lines[-1]):
        return stated_letters(lines[-1], question)
    headed = {sentence: heading[1] for sentence in sentences if (heading := _HEADING.match(sentence))}
    review = headed if len(set(headed.values())) > 1 else {}
    if (decided := _decided(sentences, review, question)) or sentences[-1] in review:
        return decided
    if mentioned := _marked(_MENTIONED, sentences[-1], question):
        rivals = {_marked(_MENTIONED, sentence, question) for sentence in sentences}
        return mentioned if rivals <= {mentioned, None} else None
    if review or options_in(reply):
        return None
    ends = (line for line in (sentences[-1], reply.strip().partition("\n")[0]) if not _is_dismissed(line))
    return next(filter(None, (stated_letters(line, question) for line in ends)), None)


def _decided(sentences: Sequence[str], review: dict[str, str], question: str) -> str | None:
    """Return the letters of the latest sentence that decides, unless the reply wavers after it."""
    approved = {
        letter for each, letter in review.items() if _APPROVES.search(each) and not _DISMISSED.search(each)
    }
    has_one_letter = len(set(re.findall(_AN_OPTION, " ".join(sentences)))) == 1
    for place, sentence in enumerate(reversed(sentences)):
        is_last, wavers = place == 0, _WAVERS.search(sentence)
        if approved and sentence in review:
            return in_order(sorted(approved), question)
        if is_last or (not wavers and (has_one_letter or _DECIDES.search(sentence))):
            mentioned = _marked(_MENTIONED, sentence, question) if has_one_letter else None
            if letters := _marked(_CHOSEN, sentence, question) or mentioned:
                return letters
        if wavers or (has_one_letter and _MENTIONED.search(sentence)):
            break
    return None


def _labels_only(text: str, question: str) -> str:
    """Shorten each "B. Tin" to "(B)", since the full stops and the "not" in an option's text are not the reply's."""
    for letter, option in options_in(question).items():
        if (option := option.rstrip(".")) and option in text:
            text = re.sub(
                rf"(?<!\w)\(?{letter}[).:](\**) *{re.escape(option)}(?!\w|\.\d)", rf"({letter})\1", text
            )
    return text


def _is_bare(line: str, question: str) -> bool:
    """Return whether the line is an option without a comment. Where the options are unknown, a short one is."""
    return len(line.split()) <= (1 if options_in(question) else _MOST_WORDS_OF_AN_OPTION)


def _label(line: str) -> str:
    """Return the letter with which the line starts as an option does, or ""."""
    heading = _HEADING.match(line)
    return heading[1] if heading and heading["label"] is not None else ""


def _stands_apart(lines: Sequence[str]) -> bool:
    """Return whether the last line is an option, and not just the last one of a review."""
    *earlier, last = (heading and heading[1] for heading in map(_HEADING.match, lines))
    if not (earlier and _label(lines[-1])):
        return False
    return not any(earlier) or last in earlier or (not earlier[-1] and lines[-2].rstrip("* ").endswith(":"))


def _marked(pattern: re.Pattern[str], sentence: str, question: str) -> str | None:
    for clause in re.split(r", (?=not|but|while)|\b(?=but |while |because |since )", sentence):
        places = [found.start(found.lastindex or 0) for found in pattern.finditer(clause)]
        places = [place for place in places if not _SET_ASIDE.search(_between_commas(clause, place))]
        if places and not _DISMISSED.search(clause):
            if len(letters := {clause[place] for place in places}) > 1:
                return " or ".join(sorted(letters))
            return stated_letters(clause[places[0] :].replace(" is ", ", ", 1), question)
    return None


def _is_dismissed(line: str) -> bool:
    opening = re.split(r"\b(?:because|since)\b|(?<=..)[.:] ", line)[0]
    return bool(_DISMISSED.search(opening) or _SET_ASIDE.search(opening))


def _between_commas(text: str, place: int) -> str:
    return text[:place].rpartition(",")[2] + text[place:].partition(",")[0]
