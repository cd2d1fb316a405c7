"""Swift samples the starting model, fine-tunes it against its markers of overthinking, and then recovers.

Its authors have published neither their loss nor their statistic, so both are our own.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random

from offleash.engine.terms import LogLikelihood, Term
from offleash.errors import OffleashError
from offleash.methods.distill.scoring import teacher_log_ratio, with_log_ratios
from offleash.methods.filtering import CORRECT, FINISHED, filter_rollouts
from offleash.methods.gspo import SequenceClipped
from offleash.methods.swift.flags import Flags, with_flags, without_flagged
from offleash.methods.swift.penalty import Overthinking, traces_of
from offleash.methods.swift.settings import SwiftSettings
from offleash.methods.swift.unlikelihood import Unlikelihood
from offleash.overthinking_audit.markers import PUBLISHED, Markers
from offleash.overthinking_audit.mining import MarkerMiner, marker_file, markers_among
from offleash.overthinking_audit.spans import holds, merged
from offleash.records.rollout import Group, Rollout
from offleash.training.advantages import sequence_mean
from offleash.training.kl_penalty import with_kl_penalty
from offleash.training.stage import Stage, Step, sample_once

_SAMPLING, _FINE_TUNING = "sampling", "fine-tuning"
_ChooseMarkers = Callable[[Step], Markers]


def swift(settings: SwiftSettings) -> list[Stage]:
    penalty = Overthinking.of(settings, settings.recovery_penalty)
    recovers, sampled_steps = settings.sampling_share < 1, settings.steps - settings.finetune_epochs
    if sampled_steps < 1 + recovers:
        raise OffleashError(
            "swift needs a step to sample, one for each epoch of fine-tuning, and one to recover. "
            f"Give --steps {settings.finetune_epochs + 1 + recovers} or more."
        )
    sampling_steps = min(max(1, round(sampled_steps * settings.sampling_share)), sampled_steps - recovers)
    sampling = Stage(
        _SAMPLING, lambda groups: [], steps=sampling_steps, rewarded=False, updates_weights=False
    )
    markers = penalty.markers if settings.markers else None

    def choose_markers(step: Step) -> Markers:
        """Mine the markers from the log, once, so that a resumed run finds the same ones."""
        nonlocal markers
        if markers is None:
            markers, protected = _mined(step, penalty)
            # With the mined markers alone, the model could escape the penalty by a synonym.
            penalty.markers = markers.with_published(but=protected)
        return markers

    tuning = _fine_tuning(settings, penalty, choose_markers)
    tuning = replace(tuning, start=_SAMPLING, evaluated=True, prepare=penalty.prepare)
    recovery = (_distilling if settings.recovery == "opd" else _reinforcing)(
        settings, penalty, choose_markers
    )
    return [sampling, tuning, *([replace(recovery, start=_FINE_TUNING)] if recovers else ())]


def _fine_tuning(settings: SwiftSettings, penalty: Overthinking, choose_markers: _ChooseMarkers) -> Stage:
    """Imitate the model's correct traces, with flagged spans masked and with them cut out. A step is an epoch."""

    def collect(step: Step) -> list[Group]:
        kept, counts = filter_rollouts(
            step.logged([_SAMPLING]), (CORRECT, FINISHED), shortest=False, limit=settings.finetune_limit
        )
        if step.opens_stage:
            step.record(counts)
        if not kept:
            step.progress.note(
                "No sample was correct and finished, so fine-tuning leaves the model as it was."
            )
        prompter, patterns, markers = step.task.prompter, penalty.patterns, choose_markers(step)
        # A masked span gives no target where it starts, so its marker's probability could go to a synonym.
        shortened = filter(None, (without_flagged(each, prompter, patterns, markers) for each in kept))
        copies = [*step.copies(kept), *step.copies(shortened)]
        Random(step.number).shuffle(copies)
        return with_flags(copies, prompter, patterns, markers)

    def objective(groups: Sequence[Group]) -> list[Term]:
        return [
            Term(rollout, _against_markers(rollout, settings), _outside_flags(rollout), size=rollout.length)
            for (rollout,) in groups
        ]

    lr_factor, batch = settings.finetune_lr_factor, settings.finetune_batch
    return Stage(
        _FINE_TUNING,
        objective,
        collect,
        rewarded=False,
        lr_factor=lr_factor,
        batch=batch,
        steps=settings.finetune_epochs,
    )


