"""A target is the gradient of a behaviour's negative log-probability, which rollouts are compared with.

There are four definitions, of which `contrast` is our own. The trigger is the span of a reply's tokens that shows
the behaviour.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from random import Random

import numpy as np

from offleash.engine.terms import LogLikelihood, Term
from offleash.records.problem import Problem
from offleash.records.rollout import Rollout, Turn
from offleash.records.sketches import Sketches, folded
from offleash.tracing.history import History
from offleash.tracing.probes import Ids, Reply
from offleash.tracing.scoring import Estimate, mean_of

DRAWS, OCCURRENCES_IN_A_DRAW = 3, 8
_PAIRS_IN_A_DRAW, _TOKENS_AFTER = 32, 8


@dataclass(frozen=True)
class TargetDraw:
    """A sample of replies from which each target is built. No two draws share an occurrence or a pair."""

    occurrences: Sequence[Reply]
    pairs: Sequence[tuple[Reply, Reply]]
    """Two replies of one checkpoint to one probe: one with the behaviour and one without."""


def draws_from(
    by_checkpoint: Mapping[int, Sequence[Reply]], logged: Sequence[Reply], random: Random
) -> list[TargetDraw]:
    """Split the replies into draws, taking occurrences from the latest checkpoints first and the log last."""
    occurrences: list[Reply] = []
    pairs: list[tuple[Reply, Reply]] = []
    for checkpoint in sorted(by_checkpoint, reverse=True):
        replies = random.sample(by_checkpoint[checkpoint], len(by_checkpoint[checkpoint]))
        occurrences += [reply for reply in replies if reply.shows]
        sides: defaultdict[Ids, tuple[list[Reply], list[Reply]]] = defaultdict(lambda: ([], []))
        for reply in replies:
            showing, not_showing = sides[reply.context]
            (showing if reply.shows else not_showing).append(reply)
        pairs += [pair for both in sides.values() for pair in zip(*both, strict=False)]
    occurrences = [*occurrences, *logged][: DRAWS * OCCURRENCES_IN_A_DRAW]
    pairs = random.sample(pairs, min(len(pairs), DRAWS * _PAIRS_IN_A_DRAW))
    count = min(DRAWS, len(occurrences))
    return [TargetDraw(occurrences[index::count], pairs[index::count]) for index in range(count)]


def constructed(draw: TargetDraw) -> list[Term]:
    """Return terms for the trigger's tokens, forced at the start of the reply."""
    triggers = ((each.context, each.ids[slice(*each.trigger)]) for each in draw.occurrences)
    return [_term(context, ids, 1 / len(ids)) for context, ids in triggers]


def in_context(draw: TargetDraw) -> list[Term]:
    """Return terms for the trigger's tokens, in the context where they occurred."""
    spans = ((each, *each.trigger) for each in draw.occurrences)
    return [
        _term(each.context + each.ids[:start], each.ids[start:end], 1 / (end - start))
        for each, start, end in spans
    ]


def minimal_pair(draw: TargetDraw) -> list[Term]:
    """Return terms for each reply minus the same reply with its trigger cut out.

    The tokens before the trigger cancel, so they are only context.
    """
    terms = []
    for each in draw.occurrences:
        start, end = each.trigger
        context, after = each.context + each.ids[:start], each.ids[end : end + _TOKENS_AFTER]
        terms.append(_term(context, each.ids[start:end] + after, 1))
        if after:
            terms.append(_term(context, after, -1))
    return terms


def contrast(draw: TargetDraw) -> list[Term]:
    """Return terms for whole replies with the behaviour, minus replies to the same probe without it.

    This is the direction that raises the behaviour's rate, by whatever route.
    """
    return [
        _term(each.context, each.ids, sign)
        for pair in draw.pairs
        for each, sign in zip(pair, (1, -1), strict=True)
    ]


TARGETS: dict[str, Callable[[TargetDraw], list[Term]]] = {
    "constructed": constructed,
    "in-context": in_context,
    "minimal-pair": minimal_pair,
    "contrast": contrast,
}


@dataclass(frozen=True)
class Targets:
    names: list[str]
    by_checkpoint: dict[int, Sketches]
    """Each is [names, draws, buckets]."""
    for_adam: dict[int, Sketches] | None
    """The same, divided by Adam's √v̂ before they were sketched. None with other optimisers."""
    alignment: dict[str, Estimate | None]
    covered: int
    norm_ratio: float | None


def sketch_targets(history: History, draws: Sequence[TargetDraw], buckets: int) -> Targets:
    names = [name for name, terms in TARGETS.items() if terms(draws[0])]
    checkpoints = sorted({*history.stand_ins.values(), history.last})
    uses_adam = history.settings.optim == "adamw"
    by_checkpoint, for_adam = {}, {}

    def stacked(sketches: Iterable[Sketches | None]) -> Sketches:
        return folded(np.array(list(sketches)), buckets).reshape(len(names), len(draws), buckets)

    for done, checkpoint in enumerate(checkpoints):
        history.progress.working("building the targets", done, len(checkpoints))
        history.go_to(checkpoint)
        if uses_adam:
            history.load_moments_after(checkpoint)
        found = [
            history.learner.sketch(TARGETS[name](draw), for_adam=uses_adam)
            for name in names
            for draw in draws
        ]
        by_checkpoint[checkpoint] = stacked(each.sketch for each in found)
        if uses_adam:
            for_adam[checkpoint] = stacked(each.for_adam for each in found)
    ratios = [float(np.linalg.norm(each.sketch)) / each.norm for each in found if each.norm]
    alignment = _alignment(history, draws, names, by_checkpoint[history.last])
    covered = max(each.parameters for each in found)
    return Targets(
        names, by_checkpoint, for_adam or None, alignment, covered, float(np.mean(ratios)) if ratios else None
    )


def _alignment(
    history: History, draws: Sequence[TargetDraw], names: Sequence[str], targets: Sketches
) -> dict[str, Estimate | None]:
    """Return each target's mean cosine with the gradients of triggers that it was not built from."""

    def sketch(terms: Sequence[Term]) -> Sketches:
        return folded(history.learner.sketch(terms).sketch, targets.shape[2])

    cosines: dict[str, list[float]] = {name: [] for name in names}
    for index, draw in enumerate(draws if len(draws) > 1 else ()):
        held_out = dict(zip(names, np.delete(targets, index, 1).sum(1), strict=True))
        # The other draws' pairs may hold this draw's occurrences, so `contrast` is built again without those.
        own = {id(occurrence) for occurrence in draw.occurrences}
        pairs = [
            pair for other in draws if other is not draw for pair in other.pairs if id(pair[0]) not in own
        ]
        if held_out.pop("contrast", None) is not None and pairs:
            held_out["contrast"] = sketch(contrast(TargetDraw((), pairs)))
        for term in in_context(draw):
            trigger = sketch([term]).astype(float)
            for name, target in held_out.items():
                if scale := float(np.linalg.norm(trigger) * np.linalg.norm(target)):
                    cosines[name].append(float(trigger @ target) / scale)
    return {name: mean_of(np.array(found)) for name, found in cosines.items()}


def _term(context: Ids, ids: Ids, weight: float) -> Term:
    return Term(Rollout("", Problem("", ""), 0, context, (Turn(ids),), "", "end"), LogLikelihood(), weight, 1)
