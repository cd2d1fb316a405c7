"""A learner scores tokens under any context, and takes optimiser steps on terms.

Its public methods split the work over the ranks of the worker group. Each rank then runs the private method
of the same name on its own share.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from offleash.engine.devices import if_out_of_memory
from offleash.engine.distributed.placement import Placement, Replicas
from offleash.engine.distributed.sharding import whole
from offleash.engine.optimisers import (
    keep_loss_scale,
    loss_scale,
    make_optimiser,
    over_adams_denominator,
    swap_with_averages,
    update_averages,
)
from offleash.engine.packing import Continuation, even_runs
from offleash.engine.passes import Logprobs, scoring_passes, state_passes, top_token_passes
from offleash.engine.policy import Policy
from offleash.engine.sketch import count_sketch
from offleash.engine.terms import Scores, Term, TopTokens
from offleash.records.problem import Problem
from offleash.records.sketches import Sketches

_NO_PROBLEM = Problem("", "")
_SMALLEST_LOSS_SCALE = 2**-12
_SMALLER_PASSES = (
    "Lower --batch-tokens, or add --activation-checkpointing. A pass holds one whole rollout at least, so for "
    "very long ones lower --max-new-tokens."
)
_SMALLER_STATE = "Train with --lora-rank, --optim adafactor or, on several GPUs, --sharded."


def continuation_of(term: Term) -> Continuation:
    rollout = term.rollout
    watches = term.loss.watches(rollout.own_ids)
    return Continuation(
        term.context or rollout.prompt_ids, rollout.ids, rollout.by_policy, watches, term.loss.candidates()
    )


@dataclass
class Update:
    loss: float = 0.0
    grad_norm: float = 0.0
    applied: bool = False
    """False if no term had a weight, or if the gradient was zero or not finite."""
    token_metrics: defaultdict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    sketch: Sketches | None = None
    """Of the gradient before clipping, if the learner sketches its steps."""


@dataclass(frozen=True)
class Sketched:
    sketch: Sketches
    loss: float
    norm: float
    """Of the gradient itself, not of its sketch."""
    parameters: int
    for_adam: Sketches | None = None
    """A sketch of the gradient divided by Adam's √v̂, if that was asked for."""


