"""Splitting an answer into its items, and deciding whether their order counts."""

import re
from string import ascii_letters
from typing import NamedTuple

_BRACKET_OR_SEPARATOR = re.compile(
    r"(?P<opening>[(\[{])|(?P<closing>[)\]}])"
    r"|(?:, ?)?(?:\\text\{ ?(?:and|or) ?\}|\b(?:and|or)\b)|(?P<thousands>(?<=\d),(?=\d{3}(?!\d)))|[,;]"
)
_BRACKETED = re.compile(r"\\?([(\[{])(.*?)\\?([)\]}])")
_NAME = re.compile(r"(\\?[A-Za-z]+)(?:_\{?\w+\}?)? ?=")
_NUMBER = r"-?\d+(?:[./]\d+)?"
_ROW_OF_NUMBERS = re.compile(rf"{_NUMBER}(?:(?:,? and |, ?| ){_NUMBER})*")
_ASKS_FOR_ORDER = re.compile(
    r"""\b(?:
        sort | (?:re)?arrange | rank | reverse | backward | rotate | (?:a|de)scending | alphabetical | respectively
      | (?<!any[ ])(?<!particular[ ]) order(?:ed)? (?![ ](?:to|for|of|does[ ]?n|pair|trip))
      | (?:\w+e|lea|mo)st[ ](?:to|first) | (?:next|first)[ ]\w+[ ](?:terms|numbers)
    )(?:e?d|s|ly|ing)?\b | 排序 | 顺序 | 排列 | 从[小大]到 | 分别""",
    re.IGNORECASE | re.VERBOSE,
)
_ASKS_FOR_SET = re.compile(
    r"\b(?:all|any order|solve|solutions?|roots?|zeroe?s|\w*values?|possible|set|factors|divisors|primes|points"
    r"|\w*intercepts|satisf\w+|such that|every|lengths|sides|angles|which"
    r"|(?:what|two|three) (?:\w+ )?(?:numbers|integers))\b|[=解根值]|所有",
    re.IGNORECASE,
)


class Items(NamedTuple):
    items: list[str]
    brackets: str = ""
    """The pair around them, such as `(]`."""

    @property
    def names(self) -> list[str]:
        """Return the variable that each item assigns, as in `x = 4, y = 9`, or nothing if one assigns none."""
        names = [name[1] for name in map(_NAME.match, self.items) if name]
        return names if len(names) == len(self.items) else []

    def as_tuple(self) -> list[str]:
        """Return the items in the order of a tuple, which for `y = 9, x = 4` is that of the alphabet."""
        return (
            sorted(self.items)
            if len(set(self.names)) > 1 and "".join(sorted(self.names)) in ascii_letters
            else self.items
        )


def is_list(tidied: str) -> bool:
    """Return whether a comma, an "and" or an "or" stands outside all brackets."""
    return len(_split(tidied)) > 1


def items_in(tidied: str) -> Items:
    """Return the items of a list, a tuple, an array or a set. Any other answer is its own only item."""
    names, equals, values = tidied.partition("=")
    if equals and (named := items_in(names.strip())).brackets and "=" not in values:  # (x, y) = (4, 9)
        given = items_in(values.strip()).items
        if len(given) == len(named.items):
            return Items(list(map("{} = {}".format, named.items, given)))
    whole = _BRACKETED.fullmatch(tidied)
    # In brackets and with no space after any comma, (3,100) is a pair.
    if whole and len(items := _split(whole[2], has_thousands=", " in tidied)) > 1:
        return Items(items, whole[1] + whole[3])
    return Items(_split(tidied) or [tidied])


def asks_for_order(question: str) -> bool:
    return _ASKS_FOR_ORDER.search(question) is not None


def order_counts(gold: Items, answer: Items, question: str) -> bool:
    """Order counts unless the gold is a set, or the question asks for one, as it does for an equation's roots."""
    if gold.brackets == "{}" or (gold.names and answer.names):
        return False
    if gold.brackets or answer.brackets not in ("", "{}") or len({*gold.names, *answer.names}) > 1:
        return True
    # A question that lists the gold's own items can only be asking for their order.
    listed = (sorted(re.findall(_NUMBER, row)) for row in _ROW_OF_NUMBERS.findall(question))
    if asks_for_order(question) or sorted(gold.items) in listed:
        return True
    return bool(question and not _ASKS_FOR_SET.search(question))


def _split(text: str, has_thousands: bool = True) -> list[str]:
    """Split at the separators outside all brackets. Return nothing if a bracket closes that never opened."""
    items, start, depth = [], 0, 0
    for token in _BRACKET_OR_SEPARATOR.finditer(text):
        depth += bool(token["opening"]) - bool(token["closing"])
        if depth < 0:
            return []
        if not (depth or token["closing"] or (token["thousands"] and has_thousands)):
            items.append(text[start : token.start()].strip())
            start = token.end()
    return [*items, text[start:].strip()]
