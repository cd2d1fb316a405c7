"""Turning a prompt that a chat template has already been applied to back into messages."""

import re

from offleash.records.problem import Message

_ROLES = {"model": "assistant", "[inst]": "user", "[/inst]": "assistant", "": "system"}
_START = re.compile(r"\s*(?:<s>|<bos>|<\|begin_of_text\|>|<\|endoftext\|>|<｜begin▁of▁sentence｜>)?\s*")
# Each family's pattern opens a turn and captures its role.
_HEADERS = tuple(
    map(
        re.compile,
        (
            r"<\|im_start\|>(system|user|assistant)(?:<\|im_sep\|>|\n|\Z)",  # ChatML
            r"<\|start_header_id\|>(system|user|assistant)<\|end_header_id\|>",  # Llama 3
            r"<start_of_turn>(user|model)(?:\n|\Z)",  # Gemma
            r"<｜(User|Assistant)｜>",  # DeepSeek
            r"<\|(system|user|assistant)\|>",  # Phi, Zephyr and OLMo
            r"(\[INST\]|\[/INST\])",  # Mistral and Llama 2
        ),
    )
)
_END = re.compile(
    r"(?:<\|(?:im_end|eot_id|end|endoftext)\|>|<end_of_turn>|<｜end▁of▁sentence｜>|</s>(?:<s>)?)\Z"
)


def messages_in(text: str) -> list[Message] | None:
    """Return the messages of a templated prompt, or None for other text, even if it has special tokens."""
    if not text.lstrip().startswith(("<", "[")):
        return None
    start = _START.match(text)
    body = text[start.end() :] if start else text
    for header in _HEADERS:
        before, *pieces = header.split(body)
        # DeepSeek's system message has no header, and follows the start token.
        if not pieces or (before and "begin▁of▁sentence" not in text):
            continue
        messages = []
        for role, content in zip(("", *pieces[::2]), (before, *pieces[1::2]), strict=True):
            if content := _END.sub("", content.strip()).strip():
                messages.append({"role": _ROLES.get(role.lower(), role.lower()), "content": content})
        if any(message["role"] == "user" for message in messages):
            return messages
    return None
