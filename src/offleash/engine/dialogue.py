"""Encoding what goes between a model's turns in a multi-turn episode.

Only that text is encoded, so the token ids that were sampled are never tokenized again.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from jinja2 import TemplateError

from offleash.engine.turns import TurnFormat
from offleash.errors import OffleashError
from offleash.records.problem import Message, Schema
from offleash.records.tool_use import calls_of_message, written_calls
from offleash.replies.call_formats import GEMMA, HARMONY
from offleash.replies.reasoning import opening_of
from offleash.replies.tool_calls import Call, calls_in

_ASKED, _REPLIED, _RESULT, _CALL_ID = "?", "REPLY-7c1d", "RESULT-7c1d", "call00001"
_CUT = "\n[…]\n"
_MOST_CHARACTERS_IN_A_TOKEN = 64


class Dialogue:
    """Formats tool results and other observations with the model's chat template."""

    def __init__(
        self,
        tokenizer: Any,
        templated: bool,
        switches: Mapping[str, Any],
        stop_ids: Collection[int],
        tools: Sequence[Schema],
    ) -> None:
        self._tokenizer, self._templated, self._stop_ids, self._tools = tokenizer, templated, stop_ids, tools
        self.template_options = {**switches, "tools": list(tools)}
        call = self._call_in_template() if tools and templated else None
        self._has_tool_format = call is not None
        self.once_had_manual = call is not None and call.mark in (GEMMA, HARMONY)
        """Stored runs and samples of this template may have been made with Offleash's own format of calls."""
        if not self._has_tool_format:
            self.template_options = dict(switches)

    def with_calls_written(self, messages: Sequence[Message]) -> list[Message]:
        """Return a conversation whose calls and results the template can show."""
        if self._has_tool_format:
            return list(messages) if self._takes_parallel_calls else _one_call_a_turn(messages)
        written: list[Message] = []
        for is_result, group in groupby(messages, lambda each: each["role"] == "tool"):
            if is_result:
                written.append(_from_user(list(group)))
                continue
            for each in group:
                text = "\n".join(filter(None, (each["content"], written_calls(calls_of_message(each)))))
                written.append({key: each[key] for key in each if key != "tool_calls"} | {"content": text})
        return written

    @cached_property
    def lists_tools(self) -> bool:
        """Return whether the template puts the tools into a prompt, which one that writes calls may not."""
        asked = [{"role": "user", "content": _ASKED}]
        return self._has_tool_format and self._tools[0]["function"]["name"] in self._render(asked, True)

    @cached_property
    def _takes_parallel_calls(self) -> bool:
        try:
            return (
                self._render([{"role": "user", "content": _ASKED}, self._calling(2)], False).count(_REPLIED)
                == 2
            )
        except (TemplateError, ValueError, TypeError):
            return False

    def as_text(self, text: str, most_tokens: int) -> str:
        """Return a program's or a model's text with its control tokens broken up, cut to about `most_tokens`.

        The text then cannot end a turn or open another.
        """
        if len(text) > 2 * (reach := most_tokens * _MOST_CHARACTERS_IN_A_TOKEN):
            text = text[:reach] + text[-reach:]
        text = text.encode(errors="replace").decode()
        text = self._control_tokens.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text)
        ids = self._encode(text)
        if len(ids) <= most_tokens:
            return text
        kept = max(1, (most_tokens - len(self._encode(_CUT))) // 2)
        return _CUT.join(self._tokenizer.decode(list(part)) for part in (ids[:kept], ids[-kept:]))

    @cached_property
    def turn_format(self) -> TurnFormat:
        return TurnFormat(
            self._render if self._templated else None, self._tools if self._has_tool_format else ()
        )

    def between_turns(self, observations: Sequence[Message]) -> tuple[tuple[int, ...], str]:
        """Return the ids between a reply's stop token and the next reply, and any reasoning tag that they open."""
        return self._after_reply(observations)[1:]

    def end_before(self, observations: Sequence[Message]) -> tuple[int, ...]:
        """Return the stop token, if any, with which the template ends a reply that these observations follow."""
        return self._after_reply(observations)[0]

    def _after_reply(self, observations: Sequence[Message]) -> tuple[tuple[int, ...], tuple[int, ...], str]:
        called = self._has_tool_format and observations[0]["role"] == "tool"
        if not called:
            observations = [_from_user(observations)]
        if not self._templated:
            return (), self._encode(f"\n{observations[0]['content']}\n"), ""
        try:
            after = self._exchange(observations, called).partition(_REPLIED)[2]
        except (TemplateError, ValueError, TypeError) as error:
            raise OffleashError(
                f"The chat template takes no second turn: {error}. Give --raw-prompts."
            ) from None
        ids = self._encode(after)
        # A template with no end-of-turn token ends a reply with the next turn's header. So only the text
        # before the observation is searched for the reply's stop token: a later one ends the next turn.
        header = self._encode(after.partition(observations[0]["content"].strip() or after[-1:])[0])
        start = next((place + 1 for place, token in enumerate(header) if token in self._stop_ids), 0)
        return ids[:start][-1:], ids[start:], opening_of(after)

    def _exchange(self, observations: Sequence[Message], called: bool) -> str:
        """Render a placeholder question and reply, followed by the observations."""
        reply = self._calling(1) if called else {"role": "assistant", "content": _REPLIED}
        if called:
            observations = [{**each, "tool_call_id": _CALL_ID} for each in observations]
        return self._render([{"role": "user", "content": _ASKED}, reply, *observations], True)

    def _calling(self, times: int) -> Message:
        function = {"name": self._tools[0]["function"]["name"], "arguments": {"text": _REPLIED}}
        call = {"id": _CALL_ID, "type": "function", "function": function}
        return {"role": "assistant", "content": "", "tool_calls": [call] * times}

    def _render(self, messages: list[Message], add_generation_prompt: bool) -> str:
        options = {"tokenize": False, "add_generation_prompt": add_generation_prompt, **self.template_options}
        return str(self._tokenizer.apply_chat_template(messages, **options))

    def _call_in_template(self) -> Call | None:
        """Return a call, if the template writes one that we can parse, ends the turn, and shows the result."""
        name = self._tools[0]["function"]["name"]
        try:
            text = self._exchange([{"role": "tool", "name": name, "content": _RESULT}], called=True)
        except (TemplateError, ValueError, TypeError):
            return None
        turn, result, _ = text.partition(_RESULT)
        ends_turn = not set(self._encode(turn.partition(_REPLIED)[2])).isdisjoint(self._stop_ids)
        # The template's own instructions, which come before the question, may hold an example call.
        call = turn[turn.rfind(_ASKED, 0, turn.find(_REPLIED)) :]
        read = (each for each in calls_in(call) if each == Call(name, {"text": _REPLIED}))
        return next(read, None) if result and ends_turn else None

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        added = self._tokenizer.added_tokens_decoder.values()
        marks = [
            each.content for each in added if each.content[1:] and (each.special or each.content[0] in "<[")
        ]
        return re.compile("|".join(map(re.escape, marks)) or "(?!)")

    def _encode(self, text: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _from_user(observations: Sequence[Message]) -> Message:
    texts = (
        f"<tool_response>\n{each['content']}\n</tool_response>" if each["role"] == "tool" else each["content"]
        for each in observations
    )
    return {"role": "user", "content": "\n".join(texts)}


def _one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Follow each call with its own result."""
    results = {each.get("tool_call_id"): each for each in messages if each["role"] == "tool"}
    turns, moved = [], set[str]()
    for message in messages:
        calls = message.get("tool_calls", ())
        if len(calls) < 2 and message.get("tool_call_id") not in moved:
            turns.append(message)
        for place, call in enumerate(calls if len(calls) > 1 else ()):
            turns.append(
                ({"role": "assistant", "content": ""} if place else message) | {"tool_calls": [call]}
            )
            turns += filter(None, [results.get(call["id"])])
            moved.add(call["id"])
    return turns