class Learner:
    def __init__(
        self,
        weights: Policy | Placement,
        *,
        temperature: float = 1.0,
        batch_tokens: int = 512,
        max_grad_norm: float = 1.0,
        optim: str = "adamw",
        weight_decay: float = 0.0,
        beta2: float = 0.999,
        importance_cap: float | None = None,
        sketches_steps: bool = False,
        averages_weights: bool = False,
    ) -> None:
        """Set `importance_cap` if the sampler's probabilities are not exactly the learner's."""
        self.placement: Placement = Replicas(weights) if isinstance(weights, Policy) else weights
        self.policy = self.placement.policy
        self.trained = self.placement.trained
        self.workers = self.placement.workers
        self.optimiser = make_optimiser(optim, self.trained.values(), beta2, weight_decay)
        self.version = 0
        """Rises whenever the weights change."""
        self.temperature, self.batch_tokens = temperature, batch_tokens
        self._max_grad_norm, self._importance_cap = max_grad_norm, importance_cap
        self._sketches_steps, self._averages_weights = sketches_steps, averages_weights
        self.workers.register(self)

    def frozen_copy(self) -> "Learner":
        """Return a learner that keeps the current weights, such as a reference for the KL penalty."""
        return self.workers.first(self, Learner._frozen_copy, [()] * self.workers.count)

    def swap_with_average(self) -> None:
        """Exchange the weights and their average over the steps, if the learner keeps one."""
        if self._averages_weights and self.optimiser.state:
            self.workers.all(self, Learner._swap_with_average)
            self.version += 1

    def score(
        self,
        continuations: Iterable[Continuation],
        temperature: float | None = None,
        batch_tokens: int | None = None,
    ) -> Logprobs:
        """Return the log-probabilities of each continuation's scored tokens, without gradients."""
        temperature, batch_tokens = temperature or self.temperature, batch_tokens or self.batch_tokens
        shares = [(share, temperature, batch_tokens) for share in self._split_over_ranks(continuations)]
        return {key: value for part in self.workers.each(self, Learner._score, shares) for key, value in part}

    def top_tokens(
        self, continuations: Sequence[Continuation], count: int, temperature: float | None = None
    ) -> list[TopTokens]:
        """Return this many of the likeliest tokens at the place of each continuation's scored tokens."""
        runs = even_runs(continuations, lambda each: len(each.ids), self.workers.count)
        shares = [(share, count, temperature or self.temperature) for share in runs]
        parts = self.workers.each(self, Learner._top_tokens, shares)
        return [each for part in parts for each in part]

    def mean_states(self, sequences: Sequence[tuple[int, ...]], layers: Sequence[int]) -> Tensor:
        """Return the mean of each sequence's hidden states after its first, as [sequences, layers, width].

        Layer 0 is the embedding.
        """
        shares = [(share, layers) for share in even_runs(sequences, len, self.workers.count)]
        return torch.cat(self.workers.each(self, Learner._mean_states, shares))

    @property
    def trusts_sampler(self) -> bool:
        """Return whether the sampler's log-probabilities can be used as this learner's own."""
        return self._importance_cap is None

    def needs_old(self, term: Term) -> bool:
        """Return whether the term needs log-probabilities under the weights that its batch started from."""
        return term.matters and (term.loss.needs_old or bool(self._importance_cap and term.sampled))

    def step(
        self, terms: Sequence[Term], lr: float, old: Logprobs | None = None, reference: Logprobs | None = None
    ) -> Update:
        """Take one optimiser step on the sum of the terms' losses over the sum of their sizes."""
        shares = []
        for own in self._terms_by_rank(terms):
            keys = _by_continuation(own) if old or reference else ()
            own_old = {key: old[key] for key in keys if old and key in old}
            own_reference = {key: reference[key] for key in keys if reference and key in reference}
            shares.append((own, lr, own_old, own_reference, _denominator(terms)))
        update, *others = self.workers.each(self, Learner._step, shares)
        for other in others:
            update.loss += other.loss
            for name, values in other.token_metrics.items():
                update.token_metrics[name] += values
        self.version += update.applied
        return update

    def cosine(self, terms: Sequence[Term], others: Sequence[Term]) -> float | None:
        """Return the cosine between the gradients of two sets of terms, or None if either is 0 or not finite."""
        shares = zip(self._terms_by_rank(terms), self._terms_by_rank(others), strict=True)
        return self.workers.first(self, Learner._cosine, list(shares))

    def sketch(self, terms: Sequence[Term], *, for_adam: bool = False) -> Sketched:
        """Return a sketch of the gradient of the terms' summed loss, without taking a step."""
        asked = [(own, for_adam) for own in self._terms_by_rank(terms)]
        shares = self.workers.each(self, Learner._sketch, asked)
        return replace(shares[0], loss=math.fsum(share.loss for share in shares))

    @if_out_of_memory("in the update", _SMALLER_PASSES)
    def accumulate(
        self,
        terms: Sequence[Term],
        old: Logprobs | None = None,
        reference: Logprobs | None = None,
        denominator: float | None = None,
    ) -> Update:
        """Add the terms' gradient to this rank's. Without `old`, take the current policy as the old one."""
        work, denominator = _by_continuation(terms), denominator or _denominator(terms)
        losses, token_metrics = [], defaultdict(list)
        with closing(scoring_passes(self.placement, work, self.temperature, self.batch_tokens)) as passes:
            for batch in passes:
                parts = []
                for key, logprobs in batch.items():
                    scores = Scores.of(
                        logprobs,
                        sum(key.scored),
                        len(key.watches),
                        (old or {}).get(key),
                        (reference or {}).get(key),
                    )
                    for term in work.get(key, ()):
                        loss, read = term.evaluate(scores, self._importance_cap)
                        parts.append(loss)
                        for name, values in read.items():
                            token_metrics[name].append(values.detach().float())
                # A filler micro-batch has no terms, but FSDP still needs its backward pass.
                loss = torch.stack(parts or [0 * logprobs.sum()]).sum() / denominator
                loss.backward()
                losses.append(loss.detach())
        update = Update(sum(loss.item() for loss in losses))
        for name, of_terms in token_metrics.items():
            update.token_metrics[name].append(torch.cat(of_terms).cpu())
        return update

    def _split_over_ranks(self, continuations: Iterable[Continuation]) -> list[list[Continuation]]:
        """Give each rank about as many tokens, while splitting as few groups as possible between ranks."""
        groups = defaultdict(list)
        for continuation in dict.fromkeys(continuations):
            groups[continuation.prompt].append(continuation)
        in_groups = [continuation for group in groups.values() for continuation in group]
        return even_runs(in_groups, lambda continuation: len(continuation.ids), self.workers.count)

    def _terms_by_rank(self, terms: Sequence[Term]) -> list[Sequence[Term]]:
        if self.workers.count == 1:
            return [terms]
        work = _by_continuation(terms)
        # The problem is not sent to the ranks: its columns may be large or unpicklable, and no loss reads them.
        return [
            [
                replace(term, rollout=replace(term.rollout, problem=_NO_PROBLEM))
                for key in keys
                for term in work[key]
            ]
            for keys in self._split_over_ranks(work)
        ]

    def _frozen_copy(self) -> "Learner":
        return Learner(self.placement.frozen(), temperature=self.temperature, batch_tokens=self.batch_tokens)

    def _swap_with_average(self) -> None:
        swap_with_averages(self.optimiser)
        self.placement.refresh()

    @torch.no_grad()
    @if_out_of_memory("while scoring rollouts", "Lower --batch-tokens.")
    def _score(
        self, continuations: Sequence[Continuation], temperature: float, batch_tokens: int
    ) -> list[tuple[Continuation, Tensor]]:
        passes = scoring_passes(self.placement, continuations, temperature, batch_tokens)
        scored = {key: logprobs for batch in passes for key, logprobs in batch.items()}
        return [(key, scored[key].to("cpu", copy=True)) for key in continuations]

    @torch.no_grad()
    @if_out_of_memory("while scoring rollouts", "Lower --batch-tokens.")
    def _top_tokens(
        self, continuations: Sequence[Continuation], count: int, temperature: float
    ) -> list[TopTokens]:
        return top_token_passes(self.placement, continuations, count, temperature, self.batch_tokens)

    @torch.no_grad()
    def _mean_states(self, sequences: Sequence[tuple[int, ...]], layers: Sequence[int]) -> Tensor:
        return state_passes(self.placement, sequences, layers, self.batch_tokens)

    def _cosine(self, terms: Sequence[Term], others: Sequence[Term]) -> float | None:
        (first, _), (second, _) = map(self._gradient, (terms, others))

        def dot(left: dict[str, Tensor], right: dict[str, Tensor]) -> float:
            return math.fsum(whole((left[name] * right[name]).sum()).item() for name in left if name in right)

        scale = math.sqrt(dot(first, first) * dot(second, second))
        return dot(first, second) / scale if 0 < scale < math.inf else None

    def _sketch(self, terms: Sequence[Term], for_adam: bool) -> Sketched:
        gradients, loss = self._gradient(terms)
        norm = whole(torch.nn.utils.get_total_norm(gradients.values())).item()
        scaled = (
            count_sketch(over_adams_denominator(self.optimiser, self.trained, gradients))
            if for_adam
            else None
        )
        return Sketched(
            count_sketch(gradients), loss, norm, sum(each.numel() for each in self.trained.values()), scaled
        )

    def _gradient(self, terms: Sequence[Term]) -> tuple[dict[str, Tensor], float]:
        try:
            update, _ = self._backward(terms, None, None, 1.0)
            return self._gradients(), update.loss
        finally:
            self.optimiser.zero_grad()

    def _backward(
        self, terms: Sequence[Term], old: Logprobs | None, reference: Logprobs | None, denominator: float
    ) -> tuple[Update, float]:
        """Put the gradient of all ranks on the trained weights, and also return the loss scale that it took.

        float16 would round small gradients to 0, so its loss is scaled up. After an overflow the same terms are
        tried at a lower scale, and no step is lost.
        """
        scale = loss_scale(self.optimiser) if self.placement.precision == torch.float16 else None
        while True:
            update = self.accumulate(terms, old, reference, denominator / (scale or 1))
            self.placement.reduce_gradients()
            if scale is None or not (gradients := list(self._gradients().values())):
                return update, scale or 1
            torch._foreach_div_(gradients, scale)
            if whole(torch.nn.utils.get_total_norm(gradients)).isfinite() or scale < _SMALLEST_LOSS_SCALE:
                return replace(update, loss=update.loss / scale), scale
            self.optimiser.zero_grad()
            scale /= 8

    def _gradients(self) -> dict[str, Tensor]:
        return {name: weight.grad for name, weight in self.trained.items() if weight.grad is not None}

    def _step(
        self, terms: Sequence[Term], lr: float, old: Logprobs, reference: Logprobs, denominator: float
    ) -> Update:
        try:
            update, scale = self._backward(terms, old, reference, denominator)
            if self._gradients():
                update.sketch = count_sketch(self._gradients()) if self._sketches_steps else None
                norm = torch.nn.utils.clip_grad_norm_(self.trained.values(), self._max_grad_norm or math.inf)
                update.grad_norm = whole(norm).item()
                update.applied = 0 < update.grad_norm < math.inf
            if update.applied:
                self.optimiser.param_groups[0]["lr"] = lr
                with if_out_of_memory("for the optimiser's state", _SMALLER_STATE):
                    self.optimiser.step()
                    if self._averages_weights:
                        update_averages(self.optimiser)
                if self.placement.precision == torch.float16:
                    keep_loss_scale(self.optimiser, scale)
                self.placement.refresh()
            return update
        finally:
            self.optimiser.zero_grad()


def _by_continuation(terms: Iterable[Term]) -> dict[Continuation, list[Term]]:
    work = defaultdict(list)
    for term in terms:
        if term.matters:
            work[continuation_of(term)].append(term)
    return work


def _denominator(terms: Iterable[Term]) -> float:
    return math.fsum(term.size for term in terms) or 1.0
