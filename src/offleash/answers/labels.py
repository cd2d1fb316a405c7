"""Finding which labels of a set a text names."""

import re
from collections.abc import Iterable

# Chinese, Japanese and Thai have no spaces between words, so a label there may touch its neighbours.
_LETTER = r"[^\W_\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]"
_BETWEEN_WORDS = re.compile(r"(?<=[^\W_])[\s_-]+(?=[^\W_])")
_STARTS_A_WORD = rf"(?<!{_LETTER})(?<!{_LETTER}[_-])(?<!\d\.)"
_ENDS_A_WORD = rf"(?![_-]?{_LETTER}|\.\d)"
_DENIAL = re.compile(
    r"(?:\b(?:not|no|non|never|neither|nor|nothing|cannot|hardly)|n't|[不非]是?)[ *\"'`]*"
    r"(?:(?:an?|the|as|about|very|really|at all|be|seem|say|think|it's|it|this|is)[ *\"'`]+){0,4}$"
)


def label_key(label: object) -> str:
    """Return what two spellings of a label share: `Tech_Support` and `tech support` are one label."""
    return _BETWEEN_WORDS.sub(" ", _plain(str(label)).strip()).rstrip(".?!。") or str(label).strip()


class LabelSet:
    def __init__(self, labels: Iterable[str]) -> None:
        self.by_key: dict[str, str] = {}
        for label in sorted(set(labels)):
            self.by_key.setdefault(label_key(label), label)
        # The longest comes first, so that `card_arrival` does not also name `card`.
        longest_first = sorted(self.by_key, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(_pattern_of, longest_first)) or "(?!)")

    def only_label_in(self, text: str) -> str | None:
        """Return the label that the text names, unless it also names another, or denies it."""
        text, named = _plain(text), set()
        for match in self._pattern.finditer(text):
            if _DENIAL.search(text[max(0, match.start() - 40) : match.start()]):
                return None
            named.add(label_key(match[0]))
        return self.by_key.get(named.pop()) if len(named) == 1 else None


def _plain(text: str) -> str:
    return text.casefold().replace("\\_", "_").replace("’", "'")


def _pattern_of(key: str) -> str:
    if not re.search(r"\w", key):  # A label such as "-" is punctuation anywhere but alone.
        return rf"\A{re.escape(key)}\Z"
    if key == "no":  # As in "no side effects", it may be an ordinary word.
        return rf"{_STARTS_A_WORD}no{_ENDS_A_WORD}(?! (?!or\b|and\b)\w)"
    words = r"(?:[ \t]{1,3}|[_-]{1,3})".join(map(re.escape, key.split(" ")))
    starts, ends = (bool(re.match(_LETTER, edge)) for edge in (key[0], key[-1]))
    return _STARTS_A_WORD * starts + words + _ENDS_A_WORD * ends
