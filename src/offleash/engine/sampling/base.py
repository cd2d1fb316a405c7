"""What every sampler shares: its interface, requests and completions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from offleash.engine.sampling.logit_penalty import LogitPenalty
from offleash.engine.sampling.stop_strings import StopStrings
from offleash.records.rollout import Stop
from offleash.records.seeds import digest

SMALLER_CACHE = "Give a lower --cache-gb, or lower --max-new-tokens."


@dataclass(frozen=True)
class SamplingParams:
    """Nothing is inherited from the model's generation config."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    penalty: LogitPenalty | None = None
    stop: StopStrings | None = None

    @property
    def described(self) -> dict[str, Any]:
        plain = {name: value for name, value in vars(self).items() if name not in ("penalty", "stop")}
        if self.penalty is None:
            return plain
        return plain | {"logit_penalty": self.penalty.strength, "penalised": digest(self.penalty.spellings)}


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    seed: int
    max_tokens: int | None = None
    """After an episode's first turn, the tokens left of its length limit."""
    earlier_tokens: int = 0
    """How many of the prompt's first tokens were the previous turn's prompt and completion."""
    may_go_on: bool = False
    """The episode may have another turn, so its KV cache is worth keeping."""
    stop_ids: tuple[int, ...] = ()
    """A local sampler also stops at its own, which are the model's end-of-text ids."""

    def limit(self, sampling: SamplingParams) -> int:
        return self.max_tokens or sampling.max_new_tokens


@dataclass
class Completion:
    """Grows as it is sampled. It has its own random stream, so batching does not affect it."""

    request: Request
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    total_entropy: float | None = 0.0
    stop: Stop | None = None
    steps_behind: int = 0
    """1 if it was sampled while the previous step was training."""

    @cached_property
    def random(self) -> np.random.Generator:
        return np.random.default_rng(self.request.seed)


class Sampler(Protocol):
    def sample(
        self, requests: Sequence[Request], sampling: SamplingParams
    ) -> Generator[Completion, None, None]:
        """Yield a finished completion for each request, in order. A prompt's requests should be adjacent."""

    def fixed_weights(self) -> AbstractContextManager[None]:
        """Return a block in which the weights must not change, so that one call can reuse the work of another."""

    def before_update(self, upcoming: Sequence[Request], sampling: SamplingParams) -> None:
        """Prepare for the learner's update, by freeing memory or by starting on the next step's requests."""


class LocalSampler(ABC):
    @abstractmethod
    def work(
        self, requests: Sequence[Request], sampling: SamplingParams
    ) -> Generator[list[Completion], None, None]:
        """Sample the requests, and often yield the completions that have finished since, in request order."""

    def sample(
        self, requests: Sequence[Request], sampling: SamplingParams
    ) -> Generator[Completion, None, None]:
        with closing(self.work(requests, sampling)) as work:
            for finished in work:
                yield from finished

    def fixed_weights(self) -> AbstractContextManager[None]:
        return nullcontext()

    def before_update(self, upcoming: Sequence[Request], sampling: SamplingParams) -> None:  # noqa: B027
        """Do nothing, because a local sampler holds no memory outside `fixed_weights`."""


class NextToken(NamedTuple):
    """Each row's next token, with its log-probability and the distribution's entropy."""

    token: Tensor
    logprob: Tensor
    entropy: Tensor


def uniforms_for(completions: Sequence[Completion], tokens: int, device: torch.device) -> Tensor:
    """Return uniform random numbers from each completion's own stream, as [completions, tokens]."""
    uniforms = np.stack([completion.random.random(tokens, np.float32) for completion in completions])
    return torch.from_numpy(uniforms).to(device)


def extend(
    completions: Sequence[Completion],
    choices: Sequence[NextToken],
    sampling: SamplingParams,
    stop_ids: Collection[int],
) -> None:
    """Append each completion's chosen tokens to it, up to where it stops."""
    columns = (torch.stack(column, 1).tolist() for column in zip(*choices, strict=True))
    for completion, *row in zip(completions, *columns, strict=True):
        for token, logprob, entropy in zip(*row, strict=True):
            if not math.isfinite(entropy):
                raise FloatingPointError("the model's logits are not finite")
            completion.ids.append(token)
            completion.logprobs.append(logprob)
            completion.total_entropy += entropy
            completion.stop = stop_of(completion.ids, completion.request, sampling, stop_ids)
            if completion.stop:
                break


def stop_of(
    ids: Sequence[int], request: Request, sampling: SamplingParams, stop_ids: Collection[int]
) -> Stop | None:
    """Return why a completion with these ids has stopped, or None if it goes on."""
    if ids[-1] in stop_ids or ids[-1] in request.stop_ids or (sampling.stop and sampling.stop.end(ids)):
        return "end"
    return "length" if len(ids) == request.limit(sampling) else None


def cut_at_stop(completion: Completion, sampling: SamplingParams) -> Completion:
    """Return a server's completion up to where it stops by our rules, which a server may have run past."""
    ids: list[int] = []
    for token in completion.ids:
        ids.append(token)
        if stop := stop_of(ids, completion.request, sampling, ()):
            return replace(completion, ids=ids, logprobs=completion.logprobs[: len(ids)], stop=stop)
    return completion
