"""Parsing plain numbers and comparing them exactly, without algebra."""

import re
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

from offleash.answers.units import split_unit, units_agree

_DECIMAL = re.compile(
    r"(?P<digits>(?:[1-9]\d{0,2}(?:,\d{3})+|\d+|(?=\.\d))(?:\.(?P<places>\d*))?)"
    r"(?:[eE](?P<e>[-+]?\d{1,3})| ?(?:\\times|\\cdot|[x*]) ?10 ?\^ ?[{(]? ?(?P<power>[-+]?\d{1,3}) ?[})]?)?"
)
_POWER_OF_TEN = re.compile(r"10 ?\^ ?(\{ ?-?\d{1,3} ?\}|\(-?\d{1,3}\)|-?\d{1,3})")
# With a leading zero, 03/06 is a date.
_FRACTION = re.compile(
    r"(?:(\d+) )?(?!0\d)(\d+) ?/ ?(?!0\d)(\d+)|(?:(\d+) ?)?\\frac ?(?:\{(-?\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))"
)
_ONES = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SPELLED_VALUES = {
    **{word: value for value, word in enumerate(_ONES.split())},
    **{word: 10 * value for value, word in enumerate(_TENS.split(), 2)},
}
SPELLED = re.compile(
    rf"\b(?:({_TENS.replace(' ', '|')})[- ])?({'|'.join(_SPELLED_VALUES)})\b", re.IGNORECASE | re.ASCII
)
_SIGNIFICANT_DIGITS, _LONG_DECIMAL_PLACES, _DIGITS_OF_A_FLOAT = 6, 5, 15
_LONGEST_NUMBER = 1000


@dataclass(frozen=True)
class Number:
    """An exact value, with the precision, percent sign and unit that it was written with."""

    value: Fraction
    percent: bool = False
    places: int | None = None
    """How many decimal places were written, or None for a fraction."""
    unit: str = ""

    def matches(self, other: "Number") -> bool:
        if not units_agree(self.unit, other.unit):
            return False
        if self.percent != other.percent:
            with_sign, without = (self, other) if self.percent else (other, self)
            if with_sign.value == 100 * without.value:
                return True
        return self.value == other.value or self._is_rounding_of(other) or other._is_rounding_of(self)

    def _is_rounding_of(self, other: "Number") -> bool:
        """Return whether this is the other number, rounded to enough digits to be unambiguous."""
        if self.places is None or self.places <= 0:
            return False
        digits = len(str(int(abs(self.value) * 10**self.places)))
        if digits > _DIGITS_OF_A_FLOAT and self.places >= _LONG_DECIMAL_PLACES:
            # The last digits of 0.30000000000000004 are a float's rounding error.
            return abs(self.value - other.value) <= abs(self.value) * Fraction(10) ** (1 - _DIGITS_OF_A_FLOAT)
        is_long = other.places is None or self.places >= _LONG_DECIMAL_PLACES
        return is_long and digits >= _SIGNIFICANT_DIGITS and round(other.value, self.places) == self.value


def spelled_value(spelled: re.Match[str]) -> str:
    return str(sum(_SPELLED_VALUES[word.lower()] for word in spelled.groups() if word))


@lru_cache(maxsize=4096)
def read_number(tidied: str) -> Number | None:
    """Read `1,250.00`, `-3/4`, `1\\frac{1}{2}`, `3 \\times 10^8`, `40%` or `18 apples`, or else return None."""
    if len(tidied) > _LONGEST_NUMBER:
        return None
    if tidied.isdecimal():
        return Number(Fraction(int(tidied)), places=0)
    text, unit = split_unit(tidied)
    percent = text.endswith("%")
    sign = -1 if text.startswith("-") else 1
    text = re.sub(r"^[-+] ?| ?%$", "", text)
    if decimal := _DECIMAL.fullmatch(text):
        power = int(decimal["e"] or decimal["power"] or 0)
        value = Fraction(decimal["digits"].replace(",", "")) * Fraction(10) ** power
        return Number(sign * value, percent, len(decimal["places"] or "") - power, unit)
    if power_of_ten := _POWER_OF_TEN.fullmatch(text):
        return Number(sign * Fraction(10) ** int(power_of_ten[1].strip("{}() ")), percent, None, unit)
    if fraction := _FRACTION.fullmatch(text):
        *whole, top, bottom = (int(part) for part in fraction.groups() if part)
        if bottom:
            return Number(sign * (sum(whole) + Fraction(top, bottom)), percent, None, unit)
    return None
