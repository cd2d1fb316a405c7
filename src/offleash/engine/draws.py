"""What a sampler is asked for and what it gives, and the choice of one token from logits."""

from collections.abc import Collection, Generator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from offleash.records.rollout import Stop


@dataclass(frozen=True)
class Sampling:
    """All that shapes a sample. Nothing is inherited from the model's generation config."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    seed: int


@dataclass
class Draw:
    """One completion in the making. Its random stream is its own, so its batch does not decide its tokens."""

    request: Request
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    total_entropy: float = 0.0
    stop: Stop | None = None

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(self.request.seed)


class Sampler(Protocol):
    def sample(self, requests: Sequence[Request], sampling: Sampling) -> Generator[Draw, None, None]:
        """A finished draw for each request, in order. Requests with one prompt should be neighbours."""


def extend(draws: Sequence[Draw], logits: Tensor, sampling: Sampling, stop_ids: Collection[int]) -> None:
    """Add a token to each draw, from its row of logits."""
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    # The floor keeps 0·ln 0 and denormal numbers, which are slow, out of what follows.
    logprobs = logits.log_softmax(-1).clamp_(min=-70)
    probabilities = logprobs.exp()
    entropies = -(probabilities[:, None] @ logprobs[:, :, None]).flatten()
    if not entropies.isfinite().all():
        raise FloatingPointError("the model's logits are not finite")
    if sampling.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        cumulative = _truncated(probabilities, sampling).cumsum_(-1)
        uniforms = logits.new_tensor([[draw.random.random(dtype=np.float32)] for draw in draws])
        tokens = torch.searchsorted(cumulative, uniforms * cumulative[:, -1:], right=True)
    chosen = logprobs.gather(1, tokens).flatten()
    for draw, token, logprob, entropy in zip(
        draws, tokens.flatten().tolist(), chosen.tolist(), entropies.tolist(), strict=True
    ):
        draw.ids.append(token)
        draw.logprobs.append(logprob)
        draw.total_entropy += entropy
        if token in stop_ids:
            draw.stop = "end"
        elif len(draw.ids) == sampling.max_new_tokens:
            draw.stop = "length"


def _truncated(probabilities: Tensor, sampling: Sampling) -> Tensor:
    """Top-k, and then top-p of what is left."""
    if not sampling.top_k and sampling.top_p == 1:
        return probabilities
    vocabulary = probabilities.shape[1]
    likeliest, words = probabilities.topk(min(sampling.top_k or vocabulary, vocabulary))
    if sampling.top_p < 1:
        before = likeliest.cumsum(-1) - likeliest
        likeliest = likeliest * (before < sampling.top_p * likeliest.sum(-1, keepdim=True))
    return torch.zeros_like(probabilities).scatter_(1, words, likeliest)
