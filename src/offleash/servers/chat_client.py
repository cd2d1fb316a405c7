"""Calling any server with OpenAI's chat completions API, for judges and for evaluations."""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from threading import Event
from typing import Any

import httpx

from offleash.connections import api_key_from_env, client_options
from offleash.errors import OffleashError
from offleash.records.finish_reasons import is_failure, is_unfinished
from offleash.records.tool_use import calls_of_message, written_calls
from offleash.settings.redaction import HIDDEN, keys_in_url, redacted_url, without_keys

KEY = "OFFLEASH_API_KEY"
CONCURRENT_REQUESTS = 8
TEST_PROMPT = "Reply with OK."
FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_RETRY_AFTER = 1.0, 30.0, 600.0
_LARGEST_REPLY, _MOST_TOKENS, _SECONDS_TO_CONNECT, _SHORTEST_REAL_KEY = 64_000_000, 2**22, 10.0, 12
_REFUSALS = (400, 403, 413, 422, 451)  # OpenRouter's moderation answers 403.


@dataclass(frozen=True)
class ChatReply:
    content: str
    reasoning: str
    """Some servers take the reasoning out of the content, and give it in a field of its own."""
    finish_reason: str | None
    tokens: int
    """0 if the server does not count them."""
    calls: str = ""
    """The message's tool calls, written as text."""

    @property
    def truncated(self) -> bool:
        return is_unfinished(self.finish_reason)


@dataclass(frozen=True)
class Failure:
    """A request that got no chat completion."""

    reason: str
    retryable: bool
    status: int | None = None
    message: str = ""
    """The server's own explanation, without the keys that it may quote."""
    refused: bool = False
    """The fault may lie in this prompt alone, as in its length or its content."""

    def __str__(self) -> str:
        return f"{self.reason}." + f" It said: {self.message.rstrip('.')}." * bool(self.message)


class RefusedFields:
    """Learns which fields of a request an endpoint refuses, and then sends those under another name or not at all."""

    def __init__(self, **instead: str | None) -> None:
        """Each keyword is a field that may go. OpenAI's reasoning models want `max_tokens` under another name."""
        self._instead = {"max_tokens": "max_completion_tokens", **instead}
        self._known: frozenset[str] = frozenset()

    def ask(
        self,
        send: Callable[[Mapping[str, Any]], ChatReply | Failure],
        fields: Mapping[str, Any],
        refused: frozenset[str] = frozenset(),
    ) -> ChatReply | Failure:
        refused |= self._known
        named = {self._instead[name] if name in refused else name: value for name, value in fields.items()}
        body = {name: value for name, value in named.items() if name and value is not None}
        outcome = send(body)
        if isinstance(outcome, ChatReply):
            # Only a success shows that the fields were at fault, since a refusal may quote the whole request.
            self._known |= refused
        elif outcome.status in (400, 422):
            for name, instead in self._instead.items():
                if name in body and (instead or name) in outcome.message:
                    return self.ask(send, fields, refused | {name})
        return outcome


