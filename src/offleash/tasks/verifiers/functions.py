"""Users' reward functions, called as TRL or verl would call them."""

import asyncio
import copy
import importlib.util
import inspect
import math
import re
import sys
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from types import SimpleNamespace
from typing import Any

from offleash.errors import OffleashError
from offleash.records.seeds import digest
from offleash.tasks.verifiers.base import Attempt, Verdict, Verifier
from offleash.text.answers import gold_text, math_answer, text_answer
from offleash.text.reasoning import reply_of


class FunctionError(OffleashError):
    """A user's function raised, or returned something other than one score for each completion."""


@dataclass(frozen=True)
class Score:
    value: float | None
    correct: bool | None = None
    """verl's `acc`, where the function reports it."""


class UserFunction:
    def __init__(self, function: str | Callable[..., Any]) -> None:
        self._function = _load(function) if isinstance(function, str) else function
        unwrapped = getattr(self._function, "func", self._function)
        self.name: str = getattr(unwrapped, "__name__", type(unwrapped).__name__)
        self._parameters = inspect.signature(self._function).parameters
        self._loop: asyncio.AbstractEventLoop | None = None
        self.trainer_state = SimpleNamespace(global_step=0, max_steps=1)
        self.logged: dict[str, float] = {}
        """What the function passed to TRL's `log_metric` in its latest call."""

    def __call__(self, attempts: Sequence[Attempt]) -> list[Score]:
        self.logged = {}
        try:
            if "solution_str" in self._parameters:
                results = self._finish([self._call(_verl_arguments(attempt)) for attempt in attempts])
            else:
                [results] = self._finish([self._call(self._trl_arguments(attempts))])
        except Exception as error:
            raise FunctionError(
                f"The function {self.name} raised {_describe(error)}, on the completions from "
                f"{attempts[0].problem.origin} on. Fix it, or have it return None for what it cannot score."
            ) from error
        results = results.tolist() if hasattr(results, "tolist") else results
        if not isinstance(results, list | tuple) or len(results) != len(attempts):
            got = f"{len(results)} scores" if isinstance(results, list | tuple) else repr(results)[:80]
            raise FunctionError(
                f"The function {self.name} returned {got} for {len(attempts)} completions. "
                "It must return a list with one number, or None, for each."
            )
        return [self._score(result) for result in results]

    def close(self) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop = None

    def _call(self, arguments: dict[str, Any]) -> Any:
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in self._parameters}
        return self._function(**arguments)

    def _trl_arguments(self, attempts: Sequence[Attempt]) -> dict[str, Any]:
        rows = [{"answer": attempt.problem.answer, **attempt.problem.columns} for attempt in attempts]
        names = dict.fromkeys(name for row in rows for name in row if name not in ("prompt", "completion"))
        columns = {name: [row.get(name) for row in rows] for name in names}
        columns["prompts"] = [attempt.problem.prompt for attempt in attempts]
        return {
            **copy.deepcopy(columns),
            "completions": [
                attempt.completion
                if isinstance(attempt.problem.prompt, str)
                else [{"role": "assistant", "content": attempt.completion}]
                for attempt in attempts
            ],
            "completion_ids": [list(attempt.token_ids) for attempt in attempts],
            "trainer_state": self.trainer_state,
            "log_metric": self.logged.__setitem__,
            "log_extra": lambda column, values: None,
        }

    def _finish(self, results: list[Any]) -> Any:
        """Await on one loop in a thread: a notebook's loop is busy, and clients stay bound to their first."""
        if not any(map(inspect.isawaitable, results)):
            return results
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            Thread(target=_serve, args=(self._loop,), daemon=True).start()
        return asyncio.run_coroutine_threadsafe(_gather(results), self._loop).result()

    def _score(self, result: Any) -> Score:
        fields = result if isinstance(result, Mapping) else {"score": result}
        try:
            value = math.nan if fields["score"] is None else float(fields["score"])
            correct = None if fields.get("acc") is None else float(fields["acc"]) >= 1
        except (KeyError, TypeError, ValueError):
            value = math.inf
        if math.isinf(value):
            raise FunctionError(
                f"The function {self.name} gave the score {repr(result)[:80]}. "
                "A score is a finite number, None, or a dictionary with `score`."
            )
        return Score(None if math.isnan(value) else value, correct)


class FunctionVerifier(Verifier):
    def __init__(self, function: UserFunction, threshold: float) -> None:
        self.name = function.name
        self.function = function
        self._threshold = threshold

    def accepts(self, gold: Any) -> bool:
        return True  # The function may read any column.

    def verify(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        verdicts = []
        for attempt, score in zip(attempts, self.function(attempts), strict=True):
            correct = score.correct
            if correct is None and score.value is not None:
                correct = score.value >= self._threshold
            extract = math_answer if re.search(r"\d", gold_text(attempt.problem.answer)) else text_answer
            answer = extract(reply_of(attempt.completion, attempt.in_reasoning), attempt.truncated)
            verdicts.append(Verdict(correct, answer, score.value))
        return verdicts

    def close(self) -> None:
        self.function.close()


def _verl_arguments(attempt: Attempt) -> dict[str, Any]:
    columns, gold = attempt.problem.columns, attempt.problem.answer
    worked_solution = isinstance(gold, str) and "reward_model" not in columns
    return {
        "data_source": columns.get("data_source"),
        "solution_str": attempt.completion,
        "ground_truth": gold_text(gold) if worked_solution else copy.deepcopy(gold),
        "extra_info": copy.deepcopy(columns.get("extra_info") or {}),
    }


def _load(location: str) -> Callable[..., Any]:
    """The function at `FILE.py:FUNCTION`. `FILE.py` alone means verl's `compute_score`."""
    file, _, name = (f"{location}:compute_score" if location.endswith(".py") else location).rpartition(":")
    path = Path(file).expanduser().resolve()
    module_name = f"offleash_user_{digest(str(path))}"
    specification = importlib.util.spec_from_file_location(module_name, path)
    if not path.is_file() or not specification or not specification.loader:
        raise OffleashError(f"{location} names no Python file. Give a function as FILE.py:FUNCTION.")
    module = sys.modules[module_name] = importlib.util.module_from_spec(specification)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # It may import the files beside it.
    try:
        specification.loader.exec_module(module)
    except Exception as error:
        raise OffleashError(f"Loading {file} raised {_describe(error)}. Fix the file.") from error
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        defined = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise OffleashError(f"{file} has no function {name!r}. It has: {', '.join(defined) or 'none'}.")
    return function


def _describe(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    outside = frame.filename != __file__ and not frame.filename.startswith("<frozen")
    place = f" ({Path(frame.filename).name}, line {frame.lineno})" if outside else ""
    return f"{type(error).__name__}: {error}{place}"


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


async def _gather(results: list[Awaitable[Any]]) -> list[Any]:
    return await asyncio.gather(*results)
