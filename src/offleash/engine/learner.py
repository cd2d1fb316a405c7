"""A learner scores tokens under any context, and takes optimiser steps on terms."""

import copy
import math
from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import torch
from torch import Tensor

from offleash.engine import matmul
from offleash.engine.lean import lean_forwards, sparse_embedding_gradient, swapped
from offleash.engine.packing import Continuation, filled, micro_batches, pack
from offleash.engine.policy import Policy
from offleash.engine.sharding import Peers, whole
from offleash.engine.terms import Scores, Term

Logprobs = Mapping[Continuation, Tensor]

# A process without work must still take part in each pass over sharded weights.
_FILLER = Continuation((0,), (0,), (True,))


def continuation_of(term: Term) -> Continuation:
    rollout = term.rollout
    return Continuation(term.context or rollout.prompt_ids, rollout.ids, rollout.by_policy)


@dataclass
class Update:
    loss: float = 0.0
    grad_norm: float = 0.0
    applied: bool = False
    """False where no term had a weight, or the gradient was not finite."""
    readings: defaultdict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))


class Learner:
    def __init__(
        self,
        policy: Policy,
        *,
        temperature: float = 1.0,
        batch_tokens: int = 512,
        max_grad_norm: float = 1.0,
        weight_decay: float = 0.0,
        beta2: float = 0.999,
    ) -> None:
        self.policy = policy
        self.trained = {
            name: weight for name, weight in policy.model.named_parameters() if weight.requires_grad
        }
        self.optimiser = torch.optim.AdamW(
            [{"params": list(self.trained.values())}],
            betas=(0.9, beta2),
            weight_decay=weight_decay,
            fused=True,
        )
        self._temperature, self._batch_tokens, self._max_grad_norm = temperature, batch_tokens, max_grad_norm
        self._peers = Peers(policy)

    def frozen_copy(self) -> "Learner":
        """The policy as it is now. Weights that are not trained are shared, so with LoRA this costs little."""
        shared = {id(weight): weight for weight in self.policy.parameters() if not weight.requires_grad}
        policy = copy.deepcopy(self.policy, shared).requires_grad_(False)
        return Learner(policy, temperature=self._temperature, batch_tokens=self._batch_tokens)

    @torch.no_grad()
    def score(self, continuations: Iterable[Continuation]) -> Logprobs:
        return {key: logprobs for batch in self._passes(continuations) for key, logprobs in batch.items()}

    @torch.no_grad()
    def mean_states(self, sequences: Sequence[tuple[int, ...]], layers: Sequence[int]) -> Tensor:
        """Hidden states, averaged over each sequence: [sequences, layers, width]. Layer 0 is the embedding."""
        with swapped(matmul.for_training(self.policy)):
            batches = filled(sequences, len, self._batch_tokens)
            return torch.cat([self.policy.mean_states(batch, layers).cpu() for batch in batches])

    def accumulate(
        self, terms: Sequence[Term], old: Logprobs | None = None, reference: Logprobs | None = None
    ) -> Update:
        """Add the terms' gradient to the weights'. Without `old`, the weights are those that sampled."""
        denominator = self._peers.sum(math.fsum(term.size for term in terms)) or 1.0
        work: defaultdict[Continuation, list[Term]] = defaultdict(list)
        for term in terms:
            if term.matters:
                work[continuation_of(term)].append(term)
        update = Update()
        with closing(self._passes(work)) as passes:
            for batch in passes:
                losses = []
                for key, logprobs in batch.items():
                    scores = Scores(
                        logprobs, (old or {}).get(key, logprobs.detach()), (reference or {}).get(key)
                    )
                    losses += [_loss(term, scores, update) for term in work.get(key, ())] or [
                        0 * logprobs.sum()
                    ]
                loss = torch.stack(losses).sum() / denominator
                (loss * self._peers.count).backward()  # FSDP averages gradients, and these must add up.
                update.loss += loss.item()
        update.loss = self._peers.sum(update.loss)
        return update

    def step(
        self, terms: Sequence[Term], lr: float, old: Logprobs | None = None, reference: Logprobs | None = None
    ) -> Update:
        try:
            update = self.accumulate(terms, old, reference)
            if any(weight.grad is not None for weight in self.trained.values()):
                norm = torch.nn.utils.clip_grad_norm_(self.trained.values(), self._max_grad_norm or math.inf)
                update.grad_norm = whole(norm).item()
                update.applied = 0 < update.grad_norm < math.inf
            if update.applied:
                self.optimiser.param_groups[0]["lr"] = lr
                self.optimiser.step()
            return update
        finally:
            self.optimiser.zero_grad()

    def _passes(self, continuations: Iterable[Continuation]) -> Generator[Logprobs, None, None]:
        """Each batch's log-probabilities. The caller runs its backward pass before it asks for the next."""
        runs = list(micro_batches(dict.fromkeys(continuations), self._batch_tokens))
        passes = sum(map(len, runs))
        runs += [[[_FILLER]]] * (self._peers.max(passes) - passes)
        # FSDP allows one backward pass for each forward pass, so there a split group reads its prompt again.
        alone = self._peers.count == 1
        with ExitStack() as stack:
            stack.enter_context(swapped({**matmul.for_training(self.policy), **lean_forwards(self.policy)}))
            if alone and runs and torch.is_grad_enabled():
                stack.enter_context(
                    sparse_embedding_gradient(self.policy.language_model.get_input_embeddings())
                )
            for run in runs:
                held = self.policy.hold(run[0][0].prompt[:-1]) if alone and len(run) > 1 else None
                for batch in run:
                    logprobs = self.policy(pack(batch, self.policy.device, held), self._temperature)
                    yield dict(
                        zip(batch, logprobs.split([sum(member.scored) for member in batch]), strict=True)
                    )
                if held:
                    held.backward()


def _loss(term: Term, scores: Scores, update: Update) -> Tensor:
    losses, readings = term.loss(scores, scores.current.new_tensor(term.weight))
    sampled = [logprob for turn in term.rollout.turns for logprob in turn.logprobs or ()]
    if sampled and term.context is None and term.loss.needs_old:
        readings["sampling/sampling_logp_difference/mean"] = (
            scores.old - scores.old.new_tensor(sampled)
        ).abs()
    for name, values in readings.items():
        update.readings[name].append(values.detach().float())
    return losses.sum()
