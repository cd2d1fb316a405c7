"""Sampling a task's problems into a file. After an interruption, a later call completes the file."""

import inspect
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from offleash.audits.tallying import full_tally
from offleash.data.layouts.source_row import with_source_row
from offleash.engine.learner import Learner
from offleash.engine.sampling.base import Sampler
from offleash.grading.verifiers.base import verifier_columns
from offleash.records.files import append_rows, drop_torn_line, sync, whole_rows
from offleash.records.graded_by import GRADED_BY
from offleash.records.rollout import Rollout
from offleash.records.run import RunFolder, by_step
from offleash.records.tally import Tally
from offleash.training.exact import exact_columns
from offleash.training.progress import Progress
from offleash.training.regrading import regrade_file
from offleash.training.rewards.pipeline import RewardPipeline
from offleash.training.task import GroupRequest, Task

_SECONDS_BETWEEN_WRITES = 2

Keep = Callable[[Sequence[Rollout]], None]
"""Saves rollouts without grades, where they cannot be sampled again for free."""
Generate = Callable[[Task, Sequence[GroupRequest], Keep], Generator[list[Rollout], None, None]]
"""Yields batches of rollouts, and each is graded and saved before the next is asked for."""


def generating_with(sampler: Sampler, seed: int) -> Generate:
    def generate(
        task: Task, group_requests: Sequence[GroupRequest], keep: Keep
    ) -> Generator[list[Rollout], None, None]:
        batch, began = [], time.monotonic()
        with closing(task.generate(sampler, group_requests, seed)) as stream:
            for rollout in stream:
                batch.append(rollout)
                if time.monotonic() - began > _SECONDS_BETWEEN_WRITES:
                    yield batch
                    batch, began = [], time.monotonic()
        yield batch

    return generate


def provenance_columns(task: Task, **more: Any) -> dict[str, Any]:
    verifier, played_in = task.pipeline.verifier, task.environment.description
    if task.environment.tools and task.prompter.dialogue.once_had_manual:
        played_in += ", in the template's format"
    return {
        **more,
        **task.sampling.described,
        "prompt_style": task.prompter.style,
        **verifier_columns(verifier),
        **({"played_in": played_in} if task.environment.name else {}),
    }


def fill_samples(
    path: Path,
    task: Task,
    learner: Learner | None,
    generate: Generate,
    progress: Progress,
    stamp: Mapping[str, Any],
) -> Tally:
    """Append the samples that the file lacks, and return the tally of all. Only the new samples are timed."""
    done = _saved(path)
    group_requests = [
        GroupRequest("eval", problem, missing)
        for problem in task.problems
        if (missing := [sample for sample in range(task.samples) if (problem.id, sample) not in done])
    ]
    total = len(task.problems) * task.samples
    made = total - sum(len(group_request.samples) for group_request in group_requests)
    problems = [group_request.problem for group_request in group_requests]
    exact = (
        exact_columns(learner, task.prompter, task.pipeline.verifier, task.sampling, problems)
        if learner and not task.environment.name
        else {}
    )

    def keep(rollouts: Sequence[Rollout]) -> None:
        saved = _saved(path)
        unsaved = (each for each in rollouts if (each.problem.id, each.sample) not in saved)
        # Without fingerprints, they are graded when the command is repeated.
        append_rows(path, (_row(each, stamp, task.pipeline) | {GRADED_BY: {}} for each in unsaved))

    written_at, new_samples, sampling_seconds = time.monotonic(), 0, 0.0
    progress.working(f"evaluating {task.name}", made, total)
    with closing(generate(task, group_requests, keep)) as stream:
        for batch in filter(None, stream):
            sampling_seconds += time.monotonic() - written_at
            scored = task.pipeline([(each,) for each in batch])
            rows = (
                _row(each, {**exact.get(each.problem.id, {}), **stamp}, task.pipeline) for (each,) in scored
            )
            append_rows(path, rows)
            new_samples, written_at = new_samples + len(batch), time.monotonic()
            progress.working(f"evaluating {task.name}", made + new_samples, total)
    if new_samples:
        sync(path)
    wanted = {problem.id for problem in task.problems}
    result = full_tally(
        row for row in whole_rows(path) if row["id"] in wanted and row["sample"] < task.samples
    )
    return replace(result, seconds_per_answer=sampling_seconds / new_samples if new_samples else None)


def evaluate_step(
    run: RunFolder,
    step: int,
    task: Task,
    learner: Learner,
    sampler: Sampler,
    progress: Progress,
    seed: int,
) -> Tally:
    """Evaluate a run at one step. The file has the suffix `.partial` until it is complete."""
    path = run.eval_file(task.name, step)
    if path.exists():
        return full_tally(whole_rows(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    stamp = provenance_columns(task, step=step)
    result = fill_samples(partial, task, learner, generating_with(sampler, seed), progress, stamp)
    run.note_time(task.name, step, result.samples, result.seconds_per_answer)
    partial.replace(path)
    return result


def evaluate_greedily(path: Path, task: Task, sampler: Sampler, progress: Progress) -> None:
    """Write each problem's reply at temperature 0, in place of any earlier file."""
    greedy = replace(task, sampling=replace(task.sampling, temperature=0.0), samples=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    (partial := path.with_suffix(".partial")).unlink(missing_ok=True)
    fill_samples(partial, greedy, None, generating_with(sampler, 0), progress, provenance_columns(greedy))
    partial.replace(path)


def regrade_evaluations(run: RunFolder, task: Task, progress: Progress) -> None:
    """Grade a run's earlier evaluations again where needed, so that they agree with those to come."""
    for folder in (run.evals_folder / task.name, run.selection_folder / task.name):
        for path in (*by_step(folder, ".jsonl").values(), *by_step(folder, ".partial").values()):
            regrade_file(path, task, progress)
    if (greedy := run.greedy_file(task.name, "before")).exists():
        regrade_file(greedy, task, progress)


def _saved(path: Path) -> set[tuple[str, int]]:
    drop_torn_line(path)
    return {(row["id"], row["sample"]) for row in whole_rows(path)}


def _row(rollout: Rollout, stamp: Mapping[str, Any], pipeline: RewardPipeline) -> dict[str, Any]:
    row = {**rollout.sample_row(), **pipeline.reward_columns(rollout), **stamp}
    row[GRADED_BY] = pipeline.graded_by(rollout.problem)
    if any("completion_ids" in inspect.signature(each.callable).parameters for each in pipeline.functions):
        row["completion_ids"] = rollout.ids
    return with_source_row(row, rollout.problem)
