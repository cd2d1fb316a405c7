"""The logit penalty of Lotfi et al. (arXiv 2606.00206), which makes markers less likely in decoding."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from offleash.engine.spellings import Spellings

_ANY, _NOTHING = -1, -2


@dataclass(frozen=True)
class LogitPenalty:
    """Subtracts `strength` from the logit of each marker."""

    strength: float
    spellings: Spellings
    """A marker of several tokens is penalised at the token that completes it."""

    @property
    def single_tokens(self) -> list[int]:
        """Return the spellings that are one token long, which are all that a server can penalise."""
        return [each[0] for each in self.spellings if len(each) == 1]


class Penaliser:
    """Applies the penalty to a batch, and tracks each row's latest tokens on the device."""

    def __init__(self, penalty: LogitPenalty, rows: Sequence[Sequence[int]], device: torch.device) -> None:
        width = max(map(len, penalty.spellings))
        self._strength = penalty.strength
        spelled = torch.tensor(
            [(_ANY,) * (width - len(each)) + each for each in penalty.spellings], device=device
        )
        self._starts, self._ends = spelled[:, :-1], spelled[:, -1]
        latest = [([_NOTHING] * width + list(ids[-width:]))[-width:] for ids in rows]
        self._latest = torch.tensor(latest, device=device)

    def __call__(self, logits: Tensor) -> Tensor:
        begun = ((self._latest[:, None, 1:] == self._starts) | (self._starts == _ANY)).all(-1)
        ends = self._ends.expand_as(begun)
        return logits.scatter_reduce(1, ends, logits.gather(1, ends) - self._strength * begun, "amin")

    def advance(self, tokens: Tensor) -> None:
        self._latest = torch.cat([self._latest[:, 1:], tokens[:, None]], 1)
