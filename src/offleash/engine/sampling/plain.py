"""On the plain path, `generate` runs the model and its KV cache, and a logits processor picks the tokens."""

from collections.abc import Collection, Generator, Sequence
from itertools import groupby

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from offleash.engine.devices import default_cache_bytes, if_out_of_memory
from offleash.engine.policy import Policy
from offleash.engine.sampling.base import (
    SMALLER_CACHE,
    Completion,
    LocalSampler,
    Request,
    SamplingParams,
    extend,
    uniforms_for,
)
from offleash.engine.sampling.choosing import choose
from offleash.engine.sampling.logit_penalty import Penaliser

_MOST_ROWS_ON_A_CPU, _MOST_ROWS_ON_A_GPU = 32, 256


class PlainSampler(LocalSampler):
    """Works with any architecture. With `pads`, a batch may hold several prompts."""

    def __init__(
        self,
        policy: Policy,
        stop_ids: Collection[int],
        cache_bytes: float | None = None,
        *,
        pads: bool = False,
    ) -> None:
        self._policy, self._stop_ids, self._cache_bytes, self._pads = policy, stop_ids, cache_bytes, pads

    def work(
        self, requests: Sequence[Request], sampling: SamplingParams
    ) -> Generator[list[Completion], None, None]:
        # A batch with a single prompt needs no padding, which leaks into the state of some recurrent layers.
        for _, group in groupby(requests, key=lambda request: self._pads or request.prompt):
            completions = [Completion(request) for request in group]
            rows = self._rows_for(completions, sampling)
            for start in range(0, len(completions), rows):
                with if_out_of_memory("while sampling", SMALLER_CACHE):
                    self._complete(completions[start : start + rows], sampling)
                yield completions[start : start + rows]

    def _rows_for(self, completions: Sequence[Completion], sampling: SamplingParams) -> int:
        """Return how many rows fit the cache, if each layer that attends keeps keys and values of the full width."""
        policy = self._policy
        kinds = getattr(policy.language_model.config.get_text_config(), "layer_types", None) or ()
        layers = max(1, policy.depth - list(kinds).count("linear_attention"))
        longest = max(len(each.request.prompt) for each in completions)
        longest += max(each.request.limit(sampling) for each in completions)
        of_a_row = 2 * layers * policy.width * policy.language_model.dtype.itemsize * longest
        affordable = int((self._cache_bytes or default_cache_bytes(policy.device)) // of_a_row)
        return max(
            1, min(affordable, _MOST_ROWS_ON_A_CPU if policy.device.type == "cpu" else _MOST_ROWS_ON_A_GPU)
        )

    def _complete(self, completions: Sequence[Completion], sampling: SamplingParams) -> None:
        ending = sorted(self._stop_ids)[:1]  # `generate` knows nothing of stop strings.

        def force(ids: Tensor, logits: Tensor) -> Tensor:
            active_rows = [row for row, completion in enumerate(completions) if not completion.stop]
            if active_rows:
                active = [completions[row] for row in active_rows]
                own = logits[active_rows]
                if sampling.penalty:
                    penalise = Penaliser(sampling.penalty, [each.ids for each in active], own.device)
                    own = penalise(own)
                rows = torch.arange(len(own), device=own.device)
                choice = choose(own, rows, uniforms_for(active, 1, logits.device)[:, 0], sampling)
                extend(active, [choice], sampling, self._stop_ids)
            # `generate` is greedy, so it takes the one token that is left with a finite logit.
            chosen = ids.new_tensor(
                [ending if each.stop and ending else each.ids[-1:] for each in completions]
            )
            return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0)

        model = self._policy.language_model
        inherited = model.generation_config
        model.generation_config = GenerationConfig(
            max_new_tokens=max(completion.request.limit(sampling) for completion in completions),
            do_sample=False,
            eos_token_id=sorted(self._stop_ids) or None,
            pad_token_id=min(self._stop_ids, default=0),
        )
        width = max(len(each.request.prompt) for each in completions)
        padded = [(-1,) * (width - len(each.request.prompt)) + each.request.prompt for each in completions]
        prompts = torch.tensor(padded, device=self._policy.device)
        try:
            self._policy.model.generate(
                input_ids=prompts.clamp(min=0),
                attention_mask=(prompts >= 0).long(),
                logits_processor=LogitsProcessorList([force]),
            )
        finally:
            model.generation_config = inherited