class ChatClient:
    """May be called from many threads, which all wait when the server asks one of them to."""

    def __init__(
        self, url: str, timeout: float, timeout_flag: str, retries: int, key_variable: str = KEY
    ) -> None:
        self.name, self._address = redacted_url(url), f"{url}/chat/completions"
        self._timeout, self._timeout_flag, self._retries = timeout, timeout_flag, retries
        self.key_variable, self._key = key_variable, api_key_from_env(key_variable)
        self._secrets = [*keys_in_url(url), self._key]
        limits = httpx.Timeout(timeout, connect=min(timeout, _SECONDS_TO_CONNECT))
        self._http = httpx.Client(timeout=limits, **client_options(url, self._key))
        self._stopped, self._not_before, self._replies = Event(), 0.0, 0

    def ask(self, body: Mapping[str, Any]) -> ChatReply | Failure:
        """Send a request, and repeat it after pauses that double for as long as that may help."""
        failures = 0
        while True:
            replies = self._replies
            outcome = self.ask_once(body)
            if isinstance(outcome, ChatReply) or not outcome.retryable or failures == self._retries:
                return outcome
            if self._stopped.wait(min(FIRST_PAUSE * 2**failures, _LONGEST_PAUSE)):
                return outcome
            # While other requests get through, a rate limit only sets the pace.
            failures += not (outcome.status == 429 and self._replies > replies)

    def ask_once(self, body: Mapping[str, Any]) -> ChatReply | Failure:
        while not self._stopped.is_set() and (wait := self._not_before - time.monotonic()) > 0:
            self._stopped.wait(wait)
        if self._stopped.is_set():
            return Failure("the command has ended", retryable=False)
        try:
            response = self._post(body)
        except httpx.TimeoutException:
            return Failure(f"no reply came within {self._timeout_flag}", retryable=True)
        except httpx.RequestError as error:
            return Failure(type(error).__name__, retryable=True)
        if response is None:
            return Failure(f"its reply is over {_LARGEST_REPLY // 10**6} MB", retryable=False, refused=True)
        if not response.is_success:
            return self._failure(response, response.status_code, response.text)
        try:
            return self._outcome(response)
        except (ValueError, LookupError, TypeError, AttributeError):
            return Failure("its reply is not a chat completion", False, message=self._quoted(response.text))

    def stop(self) -> None:
        """Send nothing more. The requests that are under way still get their replies."""
        self._stopped.set()

    def close(self) -> None:
        self.stop()
        self._http.close()

    def _post(self, body: Mapping[str, Any]) -> httpx.Response | None:
        """Post the request under an overall deadline, since httpx's timeout restarts with each chunk received.

        Return None if the reply is too large.
        """
        deadline, content = time.monotonic() + self._timeout, bytearray()
        # httpx's own encoder fails on half a character.
        encoded, kind = json.dumps(body), {"Content-Type": "application/json"}
        with self._http.stream("POST", self._address, content=encoded, headers=kind) as response:
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > _LARGEST_REPLY:
                    return None
                if time.monotonic() > deadline:
                    raise httpx.ReadTimeout("")
        headers = {"Retry-After": response.headers.get("Retry-After", "")}
        return httpx.Response(response.status_code, headers=headers, content=bytes(content))

    def _outcome(self, response: httpx.Response) -> ChatReply | Failure:
        """Read a 200. A gateway sends that status early, and then has only the body for an error."""
        completion = response.json()
        if error := completion.get("error") or completion["choices"][0].get("error"):
            code, text = str(error.get("code")) if isinstance(error, dict) else "", json.dumps(error)
            if code.isdecimal() and httpx.codes.is_error(int(code)):
                return self._failure(response, int(code), text)
            return Failure("its reply is an error", retryable=True, message=self._quoted(text))
        if is_failure(ending := completion["choices"][0].get("finish_reason")):
            return Failure(f"it ended a reply with {ending}", retryable=True)
        reply = self._reply(completion)
        self._replies += 1
        return reply

    def _failure(self, response: httpx.Response, status: int, text: str) -> Failure:
        if status == 401:
            raise OffleashError(f"The endpoint {self.name} wants another key. Put it in {self.key_variable}.")
        wait = _seconds_to_wait(response.headers["Retry-After"])
        reason = f"{status} {httpx.codes.get_reason_phrase(status)}".strip()
        retryable = status in (408, 429) or httpx.codes.is_server_error(status)
        if wait > _LONGEST_RETRY_AFTER:
            reason, retryable = f"{reason}, and it asks to be left alone for {wait / 60:,.0f} minutes", False
        elif retryable:
            self._not_before = max(self._not_before, time.monotonic() + wait)
        return Failure(reason, retryable, status, self._quoted(text), refused=status in _REFUSALS)

    def _quoted(self, text: str) -> str:
        return " ".join(without_keys(text, self._secrets).split())[:400]

    def _reply(self, completion: Any) -> ChatReply:
        choice, usage = completion["choices"][0], completion.get("usage") or {}
        message = choice["message"]
        content = message.get("content") or ""
        if isinstance(content, list):
            content = "".join(part["text"] for part in content if part["type"] == "text")
        reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        calls = written_calls(calls_of_message(message))
        # A short key is a placeholder such as "x", and hiding it would damage honest answers.
        if len(self._key) >= _SHORTEST_REAL_KEY:
            content, reasoning, calls = (
                each.replace(self._key, HIDDEN) for each in (content, reasoning, calls)
            )
        if not (isinstance(content, str) and isinstance(reasoning, str)):
            raise TypeError
        ending, tokens = choice.get("finish_reason"), int(usage.get("completion_tokens") or 0)
        return ChatReply(
            content, reasoning, str(ending) if ending else None, min(tokens, _MOST_TOKENS), calls
        )


def _seconds_to_wait(retry_after: str) -> float:
    """A Retry-After header holds seconds or a date."""
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0.0
