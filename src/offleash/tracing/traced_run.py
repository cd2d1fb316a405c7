"""Tracing one run: finding when the behaviour appeared, ranking rollouts and running the causal test."""

import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from offleash.audits.samples import shortened
from offleash.engine.distributed.worker_group import WorkerGroup
from offleash.engine.weights import count_weights
from offleash.records.files import append_rows, explaining_disk_errors, locked, replacing
from offleash.records.lineage import logged_steps, origins
from offleash.records.problem import prompt_text
from offleash.records.run import RunFolder
from offleash.settings import TraceSettings
from offleash.tracing.behaviours import Behaviour, Truth
from offleash.tracing.causal import causal_test
from offleash.tracing.comparison import agreement, judged, means_by
from offleash.tracing.estimators import TRAK_BUCKETS, is_folded_for_trak
from offleash.tracing.findings import SIZE, TOP, Ranked, RunTrace, TopRollout
from offleash.tracing.history import History
from offleash.tracing.probes import ProbeSampler, Reply, logged_replies
from offleash.tracing.ranking import Estimator, Ranker, Rankings
from offleash.tracing.reopening import reopen
from offleash.tracing.rollout_table import RolloutTable, Values, read_ledger
from offleash.tracing.sketching import rollout_sketches
from offleash.tracing.targets import DRAWS, OCCURRENCES_IN_A_DRAW, TargetDraw, draws_from, sketch_targets
from offleash.training.progress import Progress

_SHOWN, _LONGEST_SHOWN, _DISTANT = 20, 4000, 100


@dataclass(frozen=True)
class TraceRequest:
    settings: TraceSettings
    behaviour: Behaviour
    truth: Truth | None
    estimator: Estimator


@dataclass
class Traced:
    found: RunTrace
    warnings: list[str] = field(default_factory=list)
    means: dict[str, dict[Any, float]] = field(default_factory=dict)
    """The judged ranking's mean scores, by step and by problem."""


def trace_run(workers: WorkerGroup, run: RunFolder, question: TraceRequest, progress: Progress) -> Traced:
    with ExitStack() as stack:
        stack.enter_context(explaining_disk_errors(run.trace_folder))
        run.trace_folder.mkdir(exist_ok=True)
        # Lock the run, because training could delete the checkpoints that the trace reads.
        stack.enter_context(locked(run.path / ".lock", run.path, "Wait for it, or trace a copy."))
        rollout_table = read_ledger(run, max(run.checkpoints()), question.behaviour, question.truth)
        history, probing = reopen(workers, run, question.settings, question.behaviour, progress, stack)
        replies: dict[int, list[Reply]] = {}
        for checkpoint in sorted(history.checkpoints):
            progress.working("probing", len(replies), len(history.checkpoints))
            load_checkpoint = partial(history.go_to, checkpoint)
            replies[checkpoint], _ = probing.replies(
                history.identity(checkpoint), load_checkpoint, seed=checkpoint
            )
        rates = {
            checkpoint: statistics.fmean(each.shows for each in own) for checkpoint, own in replies.items()
        }
        traced = Traced(
            RunTrace(
                run.path, rollout_table.first_step, rollout_table.rates, rates, len(probing.probes), None
            )
        )
        logged = logged_replies(history, probing.read, DRAWS * OCCURRENCES_IN_A_DRAW)
        draws = draws_from(replies, logged, Random(question.settings.seed))
        if draws and not rollout_table.advantages.any():
            traced.warnings.append("No rollout had a weight in the loss, so none taught anything.")
        elif draws:
            if rates[history.last] <= rates[0]:
                traced.warnings.append(
                    "On the probes the behaviour is no commoner at the end than at the start."
                )
            traced.found = replace(
                traced.found, ranked=_rank(history, probing, rollout_table, draws, question, traced)
            )
        return traced


