"""What the clients of all servers share: HTTP requests and retries."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import httpx

from offleash.connections import api_key_from_env, client_options
from offleash.engine.sampling.base import Completion, Request, SamplingParams
from offleash.errors import OffleashError
from offleash.settings.redaction import keys_in_url, redacted_url, without_keys

_Result = TypeVar("_Result")

VERSION_PREFIX = "offleash-"
"""Starts the name of every version that Offleash gives a server."""
REQUESTS_AT_ONCE = 1024
"""For each server, unless it is known to take more. This is vLLM's `max_num_seqs` on a large GPU."""
SERVER_KEY = "VLLM_API_KEY"
FIRST_PAUSE, _LONGEST_PAUSE, _SECONDS_TO_CONNECT = 1.0, 60.0, 10.0


@dataclass(frozen=True)
class Version:
    """The weights to sample from. With neither folder, they are the server's own."""

    name: str
    adapter: str | None = None
    weights: str | None = None


class RetryableError(Exception):
    """A server failure that may go away after a pause."""


def listed_models(url: str, key: str) -> list[dict[str, Any]] | None:
    """Return the server's model cards, which may be none, or None if it does not answer at all."""
    try:
        with httpx.Client(base_url=url, **client_options(url, key), timeout=_SECONDS_TO_CONNECT) as client:
            return [dict(card) for card in client.get("/v1/models").json()["data"]]
    except httpx.HTTPError:
        return None
    except (ValueError, LookupError, TypeError):
        return []


class Server(ABC):
    """The client of one inference server. It retries failed requests with exponential backoff."""

    context_flag: str
    """The server's command-line flag that sets its context length."""

    def __init__(
        self,
        url: str,
        timeout: float,
        retries: int,
        note: Callable[[str], None],
        check_alive: Callable[[], None] = lambda: None,
        socket: Path | None = None,
    ) -> None:
        """With a `socket`, requests for `url` go through that Unix socket."""
        self.name = f"unix:{socket}" if socket else redacted_url(url)
        key = api_key_from_env(SERVER_KEY)
        self._keys = [*keys_in_url(url), key]
        self.card: dict[str, Any] = {}
        """The server's description of its base model."""
        self.context = 0
        self._retries, self._note, self._check_alive = retries, note, check_alive
        # vLLM closes an idle connection after five seconds.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=2)
        self._http = httpx.AsyncClient(
            base_url=url,
            **client_options(url, key),
            timeout=httpx.Timeout(timeout, connect=min(timeout, _SECONDS_TO_CONNECT)),
            limits=limits,
            transport=httpx.AsyncHTTPTransport(uds=str(socket), limits=limits) if socket else None,
        )
        self._version = Version("")
        self._ready: asyncio.Task[None] | None = None
        """Loads the version. None until one is given, and a server may sleep before then."""

    async def connect(self) -> None:
        try:
            await self._fetch_card()
        except RetryableError as error:
            raise OffleashError(
                f"The server {self.name} does not answer: {error}. Check --server, or wait until it has started."
            ) from None

    async def load_version(self, version: Version) -> None:
        """Make the server sample from this version, and wait until it is loaded."""
        self._version = version
        self._ready = asyncio.create_task(self._load_version())
        await self._with_retries(lambda: asyncio.sleep(0))

    async def complete(self, request: Request, sampling: SamplingParams) -> Completion:
        return await self._with_retries(lambda: self._complete(request, sampling))

    async def close(self) -> None:
        await self._http.aclose()

    @abstractmethod
    async def _fetch_card(self) -> None:
        """Fetch the server's `card` and `context`."""

    @abstractmethod
    async def _load_version(self) -> None:
        """Make sure that the server has the current version loaded."""

    @abstractmethod
    async def _complete(self, request: Request, sampling: SamplingParams) -> Completion: ...

    async def _with_retries(self, call: Callable[[], Awaitable[_Result]]) -> _Result:
        """Make the call, with retries. Calls that fail together share one pause, and the version is reloaded."""
        for failures in count():
            ready = self._ready
            try:
                if ready:
                    await asyncio.shield(ready)
                return await call()
            except RetryableError as error:
                self._check_alive()
                if failures == self._retries:
                    raise OffleashError(
                        f"The server {self.name} failed {failures + 1} times in a row: {error}. "
                        "Repeat the command once it is back, and it goes on from what was saved."
                    ) from None
                if ready is self._ready:
                    self._note(f"The server {self.name} failed: {error}. Trying again.")
                    pause = min(FIRST_PAUSE * 2**failures, _LONGEST_PAUSE)
                    self._ready = asyncio.create_task(self._load_version_after(pause))
        raise AssertionError

    async def _load_version_after(self, pause: float) -> None:
        await asyncio.sleep(pause)
        await self._load_version()

    async def _cards(self) -> list[dict[str, Any]]:
        return list(self._json(await self._send("GET", "/v1/models")).get("data") or ())

    async def _send(self, method: str, path: str, body: Any = None) -> httpx.Response:
        try:
            reply = await self._http.request(method, path, json=body)
        except httpx.ReadTimeout:
            raise RetryableError("no reply came within --server-timeout") from None
        except httpx.RequestError as error:
            raise RetryableError(
                without_keys(str(error), self._keys).rstrip(".") or type(error).__name__
            ) from None
        if reply.status_code in (401, 403):
            raise OffleashError(f"The server {self.name} wants a key. Put it in {SERVER_KEY}.")
        if reply.status_code in (429, 502, 503, 504):
            raise RetryableError(self._error_text(reply))
        return reply

    def _error_text(self, reply: httpx.Response) -> str:
        error = self._json(reply).get("error")
        message = error.get("message") if isinstance(error, dict) else error
        shown = without_keys(str(message or reply.reason_phrase), self._keys)
        return f"{reply.status_code} {shown[:400].rstrip('.')}"

    def _json(self, reply: httpx.Response) -> dict[str, Any]:
        try:
            return dict(reply.json())
        except (TypeError, ValueError):
            return {}
