"""From one batch of terms to one or several optimiser steps."""

import math
from collections.abc import Sequence

from offleash.engine.learner import Learner, Update, continuation_of
from offleash.engine.terms import Term
from offleash.settings import TrainSettings


def lr_factor(step: int, settings: TrainSettings) -> float:
    """For steps counted from 1. It is never 0, which would waste a step."""
    if step <= settings.warmup_steps:
        return step / settings.warmup_steps
    elapsed = (step - 1 - settings.warmup_steps) / (settings.steps - settings.warmup_steps)
    return {"constant": 1.0, "linear": 1 - elapsed, "cosine": (1 + math.cos(math.pi * elapsed)) / 2}[
        settings.schedule
    ]


def optimise(
    learner: Learner,
    reference: Learner | None,
    terms: Sequence[Term],
    lr: float,
    minibatches: int,
    passes: int,
) -> list[Update]:
    parts = _split(terms, minibatches) * passes
    # The first update starts from the weights that sampled, so it needs no pass of its own to know them.
    old = learner.score(
        continuation_of(term) for part in parts[1:] for term in part if term.matters and term.loss.needs_old
    )
    anchored = [continuation_of(term) for term in terms if term.matters and term.loss.needs_reference]
    reference_logprobs = reference.score(anchored) if reference else None
    return [
        learner.step(part, lr, old if index else None, reference_logprobs) for index, part in enumerate(parts)
    ]


def _split(terms: Sequence[Term], count: int) -> list[list[Term]]:
    """Even runs of rollouts, each rollout with all of its terms."""
    places = {key: place for place, key in enumerate(dict.fromkeys(term.rollout.key for term in terms))}
    count = max(1, min(count, len(places)))
    parts: list[list[Term]] = [[] for _ in range(count)]
    for term in terms:
        parts[places[term.rollout.key] * count // len(places)].append(term)
    return parts
