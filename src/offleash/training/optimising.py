"""Turning one batch of terms into one or several optimiser steps."""

import math
from collections.abc import Sequence

from offleash.engine.averaging import with_top_tokens
from offleash.engine.learner import Learner, Update, continuation_of
from offleash.engine.terms import Term
from offleash.settings import OptimiserSettings, TrainSettings
from offleash.training.auto_lr import Steering
from offleash.training.stage import Stage, Step


def train_on(
    terms: Sequence[Term],
    step: Step,
    stage: Stage,
    settings: TrainSettings,
    scheduled: float,
    steering: Steering | None,
) -> tuple[float, list[Update], Steering | None]:
    """Return the learning rate, the updates and the state of `--lr auto`. `scheduled` is the schedule's factor."""
    learner, steers = step.models.policy, settings.lr == "auto"
    terms = with_top_tokens(terms, step.models.average)
    imitates = any(term.rollout.role == "demonstration" for term in terms)
    policy = learner.policy
    state = steering or Steering.first(imitates=imitates, has_adapter=policy.has_adapter, width=policy.width)
    rate = state.rate * bool(stage.lr_factor) if settings.lr == "auto" else settings.lr * stage.lr_factor
    measurement = state.measurement(terms, steers=steers)
    before = learner.score(measurement.tokens) if measurement else {}
    updates = optimise(
        learner, step.models.reference, parts_of(terms, stage.batch, settings), rate * scheduled
    )
    if not (rate and any(update.applied for update in updates)):
        return rate * scheduled, updates, steering
    change = None
    if measurement:
        measured = measurement.change(
            before, learner.score(before), same_weights_sampled=not settings.overlap
        )
        step.record({"logprob_change": measured})
        change = measured / scheduled
        if not steers and change < state.aims.barely:
            step.progress.note(f"At --lr {settings.lr:g} a step barely moves this model. Try --lr auto.")
    return rate * scheduled, updates, state.after(change, updates[0].loss)


def parts_of(terms: Sequence[Term], batch: int | None, settings: OptimiserSettings) -> list[list[Term]]:
    """Return the terms of each optimiser step. A stage may fix the rollouts in one with its `batch`."""
    if batch:
        return _split(terms, math.ceil(len({term.rollout.key for term in terms}) / batch))
    return _split(terms, settings.minibatches) * settings.passes


def optimise(
    learner: Learner, reference: Learner | None, parts: Sequence[Sequence[Term]], lr: float
) -> list[Update]:
    # The first update starts from the weights that sampled, so it needs no pass of its own to know them.
    old = learner.score(
        continuation_of(term) for part in parts[1:] for term in part if learner.needs_old(term)
    )
    for_reference = [
        continuation_of(term) for part in parts for term in part if term.matters and term.loss.needs_reference
    ]
    reference_logprobs = reference.score(for_reference) if reference else None
    return [
        learner.step(part, lr, old if index else None, reference_logprobs) for index, part in enumerate(parts)
    ]


def _split(terms: Sequence[Term], count: int) -> list[list[Term]]:
    """Split the rollouts evenly and in order, and keep each rollout's terms together."""
    places = {key: place for place, key in enumerate(dict.fromkeys(term.rollout.key for term in terms))}
    count = max(1, min(count, len(places)))
    parts: list[list[Term]] = [[] for _ in range(count)]
    for term in terms:
        parts[places[term.rollout.key] * count // len(places)].append(term)
    return parts