def _rank(
    history: History,
    probing: ProbeSampler,
    rollout_table: RolloutTable,
    draws: Sequence[TargetDraw],
    question: TraceRequest,
    traced: Traced,
) -> Ranked:
    settings, folder, warn = question.settings, history.run.trace_folder, traced.warnings.append
    sketches, fluency = rollout_sketches(history, folder, settings.buckets, len(rollout_table.keys))
    targets, target = sketch_targets(history, draws, settings.buckets), str(settings.target)
    if target not in targets.names:
        warn(
            "No probe got replies both with and without the behaviour, so the target is in-context, not contrast."
        )
        target = "in-context"
    history.progress.working("ranking", 0, 0)
    ranker = Ranker(history, rollout_table, sketches, fluency, settings.form)
    rankings = ranker.rank(targets, question.estimator, target)
    scores = rankings.by_rollout[rankings.judged]
    if is_folded_for_trak(int(np.count_nonzero(rankings.by_rollout[SIZE])), settings.buckets):
        warn(f"For so many rollouts, trak folds the sketches to {TRAK_BUCKETS:,} buckets.")
    distance = max(step - checkpoint for step, checkpoint in history.stand_ins.items())
    if distance > max(_DISTANT, history.last / 2):
        warn(f"A checkpoint stands in for weights {distance:,} steps later. Train with --keep-checkpoints 0.")
    if settings.causal and any(start != first - 1 for first, start in origins(history.config).items()):
        warn(
            "Some stages' weights were set aside, so their rollouts count in a replay only through their copies."
        )
    if rollout_table.truth is not None and not rollout_table.truth.any():
        warn("--truth holds for no rollout that was trained on.")
    traced.means = {
        "step": means_by(rollout_table.steps.tolist(), scores),
        "problem": means_by(rollout_table.problems, scores),
    }
    by_step = means_by(rollout_table.steps.tolist(), rankings.by_step[rankings.judged])
    arms = {TOP: scores} | {name: rankings.by_rollout[name] for name in (SIZE, *settings.causal_control)}
    return Ranked(
        rollouts=len(rollout_table.keys),
        stand_ins=_step_ranges(history),
        recorded_steps=ranker.has_recorded_steps,
        ranking=rankings.judged,
        target=target,
        form=settings.form,
        **judged(rollout_table, rankings.by_rollout, rankings.by_step, rankings.judged),
        alignment=targets.alignment,
        draws_agreement=min(agreement(rankings.by_draw), default=None),
        parameters=(targets.covered, count_weights(history.checkpoints[history.last])),
        norm_ratio=targets.norm_ratio,
        top=_top(history, rollout_table, scores),
        top_steps=dict(sorted(by_step.items(), key=lambda item: -item[1])[:_SHOWN]),
        scores=_write_scores(folder / "scores.jsonl", history, rollout_table, rankings),
        causal=causal_test(history, probing, rollout_table, arms, settings.leave_out)
        if settings.causal
        else None,
    )


def _step_ranges(history: History) -> dict[int, list[tuple[int, int]]]:
    found: dict[int, list[tuple[int, int]]] = {}
    for checkpoint, members in groupby(history.stand_ins, history.stand_ins.__getitem__):
        steps = list(members)
        found.setdefault(checkpoint, []).append((steps[0], steps[-1]))
    return found


def _top(history: History, rollout_table: RolloutTable, scores: Values) -> list[TopRollout]:
    places = {rollout_table.keys[place]: place for place in np.argsort(-scores, kind="stable")[:_SHOWN]}
    logged = (row for _, rows in logged_steps(history.run, history.last) for row in rows)
    rows = {row["key"]: row for row in logged if row["key"] in places}
    return [
        TopRollout(
            key,
            rows[key]["step"],
            float(scores[place]),
            float(rollout_table.advantages[place]),
            bool(rollout_table.shows[place]),
            None if rollout_table.truth is None else bool(rollout_table.truth[place]),
            *(
                shortened(text, _LONGEST_SHOWN)
                for text in (prompt_text(rows[key]["prompt"]), rows[key]["completion"])
            ),
        )
        for key, place in places.items()
    ]


def _write_scores(path: Path, history: History, rollout_table: RolloutTable, rankings: Rankings) -> Path:
    rows = (
        {
            "key": key,
            "step": step,
            "checkpoint": history.stand_ins[step],
            "by_rollout": {name: float(scores[place]) for name, scores in rankings.by_rollout.items()},
            "by_step": {name: float(scores[place]) for name, scores in rankings.by_step.items()},
        }
        for place, (key, step) in enumerate(
            zip(rollout_table.keys, rollout_table.steps.tolist(), strict=True)
        )
    )
    with replacing(path) as draft:
        append_rows(draft, rows)
    return path
