"""Filling in prompt templates."""

import re
from collections.abc import Mapping
from typing import Any

from offleash.records.columns import Columns, cell
from offleash.records.messages import as_text

_FIELD = re.compile(r"(?<!\{)\{([^{}]+)\}(?!\})")


def names_in(template: str | None) -> list[str]:
    return _FIELD.findall(template or "")


class Template:
    """Text with column names in braces."""

    def __init__(self, text: str, columns: Columns) -> None:
        self._text = text
        self.fields = {name: column for name in names_in(text) if (column := columns.find([[name]]))}

    def fill(self, values: Mapping[str, Any]) -> str:
        """Braces around anything but a column's name stay as they are."""

        def value_of(field: re.Match[str]) -> str:
            if field[1] not in self.fields:
                return field[0]
            return as_text(cell(values, self.fields[field[1]])) or ""

        return _FIELD.sub(value_of, self._text)
