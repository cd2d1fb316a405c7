"""Markers are the words with which a model doubts itself. They match in any letter case and spacing."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from pathlib import Path

from offleash.errors import OffleashError
from offleash.overthinking_audit.spans import Span

MOST_MARKERS, LONGEST_MARKER = 1000, 60

# Together these are the pool of Lotfi et al. (arXiv 2606.00206). Telling the two kinds apart is our own choice.
_DOUBT_MARKERS = (
    "wait hmm maybe perhaps actually alternatively uncertain unsure possibly might reconsider rethink backtrack "
    "retry recheck revisit doubt confused"
)
_EVERYDAY_MARKERS = (
    "but however instead though although yet rather unless otherwise nonetheless nevertheless regardless still "
    "anyway or either whether could another different hold wrong mistake error incorrect"
)

# Scripts without spaces have no word boundaries to respect.
_LETTER = r"[^\W\u2e80-\ud7ff]"
_SEPARATOR = re.compile(r"[,;\t]")
_AROUND = " []\"'“”‘’*`"
_BULLET = re.compile(r"^(?:[•◦▪‣·●○]|[-+–—]\s|\(?\d+[.)](?!\d))")


class Markers:
    """Markers are found only as whole words."""

    def __init__(self, words: Iterable[str], everyday: Iterable[str] = ()) -> None:
        """An `everyday` marker also occurs in sound reasoning, so alone it shows no doubt."""
        self.everyday = frozenset(everyday)
        self.words = tuple(dict.fromkeys(map(plain, (*words, *everyday))))

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.words, key=len, reverse=True)
        return re.compile("|".join(map(_pattern_of, longest_first)) or "(?!)")

    def with_published(self, but: Collection[str]) -> "Markers":
        """Return these markers together with the published markers of doubt, except those in `but`."""
        added = (word for word in _DOUBT_MARKERS.split() if word not in but)
        return Markers((*self.words, *added), self.everyday)

    def find(self, text: str) -> Iterator[tuple[str, Span]]:
        return ((plain(found[0]), found.span()) for found in self._pattern.finditer(lowered(text)))


def plain(marker: str) -> str:
    return " ".join(lowered(marker).split())


def lowered(text: str) -> str:
    """Return the text in lower case and with one kind of apostrophe, keeping every character's offset."""
    return text.replace("İ", "i").lower().replace("’", "'")


def _pattern_of(marker: str) -> str:
    """Return the marker's regex.

    Its first letter precedes the lookbehind, so that a search can skip ahead.
    """
    first, rest = re.escape(marker[0]), r"\s+".join(map(re.escape, marker[1:].split(" ")))
    word_start = f"(?<!{_LETTER}.)" if re.fullmatch(_LETTER, marker[0]) else ""
    word_end = f"(?!{_LETTER})" if re.fullmatch(_LETTER, marker[-1]) else ""
    return first + word_start + rest + word_end


PUBLISHED = Markers(_DOUBT_MARKERS.split(), _EVERYDAY_MARKERS.split())


def read_markers(source: str | os.PathLike[str] | Iterable[str] | None) -> Markers:
    """Read markers from a file or a list. If `source` is None, return the published pool."""
    if source is None:
        return PUBLISHED
    name = "the given markers"
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        try:
            source = Path(source).expanduser().read_text(encoding="utf-8-sig").splitlines()
        except UnicodeDecodeError:
            raise OffleashError(f"{name} is not UTF-8 text. Save it again as UTF-8.") from None
        except OSError as error:
            raise OffleashError(
                f"Cannot read {name}: {error.strerror}. Give --markers a text file."
            ) from None
    cells = (cell for line in source for cell in _SEPARATOR.split(str(line).partition("#")[0]))
    stripped = (_BULLET.sub("", cell.strip().strip(_AROUND)).strip(_AROUND) for cell in cells)
    words = dict.fromkeys(plain(word) for word in stripped if any(map(str.isalpha, word)))
    if not 0 < len(words) <= MOST_MARKERS:
        raise OffleashError(
            f"There are {len(words):,} markers in {name}. Give 1 to {MOST_MARKERS:,} words or phrases, one a line."
        )
    if len(longest := max(words, key=len)) > LONGEST_MARKER:
        raise OffleashError(
            f"{longest[:LONGEST_MARKER]!r}… in {name} is too long for a marker. Give one a line, and start a "
            "comment with #."
        )
    return Markers(words)
