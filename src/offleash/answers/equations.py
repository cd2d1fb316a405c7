"""Reducing an equation to its value: 3 for `x = 3`, 12 for `7 + 5 = 12`, and none for `2x = 6`."""

import re

from offleash.answers.lists import is_list
from offleash.answers.notation import tidy, without_spaces
from offleash.answers.units import split_unit

_APPROXIMATELY = (r"\approx", r"\simeq")
_EQUALS = re.compile(r"(=|\\approx|\\simeq|\\equiv)")
_MODULUS = re.compile(r"\\pmod\{(.+)\}$")
_INEQUALITY = re.compile(r"[<>]|\\(?:leq|geq|neq|notin)(?![a-z])")
_NEXT_STEP = re.compile(
    r"\\(?:Rightarrow|Longrightarrow|rightarrow|implies|iff|therefore)(?![a-z])|[⇒→⟹∴]|=>|->"
)
# The letters in these matches are not variables.
_LABELS = re.compile(
    r"""
      \\text\{[^{}]*\} | _\{[^{}]*\} | _\w | \\[A-Za-z]+ | [A-Za-z]{3,}    # words, subscripts and commands
    | (?<=[\d)%]) [ ]?[xX][ ]? (?=[\d(.])                                  # an x that means times
    | /[ ]?[msh]\b | (?<=\d) [ ]? (?:[kcm]?[mgl]|ft|oz|lb|hr|in|of)\b      # units
    """,
    re.VERBOSE,
)
_ASKED_VARIABLE = re.compile(r"(?:[Ss]olve for|[Ff]ind|value of|[Ww]hat is) \$?([a-z])\$?[.?]\$?\s*$")
_CALL = re.compile(r"(?:[A-Za-z]|\\[A-Za-z]+)(?:\^\{-1\}|'+|_\{?\w+\}?)?\([^()]*\)")


def split_modulus(tidied: str) -> tuple[str, str]:
    """Split `n \\equiv 2 \\pmod{5}` into `n = 2` and `5`. A formula without a modulus is left as it is."""
    modulus = _MODULUS.search(tidied)
    return (
        (tidied[: modulus.start()].replace("\\equiv", "=").strip(), modulus[1]) if modulus else (tidied, "")
    )


def solved_value(formula: str, question: str = "", exact: bool = False) -> str:
    """Return the right side of a solved equation, and any other formula as it is.

    With `exact`, `\\sqrt{2} \\approx 1.41` gives the root and not the decimal.
    """
    if formula.isascii() and not _EQUALS.search(formula):
        return formula
    equation = split_modulus(_last_step(tidy(formula)))[0]
    parts = [part.strip() for part in _EQUALS.split(equation)]
    if len(parts) == 1 or _INEQUALITY.search(equation) or is_list(equation):
        return formula
    if exact and parts[-2] in _APPROXIMATELY and re.search(r"\d|\\pi", parts[-3]) and not _is_name(parts[-3]):
        parts = parts[:-2]
    *earlier, value = parts[::2]
    if earlier and re.fullmatch("[A-Za-z]", value) and _unknowns(value) and not _unknowns(earlier[-1]):
        return earlier[-1]  # The equation is reversed, as in 20 = x.
    if not earlier or any(_is_evaluated(side, value, question) for side in earlier):
        return value or formula
    return formula


def _last_step(tidied: str) -> str:
    if "matrix" not in tidied and "{array}" not in tidied and "{cases}" not in tidied:
        rows = [row for row in tidied.replace("&", "").split("\\\\") if row.strip()]
        tidied = rows[-1] if rows else ""
    return _NEXT_STEP.split(tidied)[-1].strip(" .,")


def _is_name(side: str) -> bool:
    """Return whether the side names a quantity, as `x_1`, `f(3)`, `\\text{Total}` and `a + b` do."""
    return not re.search(r"\d", _LABELS.sub("", _CALL.sub("", side)))


def _unknowns(side: str) -> set[str]:
    return set(re.findall("[A-Za-z]", _LABELS.sub("", side))) - {"e", "i"}


def _leaves_unsolved(side: str, question: str) -> bool:
    """Return whether the side still applies an operation to the variable that the question asks for."""
    asked = _ASKED_VARIABLE.search(question[-200:])
    return bool(asked and asked[1] in _unknowns(side) and re.search(r"[-+|]|\\(?!text)[a-z]", side))


def _is_evaluated(side: str, value: str, question: str) -> bool:
    """Return whether the value is the result of this side, so that no equation is left to solve."""
    if _unknowns(side) == _unknowns(split_unit(value)[0]):
        return True
    if _leaves_unsolved(side, question):
        return False
    if _is_name(side) and not (value == "0" and re.search("[-+]", side)):
        return True
    # The question may ask for this very expression, as in "Find 2x + y".
    asked = re.escape(without_spaces(side))
    return bool(re.search(rf"{asked}(?![-+=\d^])", without_spaces(tidy(question[-2000:]))))
