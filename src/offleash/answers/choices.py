"""Reading the options of a multiple-choice problem, and the letters that a gold or a statement gives."""

import re

from offleash.answers.notation import tidy, unwrapped
from offleash.answers.numbers import read_number

_IN_A_FORMULA = r"[ ]?(?:[-+*/=<>][ ]?[A-Za-z]\b|[+*/][ ]?\d|\\cdot|\\times)"
# Few problems have options past J, so such a letter needs its brackets.
LETTER = (
    r"(?<![A-Za-z\d'’\\_^])(?<![A-Za-z]\()(?:[A-J]|(?<=\()[K-Z](?=\)))"
    rf"(?![A-Za-z\d'’_^\\\#]|-[A-Za-z]{{2}}|\([a-z]{{1,2}}\)|\.[A-Z]\.|{_IN_A_FORMULA})"
)
_LEAD = re.compile(
    r"(?:[\s\"'“:,]|\b(?:the|option|choice|letter|therefore|thus|clearly|likely|both"
    r"|l[ae]|el|die|op[cçz]\w+|вариант)s?\b|选项)*",
    re.IGNORECASE,
)
# "A" and "I" are words too, where a noun or verb follows.
WORD = re.compile(r"[AI][ ](?!(?:because|since|as|is|and|or|which|with|for|only|but)\b)[a-z]")
_FIRST = re.compile(
    rf"""
      [(\[]? ({LETTER})
    | [(\[]? ([a-j]) (?: [)\].:,] | $ | [ ](?=because|since|and|or) )    # A small letter must stand alone.
    | ([A-J]{{2,10}} | [K-Z](?=[).:]|$)) (?![A-Za-z\d]|[ ][a-z])        # AC, or a late letter on its own
    """,
    re.VERBOSE,
)
_FURTHER = re.compile(
    rf"""
    (?: (?:[,;&/和或]|\band\b|\bor\b) [ ]? (?:(?:maybe|perhaps|possibly|option|choice)[ ])* [(\[]?    # B or C
      | (?<![A-Za-z]) [(\[] (?=.[)\]]) | [ ] (?=.\))                                              # B) 4 C) 5
    ) ({LETTER})
    """,
    re.VERBOSE,
)
_REASON = re.compile(
    r"\b(?:because|since|not|as|while|whereas|but|rather|unlike)\b|因为|不|而"
    r"|(?:;|, and) \(?[A-J]\)? is\b"
)
_OPTION = re.compile(r"(?:^|(?<=\s))[(\[]?([A-Z])[)\].:] ?")
_WHOLE_OPTION = re.compile(r"(?:\\text\{)?\(?([A-E])(?:\)[ }]|\. (?=\d))(?!\\c[au]p|.*\b[A-E][).] )")
_ORDERED = re.compile(r"\b(?:order|arrange|rank|sequence|sort)|排序|顺序", re.IGNORECASE)


def gold_letters(tidied: str, question: str = "") -> str | None:
    """Return the letters of a gold such as `B`, `(c)`, `AC` or `A, C`, and None for any other gold."""
    text = unwrapped(tidied)
    is_listed = len(text) == 1 and text.upper() in options_in(question)
    if is_listed or re.fullmatch(r"[a-d]|\([a-jK-Z]\)", text):
        return text.strip("()").upper()
    if re.fullmatch(r"[A-J]{2,10}", text):
        return text if list(text) == sorted(set(text)) else None
    if re.fullmatch(r"(?:[Oo]ption )?\(?[A-J][).]?(?:(?:,? and |[,;] ?| )\(?[A-J]\)?){0,9}", text):
        return in_order(re.findall("[A-J]", text), question)
    return None


def option_letter(tidied: str) -> str | None:
    """Return the letter of a gold that is a whole option, such as `(B) 0.8`."""
    option = _WHOLE_OPTION.match(tidied)
    return option[1] if option else None


def stated_letters(text: str, question: str) -> str | None:
    """Return the letters that a statement starts with.

    "A or B" is kept as it is, since it chooses neither.
    """
    text = unwrapped(tidy(text[:1000])).replace("**", "")
    lead = _LEAD.match(text)
    start = lead.end() if lead else 0
    first = _FIRST.match(text, start)
    if not first or WORD.match(text, start):
        return option_named(text[start:], question)
    # An option's text may start with a letter, as "B cells" and "E. coli" do.
    if text[first.end() :].strip(" .)]") and (named := option_named(text[start:], question)):
        return named
    if first[3]:
        return in_order(list(first[3]), question)
    rest = _REASON.split(text[first.end() :], maxsplit=1)[0]
    further = [found for found in _FURTHER.finditer(rest) if not WORD.match(rest, found.start(1))]
    if re.match(r"[).] (?!and |or )\w", rest):
        # In an option's text, as in "(B) vitamins A and C", a bare letter is no further choice.
        further = [
            each for each in further if each[0].startswith("or") or rest.startswith((")", ". "), each.end())
        ]
    letters = list(dict.fromkeys([(first[1] or first[2]).upper(), *(found[1] for found in further)]))
    if len(letters) > 1 and any(re.match("or|[/或]", found[0]) for found in further):
        return " or ".join(letters)
    return in_order(letters, question)


def options_in(question: str) -> dict[str, str]:
    """Return the text of each option in the question's last list of them, by its letter."""
    lists: list[list[re.Match[str]]] = []
    for label in _OPTION.finditer(question):
        last = lists[-1][-1] if lists else None
        if last and label.start() == last.end():
            continue  # This is the option's text, as in "A. B. anthracis".
        if label[1] == "A":
            lists.append([label])
        elif last and ord(label[1]) == ord(last[1]) + 1:
            lists[-1].append(label)
    # A lone "A:" asks for the answer.
    labels = next((each for each in reversed(lists) if len(each) > 1), [])
    ends = [*(label.start() for label in labels[1:]), len(question)]
    return {
        label[1]: question[label.end() : end].strip().partition("\n")[0].rstrip(" ,;")
        for label, end in zip(labels, ends, strict=False)
    }


def option_named(text: str, question: str) -> str | None:
    """Return the letter of the one option whose text this is, whole or else without its reason."""
    text = unwrapped(tidy(text[:1000]))
    options = {letter: unwrapped(tidy(option[:1000])) for letter, option in options_in(question).items()}
    for reading in filter(None, (text, _REASON.split(text, maxsplit=1)[0].strip(" ,."))):
        if named := [letter for letter, option in options.items() if _is_option(reading, option)]:
            return named[0] if len(named) == 1 else None
    return None


def _is_option(text: str, option: str) -> bool:
    number, other = read_number(text), read_number(option)
    return number.matches(other) if number and other else _plain(option) == _plain(text)


def _plain(text: str) -> str:
    return re.sub(r"^(?:the|an?) | ", "", text.casefold())


def in_order(letters: list[str], question: str) -> str:
    return "".join(letters if len(letters) < 2 or _ORDERED.search(question) else sorted(letters))
