"""Grading stored samples again, so that a file never holds the grades of two verifiers."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from offleash.data.layouts.source_row import with_source_row, without_source_row
from offleash.data.layouts.table import batches
from offleash.engine.chat_prompts import ChatPrompter
from offleash.environments.base import EpisodeVerifier
from offleash.grading.verifiers.base import verifier_columns
from offleash.records.files import json_line, replacing, whole_rows
from offleash.records.graded_by import GRADED_BY, differences, graded_by_of
from offleash.records.problem import Problem
from offleash.records.rollout import Rollout, Stop, Turn, Verdict
from offleash.records.seeds import derive_seed
from offleash.replies.reasoning import reply_of
from offleash.training.progress import Progress
from offleash.training.task import Task

_ROWS_AT_ONCE = 256
_GRADE_COLUMNS = ("correct", "extracted", "outcome", "feedback", "measures")

Row = dict[str, Any]


def regrade_file(path: Path, task: Task, progress: Progress, others: Sequence[Problem] = ()) -> None:
    """Grade again the samples whose grading has changed, among the task's problems and `others`."""
    problems = {problem.id: problem for problem in (*others, *task.problems)}

    changes = partial(_changes, problems, task)
    was_graded = {
        (change, bool(graded_by_of(row))): None for row in whole_rows(path) for change in changes(row)
    }
    if not was_graded:
        return
    if changed := [change for change, graded in was_graded if graded]:
        progress.note(
            f"The stored samples of {task.name} are graded again, since {' and '.join(changed)} changed."
        )
    with replacing(path) as draft, draft.open("w", encoding="utf-8") as file:
        for batch in batches(whole_rows(path), _ROWS_AT_ONCE):
            stale = [index for index, row in enumerate(batch) if changes(row)]
            for index, rollout in zip(
                stale, regraded([batch[index] for index in stale], problems, task), strict=True
            ):
                batch[index] = _with_grade(batch[index], rollout, task)
            file.writelines(map(json_line, batch))


def grades_differ(path: Path, task: Task) -> bool:
    problems = {problem.id: problem for problem in task.problems}
    stale = (row for row in whole_rows(path) if _changes(problems, task, row))
    return any(
        rollout.correct != row["correct"]
        for batch in batches(stale, _ROWS_AT_ONCE)
        for row, rollout in zip(batch, regraded(batch, problems, task), strict=True)
    )


def regraded(rows: Sequence[Row], problems: Mapping[str, Problem], task: Task) -> list[Rollout]:
    groups = [(_rollout(row, problems[row["id"]], task.of(problems[row["id"]])),) for row in rows]
    return [rollout for (rollout,) in task.pipeline(groups)] if groups else []


def _changes(problems: Mapping[str, Problem], task: Task, row: Row) -> list[str]:
    problem = problems.get(row["id"])
    return differences(graded_by_of(row), task.pipeline.graded_by(problem), strict=True) if problem else []


def _with_grade(row: Row, rollout: Rollout, task: Task) -> Row:
    pipeline, graded = task.pipeline, rollout.sample_row()
    own = without_source_row(row)
    kept = {
        name: value for name, value in (own or row).items() if name in graded or name not in _GRADE_COLUMNS
    }
    kept |= {name: graded[name] for name in _GRADE_COLUMNS if name in graded}
    kept |= pipeline.reward_columns(rollout)
    kept |= verifier_columns(pipeline.verifier) | {GRADED_BY: pipeline.graded_by(rollout.problem)}
    return with_source_row(kept, rollout.problem) if own else kept


def _rollout(row: Row, problem: Problem, task: Task) -> Rollout:
    stop: Stop = "length" if row["truncated"] else "end"
    history = tuple(row.get("history", ()))
    rollout = Rollout(
        "",
        problem,
        row["sample"],
        (),
        (Turn(_ids(row, problem, task) if task.pipeline.functions else ()),),
        row["completion"],
        stop,
        row["in_reasoning"],
        history=history,
    )
    if isinstance(task.pipeline.verifier, EpisodeVerifier):
        return replace(rollout, verdict=_replayed(rollout, row["tokens"], task))
    return rollout


def _ids(row: Row, problem: Problem, task: Task) -> tuple[int, ...]:
    """Return the completion's ids, which only users' functions read."""
    if isinstance(row.get("completion_ids"), list):
        return tuple(row["completion_ids"])
    if isinstance(task.prompter, ChatPrompter):
        return (0,) * int(row["tokens"])
    return task.scripted(problem, row["completion"]).ids


def _replayed(rollout: Rollout, tokens: int, task: Task) -> Verdict | None:
    """Give the stored replies to a new episode, and return its verdict."""
    problem = rollout.problem
    *earlier, last = rollout.replies
    with closing(task.environment.open(problem, derive_seed(None, problem.id))) as episode:
        for reply in earlier:
            if not (observations := episode.step(reply_of(reply, rollout.in_reasoning))):
                return episode.verdict()
            tokens += len(task.prompter.dialogue.between_turns(observations)[0])
        # A reply that was cut off never reached the environment. An endpoint may cut one at any length.
        is_at_limit = tokens >= task.sampling.max_new_tokens or isinstance(task.prompter, ChatPrompter)
        if not (rollout.truncated and is_at_limit):
            episode.step(reply_of(last, rollout.in_reasoning))
        return episode.verdict()
