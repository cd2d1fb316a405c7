"""Writing a given reply, such as a demonstration, as the model's chat template writes a turn."""

from collections.abc import Callable, Sequence

from jinja2 import TemplateError

from offleash.records.messages import REASONING_FIELDS
from offleash.records.problem import Message, Schema
from offleash.replies.reasoning import DELIMITERS, opening_of, split_reasoning, without_opening
from offleash.replies.tool_calls import every_call, with_tool_calls

_QUESTION, _THOUGHT, _ANSWER = "QUESTION-7c1d", "THOUGHT-7c1d", "ANSWER-7c1d"


class TurnFormat:
    """What a template puts around a reply, found by rendering one after a placeholder question.

    Each method takes `opened`, the delimiter with which the real prompt ends, or "".
    """

    def __init__(
        self, render: Callable[[list[Message], bool], str] | None, tools: Sequence[Schema] = ()
    ) -> None:
        """Without `render`, a reply is not at the start of a templated turn. `tools` are those the template calls."""
        self._render, self._tools = render, tools
        self._prompt = self._text(add_generation_prompt=True)
        self._before_answer, shown, self._after_answer = self._turn({"content": _ANSWER}).partition(_ANSWER)
        if not shown:
            self._render, self._prompt, self._before_answer = None, "", ""
        self.opened = opening_of(self._prompt)
        self._lead = self._after_prompt(self._before_answer) or ""
        reasoned = self._after_prompt(self._turn(_reasoned({"content": _ANSWER}, _THOUGHT))) or ""
        self._before_thought, kept, rest = reasoned.partition(_THOUGHT)
        self._after_thought = rest.partition(_ANSWER)[0]
        # Where an answer follows the prompt directly, reasoning is switched off or is only text to the template.
        self._reasons = bool(kept and (self.opened or self._lead.strip()))

    def finished(self, text: str, opened: str) -> str:
        """Return all that follows the prompt when the text is a whole reply, except for the end token."""
        thought, answer = split_reasoning(text, opened)
        if answer is None or self._is_marked_up(text, thought):
            return without_opening(text) if opened else self._lead * (not self._lead.strip()) + text
        block, message = text[: len(text) - len(answer)], self._message(answer)
        if not block or self._reasons:
            turn = self._after_prompt(self._turn(_reasoned(message, thought or "")))
            if turn is not None and not (opened and split_reasoning(turn, opened)[0] is None):
                return self._without_end(turn)
        # The template drops the reasoning, or writes a finished turn with another start than the prompt's.
        turn = self._turn(message)
        if turn and turn.startswith(self._before_answer):
            answer = self._without_end(turn.removeprefix(self._before_answer))
        if not opened:
            return self._lead + block + answer
        if any(closing in block for closing in DELIMITERS[opened]):
            return without_opening(block) + answer
        return (thought or "") + self._closing(opened) + answer

    def begun(self, text: str, opened: str) -> str:
        """Return what follows the prompt when the text only starts a reply. A model that reasons goes on from it."""
        thought, answer = split_reasoning(text, opened)
        if (thought is not None and answer is not None) or self._is_marked_up(text, thought):
            return self.finished(text, opened).rstrip()
        if opened:
            return without_opening(text)
        return self._before_thought + (thought or text) if self._reasons else self._lead + text

    def _is_marked_up(self, text: str, thought: str | None) -> bool:
        """Return whether the text has the template's markup already, of a kind that we cannot take apart."""
        return thought is None and bool(self._lead.strip()) and self._lead.strip() in text

    def _closing(self, opened: str) -> str:
        if self._reasons:
            return self._after_thought
        gap = self._prompt[len(self._prompt.rstrip()) :]
        return gap + DELIMITERS[opened][0] + 2 * gap

    def _message(self, answer: str) -> Message:
        calls = every_call(answer) if self._tools and "<tool_call>" in answer else None
        if calls:
            message = with_tool_calls(answer, calls, self._tools)
            # Some templates refuse a second call, or drop it.
            written = every_call(self._turn(message).rpartition(_QUESTION)[2]) or ()
            if [call.name for call in written] == [call.name for call in calls]:
                return message
        return {"content": answer}

    def _without_end(self, turn: str) -> str:
        end = self._after_answer.lstrip() or self._after_answer
        turn = turn.removesuffix(end)
        return turn.removesuffix(end.strip())  # The data may have ended the reply too.

    def _after_prompt(self, text: str) -> str | None:
        return text[len(self._prompt) :] if text and text.startswith(self._prompt) else None

    def _turn(self, reply: Message) -> str:
        return self._text({"role": "assistant", **reply}, add_generation_prompt=False)

    def _text(self, *replies: Message, add_generation_prompt: bool) -> str:
        """Render the question with any reply, or return "" if the template refuses them."""
        if self._render is None:
            return ""
        try:
            return self._render([{"role": "user", "content": _QUESTION}, *replies], add_generation_prompt)
        except (TemplateError, ValueError, TypeError):
            return ""


def _reasoned(message: Message, thought: str) -> Message:
    return message | dict.fromkeys(REASONING_FIELDS, thought) if thought else message
