"""Finding the options in a multiple-choice file, and working out how its golds name one."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from offleash.data.formats.tables import Row
from offleash.data.layouts.known import DISTRACTOR_COLUMN, OPTION_COLUMN, OPTION_NAMES
from offleash.data.layouts.options import LETTERS, Options, option_text, options_of, read_options
from offleash.errors import OffleashError
from offleash.records.columns import Columns, cell, is_empty, plain_name, structured
from offleash.records.seeds import digest

Naming = Callable[[Any, Options], int | None]
"""One way for a gold to name an option. It returns the option's position, or None."""

_LETTER = re.compile(r"(?:(?i:option|choice) )?[(\[]?([A-Za-z])(?:[)\].:]+\s*(.*))?", re.DOTALL)
_SEVERAL_LETTERS = re.compile(r"[A-Z](?:[ ,;、]*[A-Z])+")


def by_label(gold: Any, options: Options) -> int | None:
    text = option_text(gold)
    for position, label in enumerate(options.labels):
        if label and plain_name(label) == plain_name(text):
            return position
    letter = _LETTER.fullmatch(text)
    if letter is None or (position := LETTERS.index(letter[1].upper())) >= len(options.texts):
        return None
    return position if letter[2] in (None, "", options.texts[position]) else None


def by_text(gold: Any, options: Options) -> int | None:
    text = option_text(gold)
    if text in options.texts:
        return options.texts.index(text)
    plain = [_plain(each) for each in options.texts]
    return plain.index(_plain(text)) if plain.count(_plain(text)) == 1 else None


def _by_index(first: int, gold: Any, options: Options) -> int | None:
    number = re.fullmatch(r"(\d{1,2})(?:\.0+)?", option_text(gold))
    position = int(number[1]) - first if number else -1
    return position if 0 <= position < len(options.texts) else None


_BY_INDEX: tuple[Naming, Naming] = (partial(_by_index, 0), partial(_by_index, 1))
_DESCRIPTIONS = {
    by_label: "a label",
    by_text: "an option's text",
    _BY_INDEX[0]: "a position counted from 0",
    _BY_INDEX[1]: "a position counted from 1",
}


def positions(naming: Naming, gold: Any, options: Options) -> tuple[int, ...]:
    """Return the positions of the options that a gold names, or () if any part of it names no option."""
    if (position := naming(gold, options)) is not None:
        return (position,)
    parts = structured(gold)
    if naming is by_label and isinstance(gold, str) and _SEVERAL_LETTERS.fullmatch(gold):
        parts = re.findall("[A-Z]", gold)
    if not isinstance(parts, list):
        return ()
    found = [position for part in parts if (position := naming(part, options)) is not None]
    return tuple(sorted(set(found))) if len(found) == len(parts) else ()


def choose_naming(rows: Iterable[tuple[Row, Any, Options]], first_index: int | None) -> Naming | None:
    """Return the naming that fits the most golds, or None if none fits any.

    A tie raises an error if it would change some gold and nothing else settles it.
    """
    fits: Counter[Naming] = Counter()
    examples: dict[tuple[Naming, Naming], tuple[Row, Any]] = {}
    golds_are_numbers = golds_are_text = True
    for row, gold, options in rows:
        named = {naming: positions(naming, gold, options) for naming in _DESCRIPTIONS}
        fits.update(naming for naming, found in named.items() if found)
        for naming, found in named.items():
            for other in named:
                if found and found != named[other]:
                    examples.setdefault((naming, other), (row, gold))
        golds_are_numbers &= isinstance(gold, int | float)
        golds_are_text &= isinstance(gold, str) and not row.delimited
    if not fits:
        return None
    best = [naming for naming in _DESCRIPTIONS if fits[naming] == max(fits.values())]
    if by_label in best:
        return by_label
    if by_text in best and golds_are_text:
        return by_text
    # An index is stored as a number. In a spreadsheet, it looks the same as an option whose text is a number.
    if (
        first_index is not None
        and _BY_INDEX[first_index] in best
        and (by_text not in best or golds_are_numbers)
    ):
        return _BY_INDEX[first_index]
    for other in best[1:]:
        if (best[0], other) in examples:
            row, gold = examples[best[0], other]
            raise OffleashError(
                f"{row.origin}: the gold {gold!r} may be {_DESCRIPTIONS[best[0]]} or {_DESCRIPTIONS[other]}, "
                "and the other rows do not tell which. Write each gold as a letter, such as B."
            )
    return best[0]


class OptionColumns:
    """A file's options are in one column, in a column each, or are the gold and its distractors."""

    def __init__(self, columns: Columns, listed: str | None, golds: Sequence[Any]) -> None:
        self._list = next(iter(columns.named([listed] if listed else OPTION_NAMES)), None)
        self._each, self.first_index = ([], None) if self._list else _option_columns(columns, golds)
        self._distractors = []
        if not (self._list or self._each):
            self._distractors = [
                name for name in columns.names if DISTRACTOR_COLUMN.fullmatch(plain_name(name))
            ]
        self.names = [self._list] if self._list else self._each or self._distractors
        self.shuffled = bool(self._distractors)

    def read(self, values: Mapping[str, Any], gold: Any) -> Options | None:
        if self._list:
            return read_options(cell(values, self._list))
        if self._each:
            return options_of([values.get(name) for name in self._each], self._each)
        wrong: list[Any] = []
        for name in self._distractors:
            value = structured(values.get(name)) if plain_name(name).endswith("s") else values.get(name)
            wrong += value if isinstance(value, list) else [value]
        texts = [option_text(each) for each in (gold, *wrong) if not is_empty(each)]
        if gold is None or len(texts) < 3:
            return None
        # The order follows from the texts alone, so it is the same in every run and favours no letter.
        return options_of(sorted(texts, key=lambda text: digest(text, sorted(texts))))


def _option_columns(columns: Columns, golds: Sequence[Any]) -> tuple[list[str], int | None]:
    """Return columns such as A to D or option1 to option4, and the first one's number if it has one."""
    stems: dict[str, dict[str, str]] = {}
    for name in columns.names:
        if match := OPTION_COLUMN.fullmatch(plain_name(name)):
            stems.setdefault(match["stem"], {})[match["label"]] = name
    for stem, found in stems.items():
        count = len(found)
        if count < 2:
            continue
        if set(found) == set(LETTERS[:count].lower()):
            # Columns a and b could equally be the operands of a sum.
            lettered = sum(isinstance(gold, str) and gold.strip("(). ").lower() in found for gold in golds)
            capitals = count > 3 and all(name.isupper() for name in found.values())
            if stem or capitals or lettered > len(golds) / 2:
                return [found[label] for label in sorted(found)], None
        for first in (0, 1):
            labels = [str(number) for number in range(first, first + count)]
            if stem not in ("", "answer", "op") and set(found) == set(labels):
                return [found[label] for label in labels], first
    return [], None


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).strip("$").removesuffix(".")
