"""Reading the numeric tolerance that a problem states, and comparing a program's output within it."""

import re
from dataclasses import dataclass
from decimal import Decimal

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻−–", "0123456789---")
_MARKUP = re.compile(r"</?sup>|</?var>|[${}`]|\\[(),!]|\\text|\\mathrm")
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|。|\n\s*\n")
_SMALL_NUMBER = re.compile(
    r"(?<![\d.])(?:"
    r"(?:(?P<factor>\d(?:\.\d{1,9})?) ?(?:\\times|\\cdot|[x×*·]) ?)?"
    r"10\s{0,3}(?:\^|\*\*)?[\s(]{0,3}-\s{0,3}(?P<power>\d\d?)"
    r"|(?P<literal>\d(?:\.\d{1,9})?e-\d\d?|0\.\d{1,20})"
    r")(?!\d|\.\d)(?P<percent> ?\\?%)?"
)
_OF_ERROR = re.compile(r"\berrors?\b|toleran|误差|誤差")
_OF_CLOSENESS = re.compile(
    r"within|precis|accura|differ|deviat|\beps(?:ilon)?\b|off by|±|\+/-|\\pm|精度|精确"
)
_OF_ANSWER = re.compile(
    r"to within|toleran|answer|output|print|result|return|accept|correct|precis|accura|答案|输出|精度"
)
_COUNTS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_PLACES = re.compile(
    r"(?P<loosely>(?:at least|accurate(?: up)? to|correct(?: up)? to|(?:precision|accuracy) of) )?"
    rf"\b(?P<count>\d\d?|{'|'.join(_COUNTS)}) "
    r"(?:decimals\b|decimal (?:place|digit)|(?:digits?|places?) after the (?:decimal|point))"
)
_FIELD_GAP = re.compile(r"([^\w.+-]+)")
_NUMBER = re.compile(r"[+-]?(?:\d{1,400}(?:\.\d{0,400})?|\.\d{1,400})(?:[eE][+-]?\d{1,3})?")
_PLACES_OF_A_REAL = range(6, 18)
FLOAT_NOISE = Decimal("1e-9")


@dataclass(frozen=True)
class Tolerance:
    """A number passes if it is within either the absolute or the relative tolerance."""

    absolute: Decimal = Decimal(0)
    relative: Decimal = Decimal(0)
    places: int | None = None
    """The decimal places that the problem asks for, where it states no error."""


def stated_tolerance(statement: str) -> Tolerance | None:
    """Find the error that a problem allows, or else the number of decimal places that it asks for."""
    text = _MARKUP.sub("", statement.translate(_SUPERSCRIPTS).lower())
    sentences = _SENTENCE_END.split(text)
    for cue, largest in ((_OF_ERROR, Decimal("0.01")), (_OF_CLOSENESS, Decimal("0.001"))):
        for sentence in reversed(sentences):  # The output's description follows the story.
            if not (found := cue.search(sentence)):
                continue
            number = _SMALL_NUMBER.search(sentence, found.end()) or _SMALL_NUMBER.search(sentence)
            # A larger number may belong to the story, unless the sentence speaks of the answer.
            limit = Decimal("0.1") if _OF_ANSWER.search(sentence) else largest
            if number and 0 < _value(number) <= limit:
                return _tolerance_in(sentence, number)
    if places := _PLACES.search(text):
        count = _COUNTS.index(places["count"]) + 1 if places["count"] in _COUNTS else int(places["count"])
        return Tolerance(absolute=_half_a_place(count)) if places["loosely"] else Tolerance(places=count)
    return None


def _half_a_place(places: int) -> Decimal:
    return Decimal("0.5").scaleb(-places)


def _value(number: re.Match[str]) -> Decimal:
    if number["literal"]:
        value = Decimal(number["literal"])
    else:
        value = Decimal(number["factor"] or 1).scaleb(-int(number["power"]))
    return value / 100 if number["percent"] else value


def _tolerance_in(sentence: str, number: re.Match[str]) -> Tolerance:
    error = _value(number)
    is_relative = bool(number["percent"] or re.search("relative|相对|相対", sentence))
    is_absolute = not is_relative or bool(re.search("absolute|绝对|絶対", sentence))
    return Tolerance(error if is_absolute else Decimal(0), error if is_relative else Decimal(0))


def same_output(printed: str, expected: str, tolerance: Tolerance | None) -> bool:
    """Compare outputs line by line, ignoring trailing space and comparing decimals as numbers."""
    printed_lines, expected_lines = printed.strip().splitlines(), expected.strip().splitlines()
    if len(printed_lines) != len(expected_lines):
        return False
    return all(
        _same_line(ours.rstrip(), theirs.rstrip(), tolerance)
        for ours, theirs in zip(printed_lines, expected_lines, strict=True)
    )


def _same_line(printed: str, expected: str, tolerance: Tolerance | None) -> bool:
    if printed == expected:
        return True
    printed_fields, expected_fields = _FIELD_GAP.split(printed), _FIELD_GAP.split(expected)
    if len(printed_fields) != len(expected_fields):
        return False
    return all(
        ours == theirs or _is_close(ours, theirs, tolerance)
        for ours, theirs in zip(printed_fields, expected_fields, strict=True)
    )


def _is_close(printed: str, expected: str, tolerance: Tolerance | None) -> bool:
    if not (_NUMBER.fullmatch(printed) and _NUMBER.fullmatch(expected)):
        return False
    places = len(expected.partition(".")[2])
    if tolerance is None:
        # A short decimal, such as a price or a version, is text. A long one is a rounded real number.
        if places not in _PLACES_OF_A_REAL:
            return False
        tolerance = Tolerance(max(_half_a_place(places), FLOAT_NOISE), Decimal("1e-15"))
    elif tolerance.places is not None:
        if places in (0, tolerance.places):
            return False  # The number of places is part of the answer.
        tolerance = Tolerance(_half_a_place(tolerance.places))
    error = abs(Decimal(printed) - Decimal(expected))
    if _is_integer(expected):
        # A real answer that happens to be whole may be printed as 2.0, but no other integer will do.
        allowed = min(max(tolerance.absolute, tolerance.relative), Decimal("0.1"))
        return not _is_integer(printed) and error <= allowed
    return error <= max(tolerance.absolute, tolerance.relative * abs(Decimal(expected)))


def _is_integer(number: str) -> bool:
    return number.lstrip("+-").isdigit()
