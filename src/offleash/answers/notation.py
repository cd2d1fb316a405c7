"""Normalising an answer's notation: Unicode becomes LaTeX, and mere formatting is removed."""

import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache

SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12, "万": 4, "亿": 8}

_PUNCTUATION = {
    # These are the full-width forms of ASCII.
    **{code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)},
    **dict.fromkeys((0xA0, *range(0x2000, 0x200B), 0x202F, 0x205F, 0x3000), " "),
    **dict.fromkeys(map(ord, "，、"), ", "),
}
_SYMBOLS = str.maketrans(
    {
        "−": "-",
        "–": "-",
        "×": r" \times ",
        "·": r" \cdot ",
        "⋅": r" \cdot ",
        "÷": r" \div ",
        "⁄": "/",
        "±": r" \pm ",
        "≈": r" \approx ",
        "≡": r" \equiv ",
        "′": "'",
        "″": "''",
        "ᵀ": "^T",
        "≠": r" \neq ",
        "≤": r" \leq ",
        "⩽": r" \leq ",
        "≥": r" \geq ",
        "⩾": r" \geq ",
        "∈": r" \in ",
        "∪": r" \cup ",
        "∩": r" \cap ",
        "∞": r"\infty ",
        "∅": r"\emptyset ",
        "℃": "°C",
        "℉": "°F",
    }
    | {letter: f"\\{unicodedata.name(letter).split()[-1].lower()} " for letter in "παβγθμρσφω"}
    | {"λ": r"\lambda "}
)
_ROOTS = {"√": r"\sqrt", "∛": r"\sqrt[3]", "∜": r"\sqrt[4]"}

_Replacement = str | Callable[[re.Match[str]], str]


def rewriter(*rules: tuple[str, _Replacement]) -> Callable[[str], str]:
    """Return a function that replaces the matches of each pattern in turn."""
    compiled = [(re.compile(pattern), replacement) for pattern, replacement in rules]

    def rewrite(text: str) -> str:
        for pattern, replacement in compiled:
            text = pattern.sub(replacement, text)
        return text

    return rewrite


