"""Reading a multiple-choice question's options from a cell, and finding them in a prompt."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from offleash.records.columns import is_missing, structured

LETTERS = ascii_uppercase

_LABELLED = re.compile(r"[(\[（]?([A-Za-z]) ?[)\]）.:．、：]\s*(.+)", re.DOTALL)
_LABEL_IN_TEXT = re.compile(r"(?:\A|(?<=[\s,;|]))[(\[（]?([A-Za-z])(?: ?[)\]）．、：]|[.:](?=\s))")
_LABEL_BEFORE = re.compile(r"(?<![A-Za-z0-9])([A-Za-z]|\d{1,2}) ?[)\]）.:．、：][\s$*\\}]*\Z")
_LONGEST_LABEL = 12


@dataclass(frozen=True)
class Options:
    """One question's options, which `str` formats as a lettered list."""

    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()
    """The file's own, if it has any."""

    def __str__(self) -> str:
        return "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, self.texts, strict=False))

    def labels_in(self, prompt: str) -> list[str] | None:
        """Return each option's label in a prompt that lists them all, in any order."""
        prompt = " ".join(prompt.split())
        labels: list[str] = []
        for text in self.texts:
            label = _label_of(" ".join(text.split()), prompt, labels)
            if label is None:
                return None
            labels.append(label)
        return labels


def option_text(value: Any) -> str:
    """Return a value as text, without the `.0` that pandas gives whole numbers."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def read_options(value: Any) -> Options | None:
    """Return the options in a list, a mapping or text, or None if the cell holds something else."""
    value = structured(value)
    if isinstance(value, str):
        return options_of(_split(value))
    if isinstance(value, Mapping):
        if isinstance(value.get("text"), list):
            return options_of(value["text"], value.get("label") or ())
        named = all(re.fullmatch(r"\(?(?:[A-Za-z]|\d{1,2})\)?", str(key)) for key in value)
        keys = sorted(value, key=lambda key: (len(str(key)), str(key)))
        return options_of([value[key] for key in keys], keys) if named else None
    if not isinstance(value, list | tuple):
        return None
    if all(isinstance(each, Mapping) and "text" in each for each in value):
        return options_of([each["text"] for each in value], [each.get("label", "") for each in value])
    if all(isinstance(each, Mapping) for each in value):  # NeMo Gym has one in each, perhaps beside nulls.
        pairs = [pair for each in value for pair in each.items() if pair[1] is not None]
        return read_options(dict(pairs)) if len(dict(pairs)) == len(pairs) <= len(value) else None
    return options_of(value)


def options_of(values: Sequence[Any], labels: Sequence[Any] = ()) -> Options | None:
    """Return the values as options, without the blank ones at the end or the letters that they start with."""
    if any(isinstance(value, list | Mapping) for value in values):
        return None
    texts = ["" if is_missing(value) else option_text(value) for value in values]
    while texts and not texts[-1]:
        texts.pop()
    if not 2 <= len(texts) <= len(LETTERS):
        return None
    parts = [part for text in texts if (part := _LABELLED.fullmatch(text))]
    if "".join(part[1].upper() for part in parts) == LETTERS[: len(texts)]:
        texts = [part[2] for part in parts]
    return Options(tuple(texts), tuple(str(label).strip("() ") for label in labels[: len(texts)]))


def _split(text: str) -> list[str]:
    """Split text at the labels A, B, C and so on, or else at the plainest separator that it has."""
    text = text.strip()
    labels: list[re.Match[str]] = []
    for label in _LABEL_IN_TEXT.finditer(text):
        same_case = not labels or label[1].isupper() == labels[0][1].isupper()
        if same_case and label[1].upper() == LETTERS[len(labels) : len(labels) + 1]:
            labels.append(label)
    if len(labels) > 1 and labels[0].start() == 0:
        ends = [*(label.start() for label in labels[1:]), len(text)]
        return [text[label.end() : end].strip(" \t\r\n,;|") for label, end in zip(labels, ends, strict=True)]
    for separator in ("\n", "|", ";", ", "):
        if separator in text:
            return [part for part in text.split(separator) if part.strip()]
    return [text]


def _label_of(text: str, prompt: str, taken: Sequence[str]) -> str | None:
    """Return the label before the text's last whole mention, since worked examples may come first."""
    found = None
    end = len(prompt)
    while text and (start := prompt.rfind(text, 0, end)) >= 0:
        end = start + len(text) - 1
        after = prompt[start + len(text) : start + len(text) + _LONGEST_LABEL]
        label = _LABEL_BEFORE.search(prompt, max(0, start - _LONGEST_LABEL), start)
        if not label or label[1].upper() in taken or re.match(r"\w|[.,/]\d", after):
            continue
        # "red" also starts "red wine", so a mention that the next label follows is more reliable.
        if not after or _LABEL_IN_TEXT.match(after.lstrip(" ,;|")):
            return label[1].upper()
        found = label[1].upper()
    return found
