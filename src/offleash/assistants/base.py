"""Asking a second model, such as an LLM judge, for judgements or summaries."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

from offleash.errors import OffleashError
from offleash.replies.reasoning import reply_of
from offleash.servers.chat_client import CONCURRENT_REQUESTS, TEST_PROMPT, ChatClient, Failure, RefusedFields

_BRACKET_LOOKALIKES = str.maketrans("<>[]", "‹›()")


class Choice(NamedTuple):
    """A question with two allowed replies."""

    question: str
    first: str
    second: str


class Assistant(Protocol):
    def write(self, requests: Sequence[str], tokens: int) -> list[str | None]:
        """Return the greedy reply to each request, or None where the request failed."""

    def choose(self, choices: Sequence[Choice]) -> list[float | None]:
        """Return a number for each choice: above 0 for the first reply, below 0 for the second, None on failure."""

    def close(self) -> None: ...


def escape_brackets(text: str) -> str:
    """Replace angle and square brackets with lookalikes, so the text can hold no special token or prompt tag."""
    return text.encode(errors="replace").decode().translate(_BRACKET_LOOKALIKES)


class Endpoint:
    """Any server with OpenAI's chat completions API."""

    def __init__(
        self, url: str, model: str | None, timeout: float, retries: int, note: Callable[[str], None]
    ) -> None:
        self._client = ChatClient(url, timeout, "--judge-timeout", retries)
        self._name, self._model, self._note = self._client.name, model, note
        self._fields = RefusedFields(temperature=None)  # A reasoning model may allow only its own.
        self._first_failures: dict[str, Failure] = {}

    def check(self) -> None:
        """Send a test request, so that a wrong address, key or model name is found before the policy loads."""
        if isinstance(
            outcome := self._fields.ask(self._client.ask_once, self._body(TEST_PROMPT, 16)), Failure
        ):
            raise OffleashError(
                f"The endpoint {self._name} does not answer: {outcome} "
                f"Check it, its model's name and the key in {self._client.key_variable}."
            )

    def write(self, requests: Sequence[str], tokens: int | None) -> list[str | None]:
        threads = ThreadPoolExecutor(CONCURRENT_REQUESTS)
        try:
            return list(threads.map(lambda request: self._ask(request, tokens), requests))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def choose(self, choices: Sequence[Choice]) -> list[float | None]:
        # A reasoning model may think at length before its verdict, so only the server limits the reply.
        replies = self.write([choice.question for choice in choices], None)
        return [
            None if reply is None else self._read(reply, choice)
            for reply, choice in zip(replies, choices, strict=True)
        ]

    def close(self) -> None:
        self._client.close()

    def _read(self, reply: str, choice: Choice) -> float | None:
        """The reply's last line must name exactly one of the two options."""
        words = set(re.findall(r"\w+", reply.strip().rpartition("\n")[2]))
        if (choice.first in words) == (choice.second in words):
            self._note(f"Some replies of {self._name} held no clear verdict. Those rollouts get no reward.")
            return None
        return 1.0 if choice.first in words else -1.0

    def _ask(self, request: str, tokens: int | None) -> str | None:
        outcome = self._fields.ask(self._client.ask, self._body(request, tokens))
        if isinstance(outcome, Failure):
            # A message may differ from request to request, so only the first of each kind is shown.
            first = self._first_failures.setdefault(outcome.reason, outcome)
            self._note(f"Some requests to {self._name} failed: {first} Those rollouts get no reward.")
            return None
        if outcome.truncated and not (tokens and outcome.finish_reason in ("length", "max_tokens")):
            self._note(
                f"Some replies of {self._name} were cut off ({outcome.finish_reason}). "
                "Those rollouts get no reward."
            )
            return None
        return reply_of(outcome.content)

    def _body(self, request: str, tokens: int | None) -> dict[str, Any]:
        messages = [{"role": "user", "content": request}]
        return {"messages": messages, "temperature": 0, "max_tokens": tokens, "model": self._model or None}
