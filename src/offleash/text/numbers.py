"""Answers that need no algebra: their notation tidied, and plain numbers read exactly."""

import re
from dataclasses import dataclass
from fractions import Fraction

_TIDYING = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"[−–]", "-"),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\(?:mathrm|text)\{([ei])\}", r" \1"),
        (r"\{,\}|,\\! ?", ","),
        (r"(?<=\d)(?:\\,|[\u00a0\u202f\u2009 ])(?=\d{3}(?![\d/]))", ""),
        (r"\\(?:left|right|displaystyle)(?![a-z])|\\!|\\?\$|[€£°]|\^\{?\\circ\}?", ""),
        (r"(?<!\\)\\[,;: ]|~", " "),
        (r"\\%", "%"),
        (r"^\s*\\(?:textbf|textit|text|mathbf|mathrm|mbox)\{([^{}]*)\}\s*$", r"\1"),
        (r"\s+", " "),
        *(
            (rf"(?<=\d) ?(?:\\text\{{ ?{word}[a-z ]*\}}|{word}\b)", f"e{power}")
            for word, power in (
                ("hundred", 2),
                ("thousand", 3),
                ("million", 6),
                ("billion", 9),
                ("trillion", 12),
            )
        ),
    )
]
# One letter after a number is a variable, and these words change its value.
_UNIT = re.compile(
    r"(?<=[\d}])(?!.*\b(?:hundred|thousand|[mb]illion|trillion|pi|squared|cubed)\b)"
    r"(?: ?\\(?:text|mbox|mathrm)\{[^{}\d]*\}(?:\^\{?\d\}?)?|(?: [A-Za-z]{2,})+)$"
)
_DECIMAL = re.compile(r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d+|(?=\.\d))(?:\.(\d*))?(?:[eE][-+]?\d{1,3})?")
_FRACTION = re.compile(
    r"(?:(\d+) )?(\d+) ?/ ?(\d+)|(?:(\d+) ?)?\\frac ?(?:\{(-?\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))"
)
_SIGNIFICANT_DIGITS = 6


@dataclass(frozen=True)
class Number:
    value: Fraction
    percent: bool = False
    places: int | None = None
    """The digits after the point, for a number written as a decimal."""

    def matches(self, other: "Number") -> bool:
        if self.percent != other.percent:
            with_sign, without = (self, other) if self.percent else (other, self)
            if with_sign.value == 100 * without.value:
                return True
        return self.value == other.value or self._rounds(other) or other._rounds(self)

    def _rounds(self, fraction: "Number") -> bool:
        """Whether this is the fraction written out to six significant digits or more."""
        if not self.places or fraction.places is not None:
            return False
        precise = abs(self.value) * 10**self.places >= 10 ** (_SIGNIFICANT_DIGITS - 1)
        return precise and round(fraction.value, self.places) == self.value


def tidy(answer: str) -> str:
    """The answer without spacing commands, currency and degree signs."""
    for pattern, replacement in _TIDYING:
        answer = pattern.sub(replacement, answer)
    return answer.strip().removesuffix(".").strip()


def read_number(tidied: str) -> Number | None:
    """The number in `1,250.00`, `-3/4`, `1\\frac{1}{2}`, `40%` or `18 apples`, else None."""
    text = _UNIT.sub("", tidied)
    percent = text.endswith("%")
    sign = -1 if text.startswith("-") else 1
    text = re.sub(r"^[-+] ?| ?%$", "", text)
    if decimal := _DECIMAL.fullmatch(text):
        return Number(sign * Fraction(text.replace(",", "")), percent, len(decimal[1] or ""))
    if fraction := _FRACTION.fullmatch(text):
        *whole, top, bottom = (int(part) for part in fraction.groups() if part)
        if bottom:
            return Number(sign * (sum(whole) + Fraction(top, bottom)), percent)
    return None
