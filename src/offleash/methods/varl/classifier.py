"""Two ways to tell a human's text from the policy's: a linear probe on a frozen model, or a fine-tuned model."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from offleash.engine.weights import load_moments, moments_of
from offleash.methods.varl.encoder import Encoder, Example

_PENALTY, _ITERATIONS, _CACHED_TEXTS = 0.1, 30, 8192
_HEAD_LR_FACTOR = 20


class LinearProbe:
    """A logistic regression on the middle layer's states, which each step fits anew.

    Its L2 penalty keeps it unsure, so that it still ranks outputs when it can tell all of them from a human's.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._weight, self._bias = torch.zeros(encoder.hidden_size), torch.zeros(())
        self._state_of = lru_cache(_CACHED_TEXTS)(self._encode)

    def probabilities(self, examples: Sequence[Example]) -> list[float]:
        """Return the probability that each example is human."""
        return [(self._state_of(each.text) @ self._weight + self._bias).sigmoid().item() for each in examples]

    def step(self, human: Sequence[Example], policy: Sequence[Example]) -> float:
        """Minimise the cross-entropy plus the penalty, on standardised states, and return that cross-entropy."""
        states = torch.stack([self._state_of(each.text) for each in (*human, *policy)])
        labels = torch.tensor([1.0] * len(human) + [0.0] * len(policy))
        mean, std = states.mean(0), states.std(0) + 1e-6
        standardised = (states - mean) / std
        weight, bias = (torch.zeros_like(each, requires_grad=True) for each in (self._weight, self._bias))
        optimiser = torch.optim.LBFGS([weight, bias], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

        def cross_entropy() -> Tensor:
            return nn.functional.binary_cross_entropy_with_logits(standardised @ weight + bias, labels)

        def penalised() -> Tensor:
            optimiser.zero_grad()
            loss = cross_entropy() + weight.square().sum() * _PENALTY / 2
            loss.backward()
            return loss

        optimiser.step(penalised)
        self._weight = weight.detach() / std
        self._bias = bias.detach() - mean @ self._weight
        return cross_entropy().item()

    def state(self) -> dict[str, Tensor]:
        return {"weight": self._weight, "bias": self._bias}

    def load(self, state: Mapping[str, Tensor]) -> None:
        self._weight, self._bias = state["weight"], state["bias"]

    @torch.no_grad()
    def _encode(self, text: str) -> Tensor:
        """Read the text alone, since its rounding in a batch would keep a resumed run from being exact."""
        [(_, states)] = self._encoder.passes([Example("", text)], middle_layer=True)
        return states[0].cpu()


class FineTuned:
    """The whole model learns, with a binary head on its last layer."""

    def __init__(self, encoder: Encoder, lr: float) -> None:
        self._encoder, body = encoder, encoder.body.requires_grad_(True)
        self._head = nn.Linear(encoder.hidden_size, 1, device="meta").to_empty(device=body.device)
        for weight in self._head.parameters():
            nn.init.zeros_(weight)  # It starts undecided, so that it favours nothing by chance.
        self._trained = dict(nn.ModuleDict({"body": body, "head": self._head}).named_parameters())
        groups: list[dict[str, Any]] = [
            {"params": list(body.parameters())},
            {"params": list(self._head.parameters()), "lr": lr * _HEAD_LR_FACTOR},
        ]
        self._optimiser = torch.optim.AdamW(groups, lr, weight_decay=0, fused=True)

    @torch.no_grad()
    def probabilities(self, examples: Sequence[Example]) -> list[float]:
        """Return the probability that each example is human. Equal examples get exactly the same."""
        found = {
            example: value
            for batch, logits in self._logits(list(dict.fromkeys(examples)))
            for example, value in zip(batch, logits.sigmoid().tolist(), strict=True)
        }
        return [found[example] for example in examples]

    def step(self, human: Sequence[Example], policy: Sequence[Example]) -> float:
        """Take one optimiser step on the cross-entropy, and return that loss."""
        examples, total = [*human, *policy], 0.0
        signs = iter([1.0] * len(human) + [-1.0] * len(policy))
        for batch, logits in self._logits(examples):
            margins = logits * logits.new_tensor([next(signs) for _ in batch])
            loss = -nn.functional.logsigmoid(margins).sum() / len(examples)
            loss.backward()
            total += loss.item()
        if nn.utils.clip_grad_norm_(self._trained.values(), 1.0).isfinite():
            self._optimiser.step()
        self._optimiser.zero_grad()
        return total

    def state(self) -> dict[str, Tensor]:
        return self._trained | moments_of(self._optimiser, self._trained)

    @torch.no_grad()
    def load(self, state: Mapping[str, Tensor]) -> None:
        for name, weight in self._trained.items():
            weight.copy_(state[name])
        load_moments(self._optimiser, self._trained, (item for item in state.items() if ":" in item[0]))

    def _logits(self, examples: Sequence[Example]) -> Iterator[tuple[list[Example], Tensor]]:
        return ((batch, self._head(states)[:, 0]) for batch, states in self._encoder.passes(examples))


Classifier = LinearProbe | FineTuned
