"""The client of a vLLM server, which samples from versions of the policy: LoRA adapters or full weights."""

from contextlib import suppress
from typing import Any

import httpx

from offleash.engine.sampling.base import Completion, Request, SamplingParams, cut_at_stop
from offleash.errors import OffleashError
from offleash.servers.client import VERSION_PREFIX, RetryableError, Server

_DEV_MODE = "Start it with VLLM_SERVER_DEV_MODE=1"
_SHARED_FOLDER = "It must see that folder under the same path"


class VllmServer(Server):
    context_flag = "--max-model-len"

    async def set_awake(self, awake: bool) -> None:
        """Wake the server or put it to sleep. Sleep moves its weights to CPU memory and drops its KV cache."""
        await self._with_retries(
            lambda: self._post("/wake_up" if awake else "/sleep?level=1", None, _DEV_MODE)
        )

    async def close(self) -> None:
        try:
            if self._version.adapter:
                with suppress(httpx.HTTPError):  # A server that is gone holds nothing.
                    body = {"lora_name": self._version.name}
                    await self._http.post("/v1/unload_lora_adapter", json=body, timeout=2)
        finally:
            await super().close()

    async def _fetch_card(self) -> None:
        await self._adapters()

    async def _load_version(self) -> None:
        """Load the version unless the server reports having it. It may have restarted or served another run."""
        version, adapters = self._version, await self._adapters()
        info = await self._send("GET", "/weight_info")
        label = str(self._json(info).get("weight_version")) if info.is_success else ""
        if version.weights and label != version.name:
            await self._reload(version.weights, version.name)
        elif not version.weights and label.startswith(VERSION_PREFIX):
            self._note(f"The server {self.name} held weights from a training run. It reloads its own.")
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
        await self._post("/update_weight_version", {"new_version": f"{VERSION_PREFIX}loading"}, remedy)
        call = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
        await self._post("/collective_rpc", call, f"{_SHARED_FOLDER}, and serve the same model", folder)
        await self._post("/update_weight_version", {"new_version": label}, remedy)

    async def _adapters(self) -> list[str]:
        """Refresh `card` and `context`, and return the names of the loaded adapters."""
        cards = await self._cards()
        if not cards or not {"id", "root", "max_model_len"} <= set(cards[0]):
            raise OffleashError(f"{self.name} does not list its models as vLLM does. Check --server.")
        self.card, self.context = cards[0], cards[0]["max_model_len"]
        return [card["id"] for card in cards if card.get("parent")]

    async def _complete(self, request: Request, sampling: SamplingParams) -> Completion:
        version = self._version
        # The salt stops vLLM from using prefix cache entries that other weights computed.
        body = {
            **_fields(request, sampling),
            "model": version.name if version.adapter else self.card["id"],
            "cache_salt": version.name,
        }
        reply = await self._send("POST", "/v1/completions", body)
        if reply.status_code in (404, 500):  # After a restart, the server no longer knows the adapter.
            raise RetryableError(self._error_text(reply))
        if not reply.is_success:
            raise OffleashError(f"The server {self.name} refused a request: {self._error_text(reply)}.")
        try:
            [choice] = self._json(reply)["choices"]
            if choice["finish_reason"] not in ("stop", "length"):
                raise RetryableError(f"it ended a request with {choice['finish_reason']}")
            pairs = zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
            ids, logprobs = zip(*pairs, strict=True)
            completion = Completion(request, list(map(int, ids)), list(map(float, logprobs)), None)
        except (KeyError, TypeError, ValueError):
            raise OffleashError(
                f"The server {self.name} gave no token ids with log-probabilities. It must be vLLM 0.32 or later."
            ) from None
        completion = cut_at_stop(completion, sampling)
        if completion.stop is None:
            raise OffleashError(
                f"The server {self.name} ended a completion after {len(ids):,} tokens, by a limit or a stop token "
                "of its own. Start it with --generation-config vllm."
            )
        return completion

    async def _post(self, path: str, body: Any, remedy: str, subject: str | None = None) -> None:
        reply = await self._send("POST", path, body)
        if not reply.is_success:
            action = f"load {subject}" if subject else f"do {path}"
            raise OffleashError(
                f"The server {self.name} could not {action}: {self._error_text(reply)}. {remedy}."
            )


def _fields(request: Request, sampling: SamplingParams) -> dict[str, Any]:
    """Return every sampling parameter, since vLLM takes any that is left out from the generation config."""
    penalty = sampling.penalty
    return {
        "prompt": request.prompt,
        "seed": request.seed,
        "n": 1,
        "max_tokens": request.limit(sampling),
        "min_tokens": 0,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": 0,
        "repetition_penalty": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        **({"logit_bias": dict.fromkeys(penalty.single_tokens, -penalty.strength)} if penalty else {}),
        "watermarking": False,
        # vLLM takes four. A reply that runs past another is cut here.
        "stop": list(sampling.stop.texts[:4]) if sampling.stop else [],
        "stop_token_ids": list(request.stop_ids),
        "ignore_eos": True,  # The `stop_token_ids` still end a completion.
        "logprobs": 0,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }
