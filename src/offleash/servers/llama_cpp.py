"""The client of llama.cpp's server, which samples from a fixed GGUF file."""

import asyncio
import json
from typing import Any

from offleash.connections import api_key_from_env
from offleash.engine.sampling.base import Completion, Request, SamplingParams, cut_at_stop
from offleash.errors import OffleashError
from offleash.servers.client import SERVER_KEY, RetryableError, Server, listed_models

_SEEDS = 2**32 - 1  # This value itself would ask llama.cpp for a random seed.
# llama.cpp's usual chat parser fails a request whose text holds half a character. This parser reads nothing.
NO_PARSER = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})


def is_llama_cpp(url: str) -> bool:
    """Return whether the server is llama.cpp's. One that does not answer counts as vLLM, whose client says so."""
    cards = listed_models(url, api_key_from_env(SERVER_KEY)) or ()
    return any(card.get("owned_by") == "llamacpp" for card in cards)


class LlamaServer(Server):
    """Its completions have no log-probabilities."""

    context_flag = "--parallel 1 --ctx-size"

    async def tokens_of(self, text: str) -> list[int]:
        body = {"content": text, "add_special": False, "parse_special": True}
        reply = await self._with_retries(lambda: self._send("POST", "/tokenize", body))
        return list(self._json(reply).get("tokens", ()))

    async def _fetch_card(self) -> None:
        self.card, self.context, slots = await self._describe()
        # Each request in the server's queue would hold one of its threads, and could run into the time-out.
        self._in_flight = asyncio.Semaphore(2 * slots)

    async def _load_version(self) -> None:
        """Check that the server still serves the same file, since it may have restarted."""
        if (await self._describe())[0] != self.card:
            raise OffleashError(
                f"The server {self.name} has come back with another file. Serve {self.card['id']} again."
            )

    async def _describe(self) -> tuple[dict[str, Any], int, int]:
        """Return the server's model card, context length and number of slots."""
        cards, properties = await self._cards(), self._json(await self._send("GET", "/props"))
        try:
            meta = {name: cards[0]["meta"][name] for name in ("n_vocab", "n_params", "size")}
            card = {"id": cards[0]["id"], "root": properties["model_path"], **meta}
            return (
                card,
                int(properties["default_generation_settings"]["n_ctx"]),
                int(properties["total_slots"]),
            )
        except (LookupError, TypeError, ValueError):
            raise OffleashError(
                f"{self.name} does not serve one model. Start llama-server with -m FILE."
            ) from None

    async def _complete(self, request: Request, sampling: SamplingParams) -> Completion:
        async with self._in_flight:
            reply = await self._send("POST", "/completion", _fields(request, sampling))
        if reply.status_code == 500:
            raise RetryableError(self._error_text(reply))
        result = self._json(reply)
        if not (reply.is_success and result.get("tokens")):
            raise OffleashError(f"The server {self.name} gave no tokens: {self._error_text(reply)}.")
        ids = list(map(int, result["tokens"]))
        # llama.cpp stops at the GGUF file's end tokens, which may be more or fewer than the model's.
        completion = cut_at_stop(Completion(request, ids, [], None), sampling)
        if completion.stop == "end":
            return completion
        if result.get("stop_type") == "eos":
            return Completion(request, [*ids[:-1], *request.stop_ids[:1]], [], None, "end")
        if completion.stop is None:
            raise OffleashError(
                f"The server {self.name} ended a completion after {len(ids):,} tokens, by a limit of its own. "
                "Start it without --predict, and with a larger --ctx-size."
            )
        return completion


def _fields(request: Request, sampling: SamplingParams) -> dict[str, Any]:
    """Return a request's body. It lists the samplers to apply, so none of the server's own settings does."""
    penalty = sampling.penalty
    return {
        "prompt": request.prompt,
        "seed": request.seed % _SEEDS,
        "n_predict": request.limit(sampling),
        "samplers": ["temperature", "top_k", "top_p"],
        "temperature": sampling.temperature,
        "dynatemp_range": 0,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "mirostat": 0,
        "logit_bias": [[token, -penalty.strength] for token in penalty.single_tokens] if penalty else [],
        "stop": [],
        "ignore_eos": False,
        "return_tokens": True,
        "chat_parser": NO_PARSER,
        "response_fields": ["tokens", "stop_type"],
    }
