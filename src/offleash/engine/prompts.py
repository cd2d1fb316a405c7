"""Turning a problem into the token ids of its prompt, and a completion's ids back into text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from offleash.engine.dialogue import Dialogue
from offleash.engine.models import ModelSource
from offleash.engine.sampling.stop_strings import StopStrings
from offleash.engine.spellings import Spellings, spellings_of, token_spans
from offleash.engine.tokenizations import Tokenizations
from offleash.engine.turns import TurnFormat
from offleash.errors import OffleashError
from offleash.records.chat_markup import messages_in
from offleash.records.problem import Message, Problem, Schema
from offleash.replies.reasoning import opening_of, opens_reasoning, without_opening
from offleash.replies.tool_calls import every_call, manual
from offleash.settings import PromptSettings

_CLOCK = "strftime_now"  # transformers gives chat templates the time by this name.
_READ_BY_TEMPLATES = re.compile(r"\A\s|\s\Z|<[|/a-z]|think|\r")
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_QUESTION = "QUESTION-7c1d"
_PROMPTS_AT_ONCE = 1024
_NO_TEMPLATE = TurnFormat(None)
_ANY_TOOL: Schema = {
    "type": "function",
    "function": {"name": "tool_7c1d", "description": "", "parameters": {"type": "object", "properties": {}}},
}


@dataclass(frozen=True)
class Rendered:
    text: str
    ids: tuple[int, ...]
    starts_turn: bool = False
    """The text ends with the chat template's start of a reply, and no part of one is filled in."""
    has_own_tools: bool = False
    """The prompt shows its problem's tools, and not an environment's."""

    @property
    def in_reasoning(self) -> bool:
        return opens_reasoning(self.text)


