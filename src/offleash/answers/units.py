"""Telling the unit after a value from a variable, and from words that change the value."""

import re
from string import ascii_lowercase

from offleash.answers.qualifiers import NO_UNIT


def _spellings(table: str) -> dict[str, str]:
    """Map each word to the first of its group. Bars separate the groups."""
    return {word: group.split()[0] for group in table.split("|") for word in group.split()}


_MEASURE_OF = _spellings("""
    mm millimeter millimetre | cm centimeter centimetre | m meter metre | km kilometer kilometre
    | in inch inches | ft foot feet | yd yard | mi mile
    | mg milligram | g gram | kg kilogram | oz ounce | lb pound | ml milliliter millilitre | l liter litre
    | ms millisecond | s sec second | min minute | h hr hour | day | wk week | month | yr year
    | cent | dollar usd | dozen | gal gallon | quart | pint | ton tonne
""")
# An answer may leave out a unit, but not one of these, each of which has an opposite.
_DIRECTION_OF = _spellings("""
    increase rise growth up more higher greater above over
    | decrease drop fall reduction down less fewer lower below under
    | profit gain | loss lost | surplus | deficit | discount | markup | faster | slower | older | younger
    | longer | shorter | earlier early before | later late after | left | right | upward | downward | forward | backward
    | north | south | east | west | northeast | northwest | southeast | southwest
    | clockwise | counterclockwise anticlockwise | bc bce | ad ce
""")
_SYMBOL_OF = _spellings("""
    c celsius centigrade | f fahrenheit | k kelvin | n newton | j joule | w watt | v volt | hz hertz | pa pascal
    | kj kilojoule | kw kilowatt | atm atmosphere | rad radian | square sq squared | cubic cu cubed | person people
""")
_SYNONYMS = _MEASURE_OF | _DIRECTION_OF | _SYMBOL_OF
_COMPOUNDS = {"mph": "mi h", "kph": "km h", "kmh": "km h", "cc": "cubic cm"}
_IDLE = ("left", "more", "fewer", "left over")
_SAYS_NOTHING = {"per", "a", "an", "of", "the", "to", "degree", "unit", "st", "nd", "rd", "th"}
_OTHER_ABBREVIATIONS = "sq cu rpm lbs hrs hz kw kwh kj pa ev mb gb tb am pm bc ad ce up st nd rd th"
_ABBREVIATIONS = {*_MEASURE_OF, *_COMPOUNDS, *_OTHER_ABBREVIATIONS.split()}
_WORD = r"[^\W\d_]+"
_POWER = r"(?: ?\^ ?\{?-?\d\}?)?"
_TEXT = r"\\text\{(?:[\^_](?:\d|\{-?\d\})|[^{}\d])*+\}(?:_\d)?"
_WRITTEN = rf"(?:{_TEXT}|\\frac\{{{_TEXT}{_POWER}\}}\{{{_TEXT}{_POWER}\}}|{_WORD}\.?){_POWER}"
_UNIT = re.compile(
    rf"(?P<gap> ?)(?P<bracket>\()?(?>{_WRITTEN})(?:(?: |[-/'’]| / | ?\\cdot )?(?>{_WRITTEN}))*+\)?"
)
_VALUE_END = re.compile(r"[\d})%]|\\pi(?![a-z])")
_PLAIN_NUMBER = re.compile(r"-?[\d.,]+(?:e-?\d+| ?\\times 10\^\{?-?\d+\}?)?")
_LONGEST_UNIT = 60


