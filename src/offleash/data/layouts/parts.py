"""Adding the columns that belong with a question to its prompt, unless it already has them."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from offleash.data.formats.tables import Row
from offleash.data.layouts import known
from offleash.errors import OffleashError
from offleash.records.columns import Columns, is_empty, plain_name, structured
from offleash.records.messages import as_messages
from offleash.records.problem import Message, Prompt, prompt_text


class PromptParts:
    """The extra columns of a prompt, such as a system message, a history or a passage."""

    def __init__(self, columns: Columns, taken: Collection[str]) -> None:
        """The `taken` columns have another use, and are passed over."""

        def free(names: Sequence[str]) -> list[str]:
            return [name for name in columns.named(names) if name not in taken]

        self._system, self._history = free(known.SYSTEM_NAMES), free(known.HISTORY_NAMES)
        self._before, self._after = free(known.BEFORE_NAMES), free(known.AFTER_NAMES)
        self._code = free(known.STARTER_CODE_NAMES)
        self.media = free([name for name in columns.names if known.MEDIA_COLUMN.fullmatch(plain_name(name))])
        self.names = [*self._system, *self._history, *self._before, *self._after, *self._code]

    def check(self, row: Row) -> None:
        """Refuse a row with a part that cannot be put into a prompt."""
        for name in self.media:
            if row.values.get(name) is not False and not is_empty(row.values.get(name)):
                raise OffleashError(
                    f"{row.origin} has images, audio or video in `{name}`, and Offleash gives a model only text. "
                    "Remove the rows that have them or, if the prompts stand alone, that column."
                )

    def added_to(self, prompt: Prompt, row: Row) -> Prompt:
        """Return the prompt with those of the row's parts that it does not already contain."""
        if not self.names:
            return prompt
        shown = _single_spaced(prompt_text(prompt))

        def missing(names: Sequence[str]) -> list[str]:
            nonlocal shown
            texts = []
            for name in names:
                text = _text(row.values.get(name))
                reworded = plain_name(name) in known.RIVAL_NAMES and _contains(
                    _single_spaced(text), _single_spaced(prompt_text(prompt))
                )
                if text and not reworded and not _contains(shown, _single_spaced(text)):
                    texts.append(text)
                    shown = f"{shown} {_single_spaced(text)}"
            return texts

        earlier: list[Message] = []
        transcripts = []
        for name in self._history:
            turns = _history(row.values.get(name), row.origin)
            if turns is None:
                transcripts.append(name)
            elif not earlier and not all(_contains(shown, _single_spaced(turn["content"])) for turn in turns):
                earlier = turns
        before = missing([*transcripts, *self._before])
        after = missing(self._after) + [_fenced(code) for code in missing(self._code)]
        system = missing(self._system)
        whole = around_question(prompt, before, after)
        if not (system or earlier):
            return whole
        messages = [*earlier, *([{"role": "user", "content": whole}] if isinstance(whole, str) else whole)]
        system += [message["content"] for message in messages if message["role"] == "system"]
        turns = [message for message in messages if message["role"] != "system"]
        return [{"role": "system", "content": "\n\n".join(system)}, *turns] if system else turns


def around_question(prompt: Prompt, before: Sequence[str], after: Sequence[str]) -> Prompt:
    """Return the prompt with paragraphs before and after its text, or its last user message."""
    if not (before or after):
        return prompt
    if isinstance(prompt, str):
        return "\n\n".join((*before, prompt.strip(), *after))
    for index in reversed(range(len(prompt))):
        if prompt[index]["role"] == "user":
            question = {**prompt[index], "content": around_question(prompt[index]["content"], before, after)}
            return [*prompt[:index], question, *prompt[index + 1 :]]
    return [*prompt, {"role": "user", "content": "\n\n".join((*before, *after))}]


def _history(value: Any, origin: str) -> list[Message] | None:
    """Return earlier turns, from messages or from pairs of a question and its reply. Other values give None."""
    if is_empty(value):
        return []
    pairs = structured(value)
    if isinstance(pairs, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        return [
            {"role": role, "content": str(text or "")}
            for pair in pairs
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    return as_messages(value, origin)


def _text(value: Any) -> str:
    """Return a part as the model should read it. A bare number is an id or a setting, so it gives ""."""
    if (
        is_empty(value)
        or isinstance(value, int | float)
        or (isinstance(value, str) and value.strip().isdecimal())
    ):
        return ""
    held = structured(value)
    if isinstance(held, list) and all(isinstance(each, str) for each in held):
        return "\n\n".join(held)
    if isinstance(held, list) and all(isinstance(each, list) for each in held):
        return "\n".join(" | ".join(map(str, cells)) for cells in held)
    if isinstance(held, list | Mapping):
        return json.dumps(held, ensure_ascii=False, default=str)
    return str(value).strip("\r\n").rstrip()


def _fenced(code: str) -> str:
    return code if "```" in code else f"Start from this code:\n```python\n{code}\n```"


def _single_spaced(text: str) -> str:
    return " ".join(text.split())


def _contains(text: str, part: str) -> bool:
    """Return whether the text contains the part, other than inside a longer word."""
    start = text.find(part)
    while start >= 0:
        edges = (
            text[start - 1 : start] + part[:1],
            part[-1:] + text[start + len(part) : start + len(part) + 1],
        )
        if not any(len(edge) == 2 and edge.isascii() and edge.isalnum() for edge in edges):
            return True
        start = text.find(part, start + len(part))
    return False