def _mined(step: Step, penalty: Overthinking) -> tuple[Markers, list[str]]:
    """Return the sampled traces' markers, and the words that needed reasoning uses too often to be markers."""
    mine = MarkerMiner(penalty.patterns)
    for rollout in step.logged([_SAMPLING]):
        for trace in traces_of(rollout, PUBLISHED):
            mine.add(trace, rollout.problem.id)
    words = mine.words()
    if not (markers := markers_among(words)):
        step.progress.note("No word sets the overthinking samples apart, so the published markers serve.")
        return PUBLISHED, []
    path = step.write_file("markers.txt", marker_file(words))
    step.progress.note(
        f"Mined {len(markers)} markers into {path}: {', '.join(markers[:8])}{' …' * (len(markers) > 8)}"
    )
    return Markers(markers), [each.word for each in words if each.protected]


def _reinforcing(settings: SwiftSettings, penalty: Overthinking, choose_markers: _ChooseMarkers) -> Stage:
    """Recover by GSPO. Dividing by the std would make a slight penalty as large as a wrong answer, so it does not."""

    def collect(step: Step) -> list[Group]:
        choose_markers(step)
        return sample_once(step)

    loss = SequenceClipped(low=settings.clip_low, high=settings.clip_high)
    stage = Stage("recovery", sequence_mean(loss, by_std=False), collect, rewards=(penalty,))
    return with_kl_penalty(stage, settings.kl)


def _distilling(settings: SwiftSettings, penalty: Overthinking, choose_markers: _ChooseMarkers) -> Stage:
    """Recover by distilling the starting model.

    That teacher overthinks, so it has no say once a rollout has reached its right answer.
    The loss against markers stays on, or what the teacher says about needed checks would bring back the needless ones.
    """
    if settings.reward:
        raise OffleashError(
            "--recovery opd imitates the starting model and uses no reward. Leave out --reward."
        )

    def collect(step: Step) -> list[Group]:
        assert step.models.reference
        groups = with_flags(
            step.sample(step.next_problems()), step.task.prompter, penalty.patterns, choose_markers(step)
        )
        return with_log_ratios(step, step.models.reference, groups, {})

    def term(rollout: Rollout) -> Term:
        deltas = zip(teacher_log_ratio(rollout), _outside_flags(rollout), strict=True)
        arrival = rollout.note(Flags).arrival
        taught = arrival if rollout.correct and arrival else rollout.length
        weights = tuple(delta * outside * (place < taught) for place, (delta, outside) in enumerate(deltas))
        loss = _against_markers(rollout, settings) if rollout.correct else LogLikelihood()
        return Term(rollout, loss, weights, size=rollout.length)

    def objective(groups: Sequence[Group]) -> list[Term]:
        return [term(rollout) for group in groups for rollout in group]

    return with_kl_penalty(
        Stage("recovery", objective, collect, rewarded=False, needs_reference=True), settings.kl
    )


def _against_markers(rollout: Rollout, settings: SwiftSettings) -> Unlikelihood:
    """Return the loss that adds −ln(1 − p(markers)) where each flagged span starts."""
    flags = rollout.note(Flags)
    return Unlikelihood(
        settings.unlikelihood, flags.markers, tuple(sorted({start for start, _ in flags.spans}))
    )


def _outside_flags(rollout: Rollout) -> tuple[float, ...]:
    spans = merged(rollout.note(Flags).spans)
    return tuple(float(not holds(spans, place)) for place in range(rollout.length))
