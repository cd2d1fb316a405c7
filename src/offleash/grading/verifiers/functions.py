"""Calling users' reward functions as TRL or verl would call them."""

import asyncio
import copy
import inspect
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from offleash.answers import gold_text, math_answer, text_answer
from offleash.errors import OffleashError
from offleash.grading.verifiers.base import Attempt, Verdict, Verifier
from offleash.records.columns import structured
from offleash.records.files import whole_rows
from offleash.records.problem import Message, Problem, Prompt
from offleash.records.seeds import digest
from offleash.replies.tool_calls import parsed_message
from offleash.settings.base import listed
from offleash.user_code.calling import (
    awaited,
    call_with,
    describe,
    load,
    name_of,
    read_score,
    running,
    source_of,
)
from offleash.user_code.fingerprints import fingerprint_of
from offleash.user_code.logged_values import other_fields, plain

_VERL_GOLD_COLUMNS = ("reward_model", "reward_model.ground_truth", "ground_truth", "gts")


class FunctionError(OffleashError):
    """A user's function raised, or returned something other than one score for each completion."""


@dataclass(frozen=True)
class Score:
    value: float | None
    correct: bool | None = None
    """Whether verl's `acc` is at least 1. None if the function reports no `acc`."""
    extra: dict[str, Any] = field(default_factory=dict)
    """The other keys of verl's result, and this completion's values from TRL's `log_extra`."""


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' `TrainerState` that reward functions read, as of a step's start."""

    global_step: int = 0
    max_steps: int = 1
    epoch: float = 0.0
    num_train_epochs: int = 1
    num_input_tokens_seen: int = 0
    # Only rank 0 calls reward functions.
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True
    metrics_file: Path | None = None

    @property
    def log_history(self) -> list[dict[str, Any]]:
        return list(whole_rows(self.metrics_file)) if self.metrics_file else []


class UserFunction:
    """A user's reward function, whose parameter names show whether it follows TRL or verl."""

    def __init__(self, function: str | Callable[..., Any]) -> None:
        if isinstance(function, str):
            # A file without a function name means verl's default, `compute_score`.
            function = load(f"{function}:compute_score" if function.endswith(".py") else function)
        self.callable, self.name = function, name_of(function)
        self.fingerprint = fingerprint_of(function)
        self.trainer_state = TrainerState()
        self.logged: dict[str, list[Any]] = {}
        """What the function passed to TRL's `log_metric` in its latest call."""
        self.columns: dict[str, None] = {}
        """A TRL function gets these columns in every call, with None for a row that lacks one."""

    def sees_tool_calls(self, problem: Problem) -> bool:
        """Return whether the function gets the problem's replies as messages with `tool_calls`."""
        if not problem.tools or isinstance(_trl_prompt(problem), str):
            return False
        return (
            inspect.signature(self.callable).parameters.keys().isdisjoint(("solution_str", "solution_strs"))
        )

    def __call__(self, attempts: Sequence[Attempt]) -> list[Score]:
        self.logged = {}
        columns: dict[str, list[Any]] = {}
        results = self._results(attempts, columns)
        results = results.tolist() if hasattr(results, "tolist") else results
        if not isinstance(results, list | tuple) or len(results) != len(attempts):
            got = f"{len(results)} scores" if isinstance(results, list | tuple) else repr(results)[:80]
            raise FunctionError(
                f"The function {self.name} returned {got} for {len(attempts)} completions. "
                "It must return a list with one number, or None, for each."
            )
        scores = [self._score(result) for result in results]
        for name, values in columns.items():
            # A column of the wrong length cannot be split by completion, so the first one gets all of it.
            for score, value in zip(scores, values if len(values) == len(scores) else [values], strict=False):
                score.extra[name] = value
        return scores

    def _results(self, attempts: Sequence[Attempt], columns: dict[str, list[Any]]) -> Any:
        """Call the function with the arguments that it expects, and collect its `log_extra` calls in `columns`."""

        def log_metric(name: object, value: Any) -> None:
            self.logged.setdefault(str(name), []).extend(listed(plain(value)))

        def log_extra(column: object, values: Any) -> None:
            columns.setdefault(str(column), []).extend(listed(plain(values)))

        with self._guarded(attempts):
            parameters = inspect.signature(self.callable).parameters
            if "solution_strs" in parameters:
                rows = [_verl_arguments(attempt) for attempt in attempts]
                batch = {f"{name}s": [row[name] for row in rows] for name in rows[0]}
                return awaited(call_with(self.callable, batch))
            if "solution_str" not in parameters:
                loggers = {"log_metric": log_metric, "log_extra": log_extra}
                return awaited(call_with(self.callable, self._trl_arguments(attempts) | loggers))
        results = []
        for attempt in attempts:
            with self._guarded([attempt]):
                results.append(call_with(self.callable, _verl_arguments(attempt)))
        with self._guarded(attempts):
            return awaited(_gather(results)) if any(map(inspect.isawaitable, results)) else results

    @contextmanager
    def _guarded(self, attempts: Sequence[Attempt]) -> Iterator[None]:
        with running(f"The function {self.name}"):
            try:
                yield
            except Exception as error:
                raise FunctionError(
                    f"The function {self.name} raised {describe(error)}, on the completions from "
                    f"{attempts[0].problem.origin} on. Fix it, or have it return None for what it cannot score."
                ) from error

    def _trl_arguments(self, attempts: Sequence[Attempt]) -> dict[str, Any]:
        rows = [{"answer": attempt.problem.answer, **attempt.problem.columns} for attempt in attempts]
        names = dict.fromkeys(name for row in (*rows, self.columns) for name in row)
        columns = {
            name: [row.get(name) for row in rows] for name in names if name not in ("prompt", "completion")
        }
        columns["prompts"] = [_trl_prompt(attempt.problem) for attempt in attempts]
        return {
            **copy.deepcopy(columns),
            "completions": [
                attempt.completion if isinstance(prompt, str) else _trl_messages(attempt)
                for attempt, prompt in zip(attempts, columns["prompts"], strict=True)
            ],
            "completion_ids": [list(attempt.token_ids) for attempt in attempts],
            "trainer_state": self.trainer_state,
        }

    def _score(self, result: Any) -> Score:
        try:
            value, fields = read_score(result)
            correct = None if fields.get("acc") is None else float(fields["acc"]) >= 1
            return Score(value, correct, other_fields(fields, "score"))
        except (TypeError, ValueError):
            raise FunctionError(
                f"The function {self.name} gave the score {repr(result)[:80]}. "
                "A score is a finite number, None, or a dictionary with `score`."
            ) from None


