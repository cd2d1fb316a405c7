"""Choosing the next tokens from logits, without synchronising with the device.

A token is found by inverting the cumulative distribution in two levels: first a block of the vocabulary, then a
token within it. That picks the same token as one long cumulative sum, which is slow and rounds more.
"""

import torch
from torch import Tensor
from torch.nn import functional

from offleash.engine.sampling.base import NextToken, SamplingParams

_BLOCK = 256
_LOGITS_IN_A_CPUS_CACHE = 2**17
# The floor avoids 0·ln 0 and denormal numbers, which are slow.
_FLOOR = -70


def choose(logits: Tensor, rows: Tensor, uniforms: Tensor, sampling: SamplingParams) -> NextToken:
    """Choose a token for each uniform number, from the row of logits that `rows` names. This overwrites the logits."""
    at_once = max(torch.get_num_threads(), _LOGITS_IN_A_CPUS_CACHE // logits.shape[1])
    parts = logits.split(at_once) if logits.is_cpu else [logits]
    totals, entropies = torch.cat([_exponentiate_(part, sampling.temperature) for part in parts], 1)
    odds = logits
    if sampling.temperature == 0:
        tokens = odds.argmax(-1)[rows]
    else:
        tokens = _invert_in_two_levels(_truncated(odds, sampling), rows, uniforms)
    return NextToken(tokens, (odds[rows, tokens] / totals[rows]).log_(), entropies[rows])


def _exponentiate_(logits: Tensor, temperature: float) -> Tensor:
    """Replace the logits with each token's odds against the likeliest, and return each row's total and entropy."""
    log_odds = logits - logits.amax(-1, keepdim=True)
    if temperature not in (0, 1):
        log_odds /= temperature
    odds = torch.exp(log_odds.clamp_(min=_FLOOR), out=logits)
    totals = odds.sum(-1)
    return torch.stack([totals, totals.log() - log_odds.mul_(odds).sum(-1) / totals])


def _invert_in_two_levels(odds: Tensor, rows: Tensor, uniforms: Tensor) -> Tensor:
    vocabulary = odds.shape[1]
    if vocabulary % _BLOCK:
        odds = functional.pad(odds, (0, -vocabulary % _BLOCK))
    blocks = odds.unflatten(1, (-1, _BLOCK))
    block, within_block = _invert(blocks.sum(-1)[rows], uniforms)
    token, _ = _invert(blocks[rows, block], within_block)
    return (block * _BLOCK + token).clamp_(max=vocabulary - 1)


def _invert(weights: Tensor, quantiles: Tensor) -> tuple[Tensor, Tensor]:
    """Return the bin that holds each row's quantile, and how far into that bin it lies, from 0 to 1."""
    ends = weights.cumsum(-1)
    # A quantile that rounding has brought to 1 would lead past the last bin with any weight.
    targets = (quantiles.clamp(0, 1 - 2**-23)[:, None] * ends[:, -1:]).contiguous()
    # Only weights that are not finite lead past the end.
    bins = torch.searchsorted(ends, targets, right=True).clamp_(max=weights.shape[1] - 1)
    return bins[:, 0], 1 - ((ends.gather(1, bins) - targets) / weights.gather(1, bins))[:, 0]


def _truncated(odds: Tensor, sampling: SamplingParams) -> Tensor:
    """Apply top-k, and then top-p to what is left."""
    if not sampling.top_k and sampling.top_p == 1:
        return odds
    vocabulary = odds.shape[1]
    likeliest, tokens = odds.topk(min(sampling.top_k or vocabulary, vocabulary))
    if sampling.top_p < 1:
        before = likeliest.cumsum(-1) - likeliest
        likeliest = likeliest * (before < sampling.top_p * likeliest.sum(-1, keepdim=True))
    return torch.zeros_like(odds).scatter_(1, tokens, likeliest)
