"""The batch of completions that are being sampled, which moves on by a decode step at a time."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import torch

from offleash.engine.packing import batch_by_tokens, new_tokens
from offleash.engine.sampling.base import Completion, NextToken, SamplingParams, extend, uniforms_for
from offleash.engine.sampling.choosing import choose
from offleash.engine.sampling.decoders import Decoder
from offleash.engine.sampling.kv_cache import KVCache
from offleash.engine.sampling.layouts import ExtendLayout, Extension, PrefillLayout, RowState
from offleash.engine.sampling.logit_penalty import Penaliser
from offleash.engine.sampling.prefix_cache import PrefixCache

_PREFILL_TOKENS = 2048
# The host reads the sampled tokens once in this many decode steps. A GPU idles while the host reads, but on
# a CPU more steps would only waste work on rows that have finished.
DECODE_STEPS_ON_A_CPU, DECODE_STEPS_ON_A_GPU = 1, 16
_Entry = TypeVar("_Entry")


class Batch:
    """A batch's rows and prompts fill their KV caches' first entries, with no gaps.

    Completions with the same tokens so far share one row. A row cannot split during multi-step decoding, so
    there each completion has its own.
    """

    def __init__(self, decoder: Decoder, prefixes: PrefixCache) -> None:
        self._decoder, self._policy = decoder, decoder.policy
        self._prompt_cache, self._completion_cache = decoder.prompts, decoder.own
        self._prefixes = prefixes
        self.decode_steps = (
            DECODE_STEPS_ON_A_CPU if self._policy.device.type == "cpu" else DECODE_STEPS_ON_A_GPU
        )
        self._rows: list[list[Completion]] = []
        self._to_prefill: list[tuple[int, ...]] = []
        self._resumed_rows: list[int] = []
        self.prompts: dict[tuple[int, ...], int] = {}
        self.running: list[Completion] = []
        """In the order in which they were admitted."""

    def admit(self, completion: Completion) -> None:
        prompt = completion.request.prompt
        if prompt not in self.prompts:
            self.prompts[prompt] = len(self.prompts)
            self._to_prefill.append(prompt)
        last = self._rows[-1][0] if self._rows and self.decode_steps == 1 else None
        if completion.ids:
            self._resumed_rows.append(len(self._rows))
        if last is None or last.ids or completion.ids or last.request.prompt != prompt:
            self._rows.append([])
        self._rows[-1].append(completion)
        self.running.append(completion)

    @torch.inference_mode()
    def preempt(self, most_completions: int, most_prompts: int) -> list[Completion]:
        """Take the youngest completions out until the rest fit, and return them. They keep their tokens."""
        prompts, kept = set[tuple[int, ...]](), 0
        for completion in self.running[:most_completions]:
            prompts.add(completion.request.prompt)
            if len(prompts) > most_prompts:
                break
            kept += 1
        preempted = self.running[kept:]
        if preempted or len(self.prompts) > most_prompts:
            self._keep(self.running[:kept], next_prompt=None)
        return preempted

    @torch.inference_mode()
    def advance(
        self, sampling: SamplingParams, stop_ids: Collection[int], next_prompt: tuple[int, ...] | None
    ) -> None:
        """Decode the next tokens, split rows whose completions now differ, and drop finished completions."""
        self._prefill()
        completions = [completion for row in self._rows for completion in row]
        extend(completions, self._decode(completions, sampling), sampling, stop_ids)
        self._keep_prefixes()
        self._keep([each for each in self.running if not each.stop], next_prompt)

    def _keep(self, running: list[Completion], next_prompt: tuple[int, ...] | None) -> None:
        """Leave these completions in the batch, with a row for each of their distinct sequences."""
        kept, self.running = set(map(id, running)), running
        successors = [_split_row([each for each in row if id(each) in kept]) for row in self._rows]
        self._rows = _rearrange_cache(successors, self._completion_cache, lambda row: len(row[0].ids))
        needed = {next_prompt, *(row[0].request.prompt for row in self._rows)}
        prompts = _rearrange_cache(
            [[each] * (each in needed) for each in self.prompts], self._prompt_cache, len
        )
        self.prompts = {prompt: entry for entry, prompt in enumerate(prompts)}

    def _decode(self, completions: Sequence[Completion], sampling: SamplingParams) -> list[NextToken]:
        """Run one or more decode steps, with no transfer between host and device from the first to the last."""
        device, firsts = self._policy.device, [row[0] for row in self._rows]
        tokens_left = min(each.request.limit(sampling) - len(each.ids) for each in completions)
        length = min(self.decode_steps, tokens_left)
        # As in packing, a prompt's last token is the first of each row's own.
        states = [
            RowState(self.prompts[each.request.prompt], len(each.request.prompt) - 1, len(each.ids))
            for each in firsts
        ]
        self._decoder.begin(states, length)
        latest = torch.tensor([(each.ids or each.request.prompt)[-1] for each in firsts], device=device)
        penalise = sampling.penalty and Penaliser(sampling.penalty, [each.ids for each in firsts], device)
        rows = torch.tensor([index for index, row in enumerate(self._rows) for _ in row], device=device)
        choices: list[NextToken] = []
        for uniforms in uniforms_for(completions, length, device).unbind(1):
            if choices:
                latest = choices[-1].token
                if penalise:
                    penalise.advance(latest)
            logits = self._decoder.step(latest)
            choices.append(choose(penalise(logits) if penalise else logits, rows, uniforms, sampling))
        return choices

    def _prefill(self) -> None:
        """Cache each new prompt, as far as no earlier turn has, and the tokens of each row that was preempted."""
        policy, cache = self._policy, self._prompt_cache
        fresh, extensions = [], []
        for prompt in self._to_prefill:
            if cached := self._prefixes.restore(prompt, cache, self.prompts[prompt]):
                extensions.append(Extension(self.prompts[prompt], cached, prompt[cached:-1]))
            elif len(prompt) > 1:
                fresh.append(prompt)
        self._to_prefill.clear()
        costs = new_tokens(fresh)
        for prompts in batch_by_tokens(costs, costs.__getitem__, _PREFILL_TOKENS):
            layout = PrefillLayout(
                cache, {self.prompts[each]: ((), each[:-1]) for each in prompts}, policy.device
            )
            policy.hidden_states(layout.ids, layout.positions, layout)
        extensions = [each for each in extensions if each.ids]
        for together in batch_by_tokens(extensions, lambda each: len(each.ids), _PREFILL_TOKENS):
            extending = ExtendLayout(cache, together, policy.device)
            policy.hidden_states(extending.ids, extending.positions, extending)
        resumed = [(entry, self._rows[entry][0]) for entry in self._resumed_rows]
        self._resumed_rows.clear()
        for some in batch_by_tokens(
            resumed, lambda pair: len(pair[1].request.prompt) + len(pair[1].ids), _PREFILL_TOKENS
        ):
            rows = {
                entry: (each.request.prompt[:-1], (each.request.prompt[-1], *each.ids[:-1]))
                for entry, each in some
            }
            layout = PrefillLayout(self._completion_cache, rows, policy.device)
            policy.hidden_states(layout.ids, layout.positions, layout)

    def _keep_prefixes(self) -> None:
        """Keep the keys and values of each reply that has just ended, if its episode may have another turn."""
        for entry, row in enumerate(self._rows):
            for completion in row:
                if completion.stop == "end" and completion.request.may_go_on:
                    prompt = completion.request.prompt
                    parts = (
                        self._prompt_cache.view_of(self.prompts[prompt], len(prompt) - 1),
                        self._completion_cache.view_of(entry, len(completion.ids)),
                    )
                    self._prefixes.keep((*prompt, *completion.ids), parts)
        self._prefixes.make_room(self._prompt_cache.places + self._completion_cache.places)


def _split_row(row: list[Completion]) -> list[list[Completion]]:
    """Group a row's completions by their last token."""
    by_token = defaultdict(list)
    for completion in row:
        by_token[completion.ids[-1]].append(completion)
    return list(by_token.values())


def _rearrange_cache(
    successors: list[list[_Entry]], cache: KVCache, tokens: Callable[[_Entry], int]
) -> list[_Entry]:
    """Rearrange the cache so that each entry's successors have a copy of it, and return them in cache order.

    An entry's first successor stays in place if it can, so that few entries are copied.
    """
    count = sum(map(len, successors))
    by_index = {index: own[0] for index, own in enumerate(successors[:count]) if own}
    movers = [
        (index, successor)
        for index, own in enumerate(successors)
        for successor in own
        if successor is not by_index.get(index)
    ]
    if gaps := [index for index in range(count) if index not in by_index]:
        sources, moved = zip(*movers, strict=True)
        cache.copy(sources, gaps, max(map(tokens, moved)))
        by_index.update(zip(gaps, moved, strict=True))
    return [by_index[index] for index in range(count)]