def split_unit(tidied: str) -> tuple[str, str]:
    """Split `18 apples`, `14 (marbles)` or `2\\pi \\text{ cm}^2` into the value and the unit's words."""
    for end in _VALUE_END.finditer(tidied, max(0, len(tidied) - _LONGEST_UNIT)):
        if unit := _UNIT.fullmatch(tidied, end.end()):
            value = tidied[: end.end()]
            written = re.sub(r"\\(?:text|cdot|frac)|(?<=\b\w)\.", "", unit[0])
            words = re.findall(r"[^\W\d_]+(?:['’]t)?", written)
            phrase = " ".join(words).lower()
            if words and not NO_UNIT.search(phrase) and _is_unit(value, unit, words[0].lower()):
                # A gold's "(marbles)" only notes what is counted, which a reply may call something else.
                words = [word for word in words if not unit["bracket"] or _meaning(word) in _SYNONYMS]
                powers = [name for power, name in (("2", "square"), ("3", "cubic")) if power in written]
                return value, " ".join(words + powers)
            break
    return tidied, ""


def without_unit(tidied: str, other: str) -> str:
    """Remove the unit, unless its letters are variables of the other formula.

    For example, `1.5 mg` keeps its `mg` when it is compared with `3mg/2`.
    """
    value, _ = split_unit(tidied)
    letters = set(re.findall(r"[^\s\d^{}]", tidied[len(value) :]))
    variables = set(re.sub(r"\\text\{[^{}]*\}|\\[A-Za-z]+", "", split_unit(other)[0]))
    return tidied if letters <= variables and "".join(letters).isalpha() else value


def units_agree(first: str, second: str) -> bool:
    """Return whether one unit says all that the other does, as "red apples" and "apple" do."""
    one, other = _meanings(first), _meanings(second)
    # In "she has 12 left", the word says nothing about what is counted.
    is_idle = any(
        unit in _IDLE and not any(map(is_direction, rest)) for unit, rest in ((first, other), (second, one))
    )
    return one <= other or other <= one or is_idle


def lacks_a_word(gold_unit: str, unit: str) -> bool:
    """Return whether the unit leaves out a direction or a name that the gold has, as in "15% up" and "9 June"."""
    needed = (
        word
        for word in gold_unit.split()
        if is_direction(word)
        or (re.fullmatch(r"[A-Z][a-z]+[a-rt-z]", word) and _meaning(word) not in _SYNONYMS)
    )
    return not _meanings(" ".join(needed)) <= _meanings(unit)


def is_direction(word: str) -> bool:
    return _meaning(word) in _DIRECTION_OF


def measure_of(word: str) -> str | None:
    """Return the short name of a known unit of measure, in whichever spelling."""
    return _MEASURE_OF.get(_meaning(word))


def _meanings(unit: str) -> set[str]:
    words = (part for word in unit.lower().split() for part in _COMPOUNDS.get(word, word).split())
    return {_meaning(word) for word in words if not {word, word.removesuffix("s")} & _SAYS_NOTHING}


def _meaning(word: str) -> str:
    word = word.lower()
    stems = (word, word.removesuffix("s"), re.sub(r"(?<=se)d$", "", word))
    return next(
        (_SYNONYMS[stem] for stem in stems if stem in _SYNONYMS),
        re.sub(r"(?<=..)(?:ies|e?s|[ey])$", "", word),
    )


def _is_unit(value: str, unit: re.Match[str], word: str) -> bool:
    """Return whether the letters after a value are a unit, and not variables such as the ab of 2ab."""
    if unit[0].lstrip(" (").startswith("\\") or not word.isascii():
        return True
    if len(word) == 1 and not re.match(r" \(?\w-\w{3}", unit[0]):
        is_plain = _PLAIN_NUMBER.fullmatch(value) and not re.search(r" [A-Za-z]\b", unit[0][2:])
        is_measure = word in _MEASURE_OF or unit[0].strip() in ("C", "F", "K", "N", "J", "W", "V")
        return bool(is_plain and unit["gap"] and is_measure)
    if word in _ABBREVIATIONS or word.removesuffix("s") in _MEASURE_OF:
        return True
    is_word = len(word) > 2 and re.search("[aeiouy]", word) and word not in ascii_lowercase
    is_phrase = re.match(r" (?:of|on|at) \w{2}| \w-\w{3}", unit[0])
    return bool(unit["gap"] and (is_word or is_phrase or unit["bracket"]))