class FunctionVerifier(Verifier):
    """A verdict comes from the function's `acc`, or else from the score's threshold."""

    reads_columns = True

    def __init__(self, function: UserFunction, threshold: float) -> None:
        self.name = function.name
        self.function = function
        self._threshold = threshold

    @property
    def fingerprint(self) -> str:
        return digest(self.function.fingerprint, float(self._threshold))

    def verify(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        verdicts = []
        for attempt, score in zip(attempts, self.function(attempts), strict=True):
            correct = score.correct
            if correct is None and score.value is not None:
                correct = score.value >= self._threshold
            extract = math_answer if re.search(r"\d", gold_text(attempt.problem.answer)) else text_answer
            answer = extract(attempt.reply, attempt.truncated, attempt.question)
            verdicts.append(Verdict(correct, answer, score.value, extra=score.extra))
        return verdicts

    def source(self, problem: Problem) -> str | None:
        return source_of(self.function.callable)


def _trl_prompt(problem: Problem) -> Prompt:
    """Return the prompt as TRL would: as text if the file has text, even with a system message or history."""
    text: str = problem.messages[-1]["content"]
    return text if problem.was_text else problem.prompt


def _trl_messages(attempt: Attempt) -> list[Message]:
    """Return the episode's turns. TRL takes a reply apart only where the model has tools."""
    messages = copy.deepcopy([*attempt.history, {"role": "assistant", "content": attempt.completion}])
    tools = attempt.problem.tools
    # Stored samples may be graded without their environment.
    if not (tools or any(message["role"] == "tool" for message in messages)):
        return messages
    names: list[str] = []
    for place, message in enumerate(messages):
        if message["role"] == "assistant":
            messages[place] = parsed_message(message["content"], attempt.in_reasoning, tools)
            names = [call["function"]["name"] for call in messages[place].get("tool_calls", ())]
        else:
            message["content"] = message.pop("returned", message["content"])
            message |= {"name": names.pop(0)} if names else {}
    return messages


def _verl_arguments(attempt: Attempt) -> dict[str, Any]:
    problem = attempt.problem
    gold = problem.answer if problem.ground_truth is None else problem.ground_truth
    # verl's preprocessing extracts the answer from a worked solution, so do the same for a file that skipped it.
    prepared = any(name in problem.columns for name in _VERL_GOLD_COLUMNS)
    if isinstance(gold, str) and not prepared and ("####" in gold or "\\boxed" in gold):
        gold = gold_text(gold)
    return {
        "data_source": problem.columns.get("data_source"),
        "solution_str": attempt.completion,
        "ground_truth": copy.deepcopy(gold),
        "extra_info": copy.deepcopy(structured(problem.columns.get("extra_info")) or {}),
    }


async def _gather(results: list[Awaitable[Any]]) -> list[Any]:
    return await asyncio.gather(*results)
