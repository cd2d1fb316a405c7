"""The prefix cache keeps an episode's keys and values between its turns, so that a turn prefills only what is new."""

from collections.abc import Sequence

import torch

from offleash.engine.sampling.base import Request
from offleash.engine.sampling.kv_cache import Context, KVCache

_Tokens = tuple[int, ...]


class PrefixCache:
    """Uses the part of the sampler's memory that the running batch leaves free.

    An episode that does not fit is prefilled again from its start, which changes nothing but rounding.
    """

    def __init__(self, most_bytes: float, bytes_per_token: int) -> None:
        self.most_bytes, self._bytes_per_token = most_bytes, bytes_per_token
        self._ended: dict[_Tokens, Context] = {}
        """Of the replies that have ended in this call, keyed by all of their tokens."""
        self._reserved: dict[_Tokens, Context] = {}
        """From the previous call, keyed by the prompt that will take them."""

    def clear(self) -> None:
        self._ended, self._reserved = {}, {}

    def reserve_for(self, requests: Sequence[Request]) -> None:
        """Begin a call, and drop whatever none of its requests goes on from."""
        found = {each.prompt: self._ended.get(each.prompt[: each.earlier_tokens]) for each in requests}
        self._ended, self._reserved = {}, {prompt: context for prompt, context in found.items() if context}

    def restore(self, prompt: _Tokens, cache: KVCache, entry: int) -> int:
        """Move what is known of the prompt into that entry of the cache, and return its number of tokens."""
        context = self._reserved.pop(prompt, {})
        cache.restore(entry, context)
        return next((states.shape[1] for states in context.values()), 0)

    def keep(self, tokens: _Tokens, parts: Sequence[Context]) -> None:
        """Copy the keys and values of all of these tokens but the last, which has had no forward pass."""
        if tokens not in self._ended:
            self._ended[tokens] = {
                name: torch.cat([part[name] for part in parts if part], 1) for name in parts[-1]
            }

    def make_room(self, places: int) -> None:
        """Drop what would be needed last, until the rest fits beside caches for so many tokens."""
        if self._ended or self._reserved:
            kept = (*self._ended.values(), *self._reserved.values())
            excess = places * self._bytes_per_token + sum(map(_bytes, kept)) - self.most_bytes
            for contexts in (self._ended, self._reserved):
                while contexts and excess > 0:
                    excess -= _bytes(contexts.popitem()[1])


def _bytes(context: Context) -> int:
    return sum(states.nbytes for states in context.values())