class Prompter:
    """Applies a model's chat template and tokenizer under the run's prompt settings."""

    def __init__(
        self,
        source: ModelSource,
        settings: PromptSettings,
        default_instruction: str | None = None,
        tools: Sequence[Schema] = (),
    ) -> None:
        self._tokenizer, self._settings = source.tokenizer, settings
        self._instruction = default_instruction if settings.instruction is None else settings.instruction
        self._template = None if settings.raw_prompts else self._tokenizer.chat_template
        for option in settings.template_option:
            if option not in str(self._template or ""):
                raise OffleashError(
                    f"No chat template in use has a switch {option!r}. Leave that --template-option out."
                )
        self.stop_ids = tuple(
            dict.fromkeys([*map(self._stop_id, settings.stop_token), *self._end_of_turn(), *source.end_ids])
        )
        self.stop_strings = (
            StopStrings(tuple(settings.stop), self._tokenizer.backend_tokenizer) if settings.stop else None
        )
        self._date, self._tools = None, tools
        if _CLOCK in str(self._template or ""):
            # A stored run's settings hold the date as text.
            self._date = date.fromisoformat(str(settings.template_date or date.today()))
        self.dialogue = self._dialogue_with(tools)

    def has_vocabulary(self, words: Sequence[str]) -> bool:
        return len(self._tokenizer) == len(words) and set(self._tokenizer.get_vocab()) == set(words)

    @property
    def style(self) -> dict[str, Any]:
        """Return the settings that differ from the defaults, from which the same prompts can be made again."""
        style = self._settings.model_dump(
            include={"system_prompt", "template_option", "raw_prompts", "stop", "stop_token"},
            exclude_defaults=True,
        )
        style |= {"template_date": self._date.isoformat()} if self._date else {}
        return style | ({"instruction": self._instruction} if self._instruction else {})

    def render(self, problem: Problem, opening: str | None = None, privileged: str | None = None) -> Rendered:
        """Return the problem's prompt.

        `opening`, an episode's first observation, follows the question. `privileged`, a teacher's context,
        follows the instruction.
        """
        if any(_HALF_A_CHARACTER.search(message["content"]) for message in problem.messages):
            raise OffleashError(f"{problem.origin}: the prompt holds half of a \\u escape pair. Remove it.")
        last = problem.messages[-1]
        # A question that opens the reply's reasoning block is already a whole prompt.
        if self._template and not (last["role"] == "user" and opens_reasoning(last["content"])):
            return self._templated(problem, opening, privileged)
        messages = self.messages_of(problem, opening, privileged)
        text = "\n\n".join(message["content"] for message in messages)
        if not self._settings.raw_prompts and last["role"] == "user" and not opens_reasoning(text):
            text = text.rstrip("\n") + "\n"
        return self._as_written(text)

    def render_all(self, problems: Sequence[Problem]) -> Iterator[Rendered]:
        """Yield what `render` gives for each problem. The tokenizer is several times quicker on a batch."""
        for start in range(0, len(problems), _PROMPTS_AT_ONCE):
            batch = problems[start : start + _PROMPTS_AT_ONCE]
            texts = None
            if self._template and all(map(self._is_plain, batch)):
                with suppress(TemplateError, ValueError):  # `render` then raises an error that names the row.
                    texts = self._texts([self.messages_of(problem) for problem in batch])
            if texts is None:
                yield from map(self.render, batch)
                continue
            encoded = self._tokenizer(
                texts, add_special_tokens=False, return_attention_mask=False, verbose=False
            )
            for text, ids in zip(texts, encoded["input_ids"], strict=True):
                yield Rendered(text, tuple(ids), starts_turn=True)

    def encode_reply(self, text: str, prompt: Rendered) -> tuple[int, ...]:
        """Return the ids that the model would have to sample to write this very text, including the stop token."""
        text = without_opening(text) if prompt.in_reasoning else text
        return (*self._encode_after(prompt, text), *self.stop_ids[:1])

    def as_turn(self, text: str, prompt: Rendered) -> str:
        """Return a demonstration as the chat template writes a finished turn, up to the stop token."""
        return self._format_after(prompt).finished(text, opening_of(prompt.text))

    def encode_demonstration(self, text: str, prompt: Rendered) -> tuple[int, ...]:
        turn = self.as_turn(text, prompt)
        ids = self._encode_after(prompt, turn)
        # Gemma 4 and gpt-oss end a turn that calls with a token of its own.
        is_ended = ids and ids[-1] in self.stop_ids and every_call(turn)
        return ids if is_ended else (*ids, *self._end_of_demonstration)

    def encode_hint(self, text: str, prompt: Rendered) -> tuple[int, ...]:
        """Return the ids of a turn that has got as far as this text."""
        return self._encode_after(prompt, self._format_after(prompt).begun(text, opening_of(prompt.text)))

    def decode(self, ids: Sequence[int], given: int = 0) -> str:
        """Decode a completion up to its stop. Special tokens stay, since some are reasoning tags.

        The first `given` tokens were not sampled, so a stop string in them ends nothing.
        """
        shown = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        text = self._decode(shown)
        if not self.stop_strings:
            return text
        start = len(self._decode(shown[:given]))
        return text[:start] + self.stop_strings.cut(text[start:])

    def spellings(self, markers: Iterable[str]) -> Spellings:
        return spellings_of(markers, self._tokenizer)

    def token_spans(self, ids: Sequence[int]) -> list[tuple[int, int]]:
        return token_spans(ids, self._tokenizer)

    @cached_property
    def tokenizations(self) -> Tokenizations:
        """Return what lists the ways to write a completion, before its stop token."""
        return Tokenizations(self._tokenizer, self.stop_ids)

    def _dialogue_with(self, tools: Sequence[Schema]) -> Dialogue:
        variables = dict(self._settings.template_option)
        if self._date:
            template = self._tokenizer.get_chat_template(tools=list(tools) or None)
            variables["chat_template"] = _with_fixed_date(template, self._date)
        return Dialogue(self._tokenizer, bool(self._template), variables, self.stop_ids, tools)

    @cached_property
    def _for_own_tools(self) -> Dialogue:
        """Return one dialogue for all problems with tools of their own, since the format is the same for any."""
        dialogue = self._dialogue_with([_ANY_TOOL])
        return dialogue if dialogue.lists_tools else self.dialogue

    def _has_own_tools(self, problem: Problem) -> bool:
        return bool(problem.tools) and not self._tools

    def _template_options(self, problem: Problem) -> dict[str, Any]:
        if self._has_own_tools(problem) and self._for_own_tools.lists_tools:
            return self._for_own_tools.template_options | {"tools": list(problem.tools)}
        return self.dialogue.template_options

    def _format_after(self, prompt: Rendered) -> TurnFormat:
        usual = (self._for_own_tools if prompt.has_own_tools else self.dialogue).turn_format
        # A switch in a message, such as /no_think, may start the turn otherwise than the template usually does.
        return usual if prompt.starts_turn and opening_of(prompt.text) == usual.opened else _NO_TEMPLATE

    @cached_property
    def _end_of_demonstration(self) -> tuple[int, ...]:
        """Return the stop token. In a template without one, such as GLM's, the next question's header ends a reply."""
        if not (self._settings.stop_token or self._end_of_turn()):
            with suppress(OffleashError):
                return self.dialogue.end_before([{"role": "user", "content": _QUESTION}]) or self.stop_ids[:1]
        return self.stop_ids[:1]

    def _encode_after(self, prompt: Rendered, text: str) -> tuple[int, ...]:
        # Encoded alone, a reply may gain a leading space that it would not have after the prompt.
        before, joined = self._encode(prompt.text), self._encode(prompt.text + text)
        return joined[len(before) :] if joined[: len(before)] == before else self._encode(text)

    def _decode(self, ids: Sequence[int]) -> str:
        return str(
            self._tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)
        )

    def _stop_id(self, text: str) -> int:
        # Encoded alone, the text may gain a leading space.
        before, joined = self._encode("1"), self._encode(f"1{text}")
        if joined[:-1] != before:
            raise OffleashError(f"--stop-token {text!r} is not one token of this model. Give it as --stop.")
        return joined[-1]

    def _texts(self, conversations: Sequence[list[Message]]) -> list[str]:
        """Apply the chat template. Conversations that differ only in a plain question share the text around it."""
        options = {"tokenize": False, "add_generation_prompt": True, **self.dialogue.template_options}
        first, last = conversations[0], conversations[-1]
        questions = [messages[-1]["content"] for messages in conversations]
        is_alike = all(messages[:-1] == first[:-1] and len(messages[-1]) == 2 for messages in conversations)
        # Templates trim text, and look in it for tags and switches such as /no_think.
        if is_alike and not any(_READ_BY_TEMPLATES.search(question) for question in questions):
            texts = self._tokenizer.apply_chat_template([first, last], **options)
            before, _, after = texts[0].rpartition(questions[0])
            if texts == [before + question + after for question in (questions[0], questions[-1])]:
                return [before + question + after for question in questions]
        return list(self._tokenizer.apply_chat_template(list(conversations), **options))

    def _is_plain(self, problem: Problem) -> bool:
        """Return whether the prompt is a question that needs only the chat template."""
        last, closing = problem.messages[-1], self._after_question
        return not (
            last["role"] != "user"
            or self._has_own_tools(problem)
            or opens_reasoning(last["content"])
            or (closing and closing in last["content"])
            or messages_in(last["content"])
            or any(_HALF_A_CHARACTER.search(message["content"]) for message in problem.messages)
        )

    def _templated(self, problem: Problem, opening: str | None, privileged: str | None) -> Rendered:
        """Apply the chat template exactly once, even if the data's prompt is already in this or another one."""
        *earlier, last = problem.messages
        written = last["content"] if last["role"] == "user" else ""
        turns, closing = messages_in(written), self._after_question
        if closing and written.rstrip().endswith(closing):
            added = self._additions(problem, opening, privileged)
            changed = self._settings.system_prompt is not None or self._template_options(problem) or earlier
            if not (turns and changed):
                end = len(written[: written.rindex(closing)].rstrip()) if added else len(written)
                text = "\n\n".join((written[:end], *added)) + written[end:]
                return replace(self._as_written(text), starts_turn=True)
        if turns:
            problem = replace(problem, prompt=[*earlier, *turns])
        text = self._chat(self.messages_of(problem, opening, privileged), problem)
        starts_turn = problem.messages[-1]["role"] != "assistant"
        return Rendered(text, self._encode(text), starts_turn, self._has_own_tools(problem))

    @cached_property
    def _after_question(self) -> str:
        """Return the template's text between a question and its reply, or "" if that has no special token."""
        try:
            text = self._chat([{"role": "user", "content": _QUESTION}], Problem("", ""))
        except OffleashError:
            return ""
        after = text.rpartition(_QUESTION)[2].strip()
        return after if self._tokenizer.added_tokens_decoder.keys() & set(self._encode(after)) else ""

    def _additions(self, problem: Problem, opening: str | None, privileged: str | None) -> list[str]:
        tools = self._tools or problem.tools
        tool_manual = manual(tools) if tools and "tools" not in self._template_options(problem) else None
        return list(filter(None, (opening, tool_manual, self._instruction, privileged)))

    def _with_calls_written(self, messages: list[Message], problem: Problem) -> list[Message]:
        return self._for_own_tools.with_calls_written(messages) if self._has_own_tools(problem) else messages

    def _as_written(self, text: str) -> Rendered:
        """Encode the text without a chat template, adding a BOS token if the tokenizer uses one."""
        start = self._tokenizer.bos_token_id
        ids = self._encode(text)
        wants_start = start is not None and self._tokenizer.encode("a")[0] == start
        return Rendered(text, (start, *ids) if wants_start and ids[:1] != (start,) else ids)

    def _encode(self, text: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def messages_of(
        self, problem: Problem, opening: str | None = None, privileged: str | None = None
    ) -> list[Message]:
        """Return the problem's messages, with the system prompt and all that is added to the question."""
        messages = [dict(message) for message in problem.messages]
        if (system := self._settings.system_prompt) is not None:
            messages = [
                {"role": "system", "content": system},
                *(m for m in messages if m["role"] != "system"),
            ]
        questions = [message for message in messages if message["role"] == "user"]
        if not questions and (opening or privileged):
            raise OffleashError(f"{problem.origin} has no user message for the context to go with. Add one.")
        if questions:
            question = questions[-1]["content"]
            added = self._additions(problem, opening, privileged)
            parts = (*added, question) if opens_reasoning(question) else (question, *added)
            questions[-1]["content"] = "\n\n".join(parts)
        return self._with_calls_written(messages, problem)

    def _chat(self, messages: list[Message], problem: Problem) -> str:
        prefilled = messages[-1]["role"] == "assistant"
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=not prefilled,
                continue_final_message=prefilled,
                **self._template_options(problem),
            )
        except (TemplateError, ValueError, TypeError) as error:
            raise OffleashError(
                f"{problem.origin}: the chat template says: {error}. Change the messages, or give --raw-prompts."
            ) from None
        return str(text)

    def _end_of_turn(self) -> list[int]:
        """Return the special token that ends a reply in the template. A base model's files may not name it."""
        if not self._template:
            return []
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "REPLY"}]
        try:
            after = self._tokenizer.apply_chat_template(exchange, tokenize=False).rpartition("REPLY")[2]
        except TemplateError:
            return []
        return [
            token
            for token in self._encode(after.strip())[:1]
            if token in self._tokenizer.added_tokens_decoder
        ]


def _with_fixed_date(template: str, day: date) -> str:
    """Return the template with a macro in place of the clock, since transformers passes it no function of ours."""
    directives = sorted(set(re.findall(r"%-?[A-Za-z]", template)))
    filters = "".join(f"|replace({each!r}, {day.strftime(each)!r})" for each in directives)
    return f"{{% macro {_CLOCK}(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}{{{{ '' }}}}{template}"
