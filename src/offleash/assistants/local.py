"""A local model as a run's judge or summariser."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch

from offleash.assistants.base import Choice
from offleash.engine.learner import Learner
from offleash.engine.models import ModelSource, load_model
from offleash.engine.packing import Continuation
from offleash.engine.policy import Policy
from offleash.engine.prompts import Prompter, Rendered
from offleash.engine.sampling.base import Request, SamplingParams
from offleash.engine.sampling.selfcheck import ordinary_sampler
from offleash.engine.selfcheck import make_policy
from offleash.records.problem import Problem
from offleash.settings import PromptSettings

CACHE_BYTES, _TOKENS_OF_A_VERDICT = 2**29, 16


class LocalAssistant:
    """Loads its model into this process on first use."""

    def __init__(self, source: ModelSource, device: torch.device, note: Callable[[str], None]) -> None:
        self._source, self._device, self._note = source, device, note
        # Its replies are too short for reasoning, so thinking is turned off if the template has that switch.
        switch = (
            {"enable_thinking": False} if "enable_thinking" in str(source.tokenizer.chat_template) else {}
        )
        self._prompter = Prompter(source, PromptSettings.model_construct(template_option=switch))

    def write(self, requests: Sequence[str], tokens: int) -> list[str | None]:
        """Return a greedy reply to each request, or None where the request does not fit the context."""
        prompts = [self._render_if_it_fits(each, tokens) for each in requests]
        sampler = ordinary_sampler(self._policy, self._prompter.stop_ids, CACHE_BYTES)(self._policy)
        fitting = [Request(each.ids, 0) for each in prompts if each]
        completions = iter(list(sampler.sample(fitting, SamplingParams(tokens, 0))))
        return [self._prompter.decode(next(completions).ids) if each else None for each in prompts]

    def choose(self, choices: Sequence[Choice]) -> list[float | None]:
        """Return the log-odds of each choice's first reply against its second, or None if it does not fit.

        With log-odds, a weak judge's slight preference still counts, and its position bias can cancel out.
        """
        pairs: list[list[Continuation]] = []
        for choice in choices:
            if prompt := self._render_if_it_fits(choice.question, _TOKENS_OF_A_VERDICT):
                pairs.append([self._continuation(prompt, reply) for reply in (choice.first, choice.second)])
            else:
                pairs.append([])
        scored = Learner(self._policy).score(each for pair in pairs for each in pair)
        return [(scored[pair[0]].sum() - scored[pair[1]].sum()).item() if pair else None for pair in pairs]

    def close(self) -> None:
        vars(self).pop("_policy", None)

    @cached_property
    def _policy(self) -> Policy:
        return make_policy(load_model(self._source, self._device).requires_grad_(False))[0]

    def _continuation(self, prompt: Rendered, reply: str) -> Continuation:
        ids = self._prompter.encode_reply(reply, prompt)
        return Continuation.whole(prompt.ids, ids[: len(ids) - bool(self._prompter.stop_ids)])

    def _render_if_it_fits(self, request: str, reply: int) -> Rendered | None:
        prompt, context = self._prompter.render(Problem("", request)), self._source.context
        if context and len(prompt.ids) + reply > context:
            self._note(
                f"Some texts do not fit the {context:,} tokens of {self._source.name}. Those rollouts get no reward."
            )
            return None
        return prompt
