"""TRL's loss, as terms. Each rollout has size 1, and its weight carries the `loss_type`'s normalisation."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import TYPE_CHECKING

from offleash.engine.terms import Clipped, Loss, ReferenceKL, Scores, Term, TokenMetrics
from offleash.methods.cispo import CappedImportance
from offleash.methods.gspo import SequenceClipped
from offleash.records.rollout import Group, Rollout
from offleash.records.seeds import derive_seed
from offleash.training.rewards.centring import centred
from offleash.trl.config import GRPOConfig

if TYPE_CHECKING:
    from torch import Tensor

_Values = list[float | None]


@dataclass(frozen=True)
class ImportanceWeightedKL(ReferenceKL):
    """The KL estimate times π/π_old. That factor has a gradient even where it is 1."""

    needs_old = True

    def __call__(self, scores: Scores, weights: "Tensor") -> tuple["Tensor", TokenMetrics]:
        ratio = scores.log_ratio.exp()
        losses, metrics = super().__call__(scores, weights)
        return losses * ratio, {"kl": metrics["kl"] * ratio}


def objective(args: GRPOConfig, groups: Sequence[Group]) -> list[Term]:
    pairs = list(
        zip((rollout for group in groups for rollout in group), _advantages(args, groups), strict=True)
    )

    def length(rollout: Rollout) -> int:
        is_cut_off = rollout.truncated and len(rollout.ids) >= args.max_completion_length
        return 0 if args.mask_truncated_completions and is_cut_off else rollout.length

    # TRL deals the completions to optimiser steps at random, and to a step's micro-batches by length.
    micro = args.per_device_train_batch_size
    per_step = micro * args.gradient_accumulation_steps
    if args.steps_per_generation != args.gradient_accumulation_steps or args.world_size > 1:
        random.Random(derive_seed(args.seed, pairs[0][0].key)).shuffle(pairs)
    mean_length = fmean(length(rollout) for rollout, _ in pairs)
    loss, kl = _policy_loss(args), ImportanceWeightedKL() if args.use_bias_correction_kl else ReferenceKL()
    terms = []
    for start in range(0, len(pairs), per_step):
        part = pairs[start : start + per_step]
        if args.loss_type == "bnpo":
            part.sort(key=lambda pair: length(pair[0]))
        for place, (rollout, advantage) in enumerate(part):
            first = place - place % micro
            divisor = {
                "grpo": length(rollout),
                "dr_grpo": args.max_completion_length,
                "bnpo": fmean(length(each) for each, _ in part[first : first + micro]),
                "luspo": 1,
            }.get(args.loss_type, mean_length)
            scale = 1 / divisor if length(rollout) else 0.0
            terms.append(Term(rollout, loss, advantage * scale, size=1))
            if args.beta:
                terms.append(Term(rollout, kl, args.beta * scale, size=0))
    return terms


def _policy_loss(args: GRPOConfig) -> Loss:
    if args.loss_type == "cispo":  # Here `epsilon_high` bounds the ratio itself.
        return CappedImportance(high=(5.0 if args.epsilon_high is None else args.epsilon_high) - 1)
    kind = SequenceClipped if args.importance_sampling_level == "sequence" else Clipped
    return kind(args.epsilon, args.epsilon if args.epsilon_high is None else args.epsilon_high)


def _advantages(args: GRPOConfig, groups: Sequence[Group]) -> list[float]:
    """A function's None adds nothing to the sum. Only a rollout that no function scores has no advantage."""
    normalises_each = args.multi_objective_aggregation == "normalize_then_sum"
    totals = [rewards(args, group, standardised=normalises_each) for group in groups]
    flat = [total for group in totals for total in group]
    if normalises_each:
        return [each or 0.0 for each in _centred(flat, by_std=True)]
    known = [total for total in flat if total is not None]
    scale = stdev(known) + 1e-4 if args.scale_rewards == "batch" and len(known) > 1 else 1.0
    by_std = args.scale_rewards in ("group", True)
    return [(each or 0.0) / scale for group in totals for each in _centred(group, by_std=by_std)]


def rewards(args: GRPOConfig, group: Group, *, standardised: bool = False) -> _Values:
    columns = [[rollout.scores[name] for rollout in group] for name in group[0].scores]
    if standardised:
        columns = [_centred(column, by_std=True) for column in columns]
    weights = args.reward_weights or [1.0] * len(columns)
    weighted = (
        [weight * score for weight, score in zip(weights, scores, strict=True) if score is not None]
        for scores in zip(*columns, strict=True)
    )
    return [sum(parts) if parts else None for parts in weighted]


def _centred(values: _Values, *, by_std: bool) -> _Values:
    known = iter(centred([value for value in values if value is not None], by_std=by_std))
    return [None if value is None else next(known) for value in values]
