"""Reading a cell as a prompt or a reply, whether it holds text or chat messages."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from offleash.errors import OffleashError
from offleash.records.columns import is_blank, is_missing, structured
from offleash.records.problem import Message, Prompt, Schema
from offleash.records.tool_use import as_declared, calls_of_message, written_calls

_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function"), "tool"),
}
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_WHAT_IS_SAID = ("content", "tool_calls", "function_call")


def as_prompt(value: Any, origin: str) -> Prompt:
    """Return a cell's text, or its list of messages, which a CSV cell may hold too."""
    if is_missing(value):
        return ""
    if messages := as_messages(value, origin):
        return messages
    if isinstance(value, list | Mapping):
        raise OffleashError(
            f"{origin}: a prompt is text, or a list of messages that each have a role and content."
        )
    return str(value)


def as_messages(value: Any, origin: str) -> list[Message] | None:
    """Return the conversation in a cell, or None if it holds something else."""
    turns = structured(value)
    if not isinstance(turns, list):
        return None
    messages = []
    for turn in turns:
        if is_message(turn):
            messages.append(as_message(turn, origin))
        elif isinstance(turn, Mapping) and "human" in turn:  # ms-swift has an exchange in each object.
            messages.append({"role": "user", "content": str(turn["human"])})
            if not is_blank(turn.get("assistant")):
                messages.append({"role": "assistant", "content": str(turn["assistant"])})
        else:
            return None
    return messages


def as_message(fields: Mapping[str, Any], origin: str) -> Message:
    """Return a message with a role and text, from OpenAI's form or ShareGPT's."""
    if _is_sharegpt(fields):
        speaker = str(fields["from"]).lower()
        fields = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": fields["value"]}
    content = fields.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
            raise OffleashError(
                f"{origin}: a message holds something other than text. Remove images and audio."
            )
        content = "".join(str(part.get("text", "")) for part in content)
    present = {key: value for key, value in fields.items() if value is not None}
    return {**present, "content": "" if content is None else str(content)}


def as_text(value: Any) -> str | None:
    """Return any cell as text, or None if it is blank.

    For a list of messages, return the last one's content.
    """
    if isinstance(value, list) and value and isinstance(value[-1], Mapping):
        value = value[-1].get("value" if _is_sharegpt(value[-1]) else "content")
    return None if is_blank(value) else str(value)


def with_calls(message: Message, tools: Sequence[Schema] = ()) -> str:
    calls = written_calls(as_declared(calls_of_message(message), tools))
    return "\n".join(filter(None, (message["content"], calls)))


def as_reply(value: Any, origin: str, write: Callable[[Message], str] = with_calls) -> str | None:
    """Return a cell's text or last message as a reply, or None if the model has not replied."""
    held = structured(value)
    if isinstance(held, str):
        return None if is_missing(held) else held
    last = held[-1] if isinstance(held, list) and held else held
    # A reply may itself be JSON, so text stays text unless it is plainly a message or an API's response.
    if isinstance(value, str) and not (
        is_message(last) or (isinstance(last, Mapping) and {"choices", "usage"} <= last.keys())
    ):
        last = value
    elif isinstance(last, Mapping) and (last.keys() & _WHAT_IS_SAID or _is_sharegpt(last)):
        message = as_message(last, origin)
        replied = str(message.get("role")).lower() not in ("user", "human", "system", "tool")
        last = write(message) if replied else None
    elif isinstance(last, Mapping) and "human" in last:
        last = last.get("assistant")
    elif isinstance(last, Mapping | list) or (isinstance(held, list) and len(held) > 1):
        found = f"an object with {', '.join(map(str, last))[:100]}" if isinstance(last, Mapping) else "a list"
        raise OffleashError(
            f"{origin}: a reply is text, or a message with a role and content, and this is {found}. "
            "Put its text in a column of its own."
        )
    return None if is_missing(last) else str(last)


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and (
        ("role" in value and not value.keys().isdisjoint(_WHAT_IS_SAID)) or _is_sharegpt(value)
    )


def _is_sharegpt(fields: Mapping[str, Any]) -> bool:
    return isinstance(fields.get("from"), str) and "value" in fields and "content" not in fields
