"""One vLLM server over HTTP: making it hold a version of the policy, sampling from it, and trying again."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar

import httpx

from offleash.errors import OffleashError

_Result = TypeVar("_Result")

OURS = "offleash-"
"""Starts the name of every version."""
REQUESTS_AT_ONCE = 256
FIRST_PAUSE, _LONGEST_PAUSE, _SECONDS_TO_CONNECT = 1.0, 60.0, 10.0

_DEV_MODE = "Start it with VLLM_SERVER_DEV_MODE=1"
_SHARED_FOLDER = "It must see that folder under the same path"


@dataclass(frozen=True)
class Version:
    """With neither folder, the weights that the server was started with."""

    name: str
    adapter: str | None = None
    weights: str | None = None


class _Trouble(Exception):
    """What may pass if we wait."""


class Server:
    def __init__(
        self,
        url: str,
        timeout: float,
        retries: int,
        note: Callable[[str], None],
        check_alive: Callable[[], None] = lambda: None,
    ) -> None:
        self.url = url
        self.card: dict[str, Any] = {}
        """What it says of its base model."""
        self._retries, self._note, self._check_alive = retries, note, check_alive
        key = os.environ.get("VLLM_API_KEY")
        self._http = httpx.AsyncClient(
            base_url=self.url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(timeout, connect=min(timeout, _SECONDS_TO_CONNECT)),
            # vLLM hangs up on an idle connection after five seconds.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=2),
            trust_env=httpx.URL(url).host not in ("localhost", "127.0.0.1", "::1"),  # No proxy for those.
        )
        self._version = Version("")
        self._ready: asyncio.Task[None]

    async def meet(self) -> None:
        try:
            await self._adapters()
        except _Trouble as trouble:
            raise OffleashError(
                f"The server {self.url} does not answer: {trouble}. Check --server, or wait until it has started."
            ) from None

    async def hold(self, version: Version) -> None:
        self._version = version
        self._ready = asyncio.create_task(self._take_version())
        await self._persist(lambda: asyncio.sleep(0))

    async def complete(self, fields: Mapping[str, Any]) -> tuple[list[int], list[float]]:
        """The ids that it drew, and their log-probabilities."""
        return await self._persist(lambda: self._complete(fields))

    async def set_awake(self, awake: bool) -> None:
        """Asleep, its weights wait in the host's memory and its cache is dropped."""
        await self._persist(lambda: self._post("/wake_up" if awake else "/sleep?level=1", None, _DEV_MODE))

    async def close(self) -> None:
        try:
            if self._version.adapter:
                body = {"lora_name": self._version.name}
                await self._http.post("/v1/unload_lora_adapter", json=body, timeout=2)
        except httpx.HTTPError:
            pass  # A server that is gone holds nothing.
        finally:
            await self._http.aclose()

    async def _persist(self, call: Callable[[], Awaitable[_Result]]) -> _Result:
        """All calls that fail together share one pause, after which the server is given the version again."""
        for failures in count():
            ready = self._ready
            try:
                await asyncio.shield(ready)
                return await call()
            except _Trouble as trouble:
                self._check_alive()
                if failures == self._retries:
                    raise OffleashError(
                        f"The server {self.url} failed {failures + 1} times in a row: {trouble}. "
                        "Repeat the command once it is back, and it goes on from what was saved."
                    ) from None
                if ready is self._ready:
                    self._note(f"The server {self.url} failed: {trouble}. Trying again.")
                    pause = min(FIRST_PAUSE * 2**failures, _LONGEST_PAUSE)
                    self._ready = asyncio.create_task(self._take_version(after=pause))
        raise AssertionError

    async def _take_version(self, after: float = 0) -> None:
        """It is asked what it holds, since it may have restarted or served another run."""
        await asyncio.sleep(after)
        version, adapters = self._version, await self._adapters()
        info = await self._send("GET", "/weight_info")
        label = str(self._json(info).get("weight_version")) if info.is_success else ""
        if version.weights and label != version.name:
            await self._reload(version.weights, version.name)
        elif not version.weights and label.startswith(OURS):
            self._note(f"The server {self.url} held weights from a training run. It reloads its own.")
            await self._reload(self.card["root"], "default")
        if version.adapter and version.name not in adapters:
            remedy = (
                f"{_SHARED_FOLDER}, and be started with VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, "
                "--enable-lora and a --max-lora-rank of at least the adapter's"
            )
            body = {"lora_name": version.name, "lora_path": version.adapter}
            await self._post("/v1/load_lora_adapter", body, remedy, version.adapter)
        for name in adapters:
            if name != version.name and name.rpartition("-")[0] == version.name.rpartition("-")[0]:
                await self._send("POST", "/v1/unload_lora_adapter", {"lora_name": name})

    async def _reload(self, folder: str, label: str) -> None:
        # If the reload is cut short, the label still tells the next client not to trust the weights.
        remedy = f"{_DEV_MODE}, or train with --lora-rank"
        await self._post("/update_weight_version", {"new_version": f"{OURS}loading"}, remedy)
        call = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
        await self._post("/collective_rpc", call, f"{_SHARED_FOLDER}, and serve the same model", folder)
        await self._post("/update_weight_version", {"new_version": label}, remedy)

    async def _adapters(self) -> list[str]:
        reply = await self._send("GET", "/v1/models")
        if reply.status_code in (401, 403):
            raise OffleashError(f"The server {self.url} wants a key. Put it in VLLM_API_KEY.")
        cards = self._json(reply).get("data")
        if not cards or not {"id", "root", "max_model_len"} <= set(cards[0]):
            raise OffleashError(f"{self.url} does not list its models as vLLM does. Check --server.")
        self.card = cards[0]
        return [card["id"] for card in cards if card.get("parent")]

    async def _complete(self, fields: Mapping[str, Any]) -> tuple[list[int], list[float]]:
        version = self._version
        # The salt keeps what other weights have left in the prefix cache from being used.
        body = {
            **fields,
            "model": version.name if version.adapter else self.card["id"],
            "cache_salt": version.name,
        }
        reply = await self._send("POST", "/v1/completions", body)
        if reply.status_code in (404, 500):  # After a restart, it no longer knows the adapter.
            raise _Trouble(self._complaint(reply))
        if not reply.is_success:
            raise OffleashError(f"The server {self.url} refused a request: {self._complaint(reply)}.")
        try:
            [choice] = self._json(reply)["choices"]
            if choice["finish_reason"] not in ("stop", "length"):
                raise _Trouble(f"it ended a request with {choice['finish_reason']}")
            pairs = zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
            ids, logprobs = zip(*pairs, strict=True)
            return list(map(int, ids)), list(map(float, logprobs))
        except (KeyError, TypeError, ValueError):
            raise OffleashError(
                f"The server {self.url} gave no token ids with log-probabilities. It must be vLLM 0.32 or later."
            ) from None

    async def _post(self, path: str, body: Any, remedy: str, subject: str | None = None) -> None:
        reply = await self._send("POST", path, body)
        if not reply.is_success:
            action = f"load {subject}" if subject else f"do {path}"
            raise OffleashError(
                f"The server {self.url} could not {action}: {self._complaint(reply)}. {remedy}."
            )

    async def _send(self, method: str, path: str, body: Any = None) -> httpx.Response:
        try:
            reply = await self._http.request(method, path, json=body)
        except httpx.ReadTimeout:
            raise _Trouble("no reply came within --server-timeout") from None
        except httpx.RequestError as error:
            raise _Trouble(str(error).rstrip(".") or type(error).__name__) from None
        if reply.status_code in (429, 502, 503, 504):
            raise _Trouble(self._complaint(reply))
        return reply

    def _complaint(self, reply: httpx.Response) -> str:
        error = self._json(reply).get("error")
        message = error.get("message") if isinstance(error, dict) else error
        return f"{reply.status_code} {str(message or reply.reason_phrase)[:400].rstrip('.')}"

    def _json(self, reply: httpx.Response) -> dict[str, Any]:
        try:
            return dict(reply.json())
        except (TypeError, ValueError):
            return {}
