"""Deciding which completions decode next, so that the KV cache grows with their tokens and stays within its budget.

Nothing is reserved for the length limit. When longer rows leave room for fewer, the youngest are preempted. They wait,
are prefilled again, and go on from their own random streams, so the result is the same up to rounding.
"""

from collections import deque
from collections.abc import Collection

import torch

from offleash.engine.sampling.base import Completion, SamplingParams
from offleash.engine.sampling.batch import Batch
from offleash.engine.sampling.kv_cache import KVCache
from offleash.engine.sampling.layouts import round_up
from offleash.engine.sampling.prefix_cache import PrefixCache


class Scheduler:
    def __init__(
        self,
        batch: Batch,
        caches: tuple[KVCache, KVCache],
        prefixes: PrefixCache,
        completions: Collection[Completion],
        sampling: SamplingParams,
        *,
        most_tokens: float,
        max_num_seqs: int,
        width_step: int,
    ) -> None:
        """`caches` are those of the prompts and of the completions, which hold `most_tokens` together."""
        self._batch, (self._prompts, self._own), self._waiting = batch, caches, deque(completions)
        self._most_tokens, self._max_num_seqs, self._width_step = most_tokens, max_num_seqs, width_step
        self._prefixes = prefixes
        self._limit = max(each.request.limit(sampling) for each in completions)
        distinct = {each.request.prompt for each in completions}
        self._distinct_prompts, self._longest_prompt = len(distinct), max(map(len, distinct))
        # One long completion keeps its prompt in the cache, so allow more prompts than full groups would need.
        self._prompts_per_row = min(1.0, 3 * len(distinct) / len(completions))

    @property
    def next_prompt(self) -> tuple[int, ...] | None:
        return self._waiting[0].request.prompt if self._waiting else None

    @torch.inference_mode()
    def schedule(self) -> None:
        """Preempt or admit completions, and give the caches room for the next decode steps."""
        batch, waiting = self._batch, self._waiting
        width = self._width_for(max((len(each.ids) for each in batch.running), default=0))
        if not waiting:
            width = max(width, self._own.tokens)  # Nothing would use the room that a narrower cache frees.
        waiting.extendleft(reversed(batch.preempt(*self._capacity(width))))
        while waiting:
            wider = max(width, self._width_for(len(waiting[0].ids)))
            rows, prompts = self._capacity(wider)
            needed_prompts = len(batch.prompts) + (self.next_prompt not in batch.prompts)
            if len(batch.running) >= rows or needed_prompts > prompts:
                break
            batch.admit(waiting.popleft())
            width = wider
        if width != self._own.tokens:
            rows, prompts = self._capacity(width)
            rows = min(rows, len(batch.running) + len(waiting))
            self._prefixes.make_room(rows * width + prompts * self._longest_prompt)
            self._own.resize(rows, width)
            self._prompts.resize(prompts, self._longest_prompt)

    def _width_for(self, tokens: int) -> int:
        return min(self._limit, round_up(tokens + self._batch.decode_steps, self._width_step))

    def _capacity(self, width: int) -> tuple[int, int]:
        """Return how many completions and prompts fit, if each completion has this many places."""
        affordable = int(self._most_tokens / (width + self._prompts_per_row * self._longest_prompt))
        rows = max(1, min(self._max_num_seqs, affordable))
        return rows, min(self._distinct_prompts, max(min(rows, 2), int(rows * self._prompts_per_row)))