def _as_ascii(found: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", found[0])


def _root(found: re.Match[str]) -> str:
    return _ROOTS[found[1]] + (f"{{{found[2] or found[3]}}}" if found[2] or found[3] else "")


def _modulus(found: re.Match[str]) -> str:
    return rf" \pmod{{{found[2] or found[3]}}}"


def _repeating_decimal(found: re.Match[str]) -> str:
    whole, fixed, *periods = found.groups("")
    period = re.sub(r"\D", "", "".join(periods))
    value = Fraction(int(whole + fixed + period) - int(whole + fixed or 0), 10 ** len(fixed))
    value /= 10 ** len(period) - 1
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


_without_unicode = rewriter(
    ("[⁰¹²³⁴-⁻ⁿ]+", lambda found: f"^{{{_as_ascii(found)}}}"),
    ("(?:\\d\u0305){1,30}", lambda found: rf"\overline{{{found[0][::2]}}}"),
    ("[₀-₉]+", lambda found: f"_{{{_as_ascii(found)}}}"),
    ("[¼-¾⅐-⅞]", lambda found: r"\frac{{{}}}{{{}}}".format(*_as_ascii(found).split("⁄"))),
    (r"([√∛∜]) ?(?:\(((?:[^()]|\([^()]{0,99}\)){1,99})\)|(\d+(?:\.\d+)?|[A-Za-zπ]))?", _root),
)
# This writes the words that are part of a number, as in "negative 3" and "3 and a half", in symbols.
in_figures = rewriter(
    (r"(?:\bnegative |(?<=\bis )minus |^minus |负)(?=\d)", "-"),
    (r"(?<=\d) and a half\b", " 1/2"),
    (r"(?<![\d.])(\d{1,30})分之(\d{1,30})", r"\2/\1"),
    (r"(?<=\d\.)(\d) (?:repeating|recurring)\b", r"\\overline{\1}"),
)
_MODULUS = re.compile(
    r"(\( ?)?(?:\\[pb]?mod|\bmod(?:ulo)?)(?![a-z]) *(?:\{((?:[^{}]|\{\w+\})+)\}|([\w^]+))(?(1) ?\))"
)
_FONT = r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|math(?:bf|rm|it|sf)|mbox|operatorname(?= ?\{[a-z]+\}$))"
_AMOUNT = r"((?:^|=|\\approx) ?-?[\d.,]++(?: *\\times +10\^\{?-?\d+\}?)?) *"
_tidied = rewriter(
    (r"\s+", " "),
    (r"^(?!.*(?:matrix|array|cases|align)).*", lambda whole: re.sub(r"\\\\(?=[a-z]{2})", r"\\", whole[0])),
    (r"\\(?:begin|end)\{(?:align|aligned|equation|gather|split)\*?\}", ""),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\(?:mathrm|text)\{([ei])\}", r" \1"),
    (r"(?:\$|\\\)) ?([,;]) ?(?:\$|\\\()", r"\1 "),
    (r" ?\{, ?\}|,\\! ?", ","),
    (r"(?<=\d)(?:\\,| )(?=\d{3}(?![\d/]))", ""),
    (r"\\(?:left|right|displaystyle|[bB]igg?[lr]?)(?![a-z])|(?<!\\)\\[!()\[\]]|\\?\$|[€£¥₹]", ""),
    (r"°|\^ ?\\circ|\^\{\\circ\}|\\degree", " "),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
    # A bold number is still a number, whereas bold words are text.
    (r"\\(?:mathbf|textbf|boldsymbol|bm|underline|boxed) ?\{([^{}A-Za-z]*|\\frac\{\d+\}\{\d+\})\}", r"\1"),
    (rf"{_FONT} ?\{{", r"\\text{"),
    (r"^ ?\\text\{([^{}]*)\}[ .]*$", r"\1"),
    (r"\\%|\\text\{ ?\\?(?:%|percent) ?\}|(?<=\d) ?(?:per ?cent(?:age)?|pct)\b(?! points)", "%"),
    (r"<=|\\le(?:qslant)?(?![a-z])", r"\\leq "),
    (r">=|\\ge(?:qslant)?(?![a-z])", r"\\geq "),
    (r"(?<=[A-Za-z )}])!=|=/=|\\ne(?![a-z])|\\not ?=", r"\\neq "),
    (r"\\text\{([ (]*mod\b[^{}]*)\}", r" \1"),
    (_MODULUS.pattern, _modulus),
    (r"\^ ?(?:\\prime|\{(?: ?\\prime)+ ?\})", lambda primes: "'" * primes[0].count("prime")),
    (r"\^ ?(\{)? ?(?:T|\\top|\\intercal|\\text\{T\})(?(1) ?\})", "^T"),
    (r"\\varnothing", r"\\emptyset"),
    (r"^ ?\\(?:sim|approx)(?![a-z])", ""),
    # These units are written with symbols, which would be read as variables.
    (r"(?<=\d) *\\mu *\\text\{ ?", r" \\text{micro"),
    (rf"{_AMOUNT}\\mu ?([ACFms])[ .]*$", r"\1 \\text{micro\2}"),
    (rf"{_AMOUNT}(?:\\text\{{ ?[kM]\}} ?)?\\Omega[ .]*$", r"\1 \\text{ohm}"),
    (r"\\text\{ ?\\AA ?\}|\\AA(?![A-Za-z])|\\mathring ?\{A\}", r"\\text{angstrom}"),
    (rf"{_AMOUNT}([LMR])_\{{?\\odot\}}?[ .]*$", r"\1 \\text{solar \2}"),
    (r"(?<=\d) \( *(%?)\)$", r"\1"),  # This was "12 ($)" or is "25 (%)".
    (r"\\lt(?![a-z])", "<"),
    (r"\\gt(?![a-z])", ">"),
    (r"\\(?:mid|middle ?\||[lr]?vert)(?![a-z])", "|"),
    (r"(?<=\d) ?: ?(?=\d)", ":"),
    (
        r"(?<![\d.])(\d{0,30})\.(\d{0,30}?) ?(?:\\(?:overline|bar) ?(\{\d{1,30}\}|\d)|(\(\d{1,30}\))"
        r"|(\\dot ?\{?\d\}?(?:\d{0,30}\\dot ?\{?\d\}?)?)|(\d{1,6}?)\6{2,}(?:\.\.\.|…|\\[lc]?dots))",
        _repeating_decimal,
    ),
    (
        rf"(?<=\d) ?(?:\\text\{{ ?({'|'.join(SCALES)})[a-z ]*\}}|({'|'.join(SCALES)})(?![a-z]))",
        lambda found: f"e{SCALES[found[1] or found[2]]}",
    ),
    (r" +", " "),
)


def plain_punctuation(text: str) -> str:
    """Replace no-break spaces and the full-width forms of Chinese text."""
    return text if text.isascii() else text.translate(_PUNCTUATION)


def as_latex(text: str) -> str:
    """Write Unicode mathematics, such as √2, x² and ½, as LaTeX."""
    return text if text.isascii() else _without_unicode(text).translate(_SYMBOLS)


def in_symbols(prose: str) -> str:
    """Rewrite the words that are part of a formula, as in "in base 3" and "(mod 5)", in symbols."""
    return _MODULUS.sub(_modulus, re.sub(r"(?<=\d) (?:in )?base[- ](\d+)", r"_{\1}", prose))


@lru_cache(maxsize=4096)
def tidy(answer: str) -> str:
    """Return the answer without delimiters, fonts, spacing commands, currency and degree signs."""
    if answer.isascii() and answer.isdecimal():
        return answer
    return _tidied(as_latex(plain_punctuation(answer))).strip().rstrip(".,。").strip()


def without_spaces(tidied: str) -> str:
    """Remove every space except those between digits, which distinguish 1 1/2 from 11/2."""
    return re.sub(r"(?<!\d) | (?!\d)", "", tidied)


def unwrapped(latex: str) -> str:
    """Return the text with the content of each `\\text{…}` in place of the command."""
    return " ".join(re.sub(rf"{_FONT}\{{([^{{}}]*)\}}", r" \1 ", latex).split())
