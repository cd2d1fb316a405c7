"""A chat endpoint applies its own template and tokenizer, so its prompts are only messages."""

import json
from collections.abc import Sequence

from offleash.engine.prompts import Prompter, Rendered
from offleash.records.problem import Message, Problem, prompt_text
from offleash.settings import PromptSettings


class ChatPrompter(Prompter):
    """Has no tokenizer. Where a reply is tried on the user's functions, its characters are its ids."""

    def __init__(self, settings: PromptSettings, default_instruction: str | None) -> None:
        self._settings, self._date, self.stop_ids = settings, None, ()
        self._instruction = default_instruction if settings.instruction is None else settings.instruction

    def render(self, problem: Problem, opening: str | None = None, privileged: str | None = None) -> Rendered:
        return Rendered(prompt_text(self.messages_of(problem, opening, privileged)), ())

    def encode_reply(self, text: str, prompt: Rendered) -> tuple[int, ...]:
        return tuple(map(ord, text))

    def decode(self, ids: Sequence[int], given: int = 0) -> str:
        return "".join(map(chr, ids))

    def _additions(self, problem: Problem, opening: str | None, privileged: str | None) -> list[str]:
        return list(filter(None, (opening, self._instruction, privileged)))

    def _with_calls_written(self, messages: list[Message], problem: Problem) -> list[Message]:
        """The API takes a call's arguments as JSON text."""
        for message in messages:
            if isinstance(calls := message.get("tool_calls"), list):
                message["tool_calls"] = list(map(_with_text_arguments, calls))
        return messages


def _with_text_arguments(call: Message) -> Message:
    function = call.get("function", {})
    if not isinstance(arguments := function.get("arguments"), dict):
        return call
    return call | {
        "function": function | {"arguments": json.dumps(arguments, ensure_ascii=False, default=str)}
    }
