"""A user's own environment is a class with `step`, and optionally `reset`, `score` and `close`."""

import copy
import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from offleash.environments.base import Environment, Episode, from_user
from offleash.errors import OffleashError
from offleash.grading.verifiers.base import Verdict
from offleash.records.columns import plain_name
from offleash.records.problem import Message, Problem, ProblemSet
from offleash.records.seeds import digest
from offleash.user_code.calling import awaited, call_with, name_of, read_score, running, source_of
from offleash.user_code.fingerprints import fingerprint_of
from offleash.user_code.logged_values import other_fields

_REMEDY = "Fix it, and repeat the command."
_BOOKKEEPING = re.compile(r"(?:.*[_ -])?(?:id|uid|uuid|idx|index|split)", re.IGNORECASE)


class Custom(Environment):
    """Makes one instance of the user's class for each episode."""

    max_turns, at_once = 8, 1024

    def __init__(self, make: Callable[..., Any], threshold: float) -> None:
        self.name, self._make, self._threshold = name_of(make), make, threshold
        self._fingerprint = digest(fingerprint_of(make), threshold)
        kind = getattr(make, "func", make)
        if not callable(getattr(kind, "step", None)):
            raise OffleashError(
                f"The environment {self.name} has no method `step`. Give --env a class that has."
            )
        self.opens, self.judges = hasattr(kind, "reset"), hasattr(kind, "score")
        self._reset_names: set[str] = set()
        self._takes_any = False
        if reset := getattr(kind, "reset", None):
            parameters = inspect.signature(reset).parameters
            self.own_columns = list(parameters)
            self._reset_names = set(parameters)
            self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
            if self._takes_any:  # Its source then shows which names it looks up.
                self._reset_names.update(re.findall(r"""["'](\w+)["']""", source_of(make) or ""))
            self.uses_seed = "seed" in self._reset_names

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    def pose(self, problems: ProblemSet) -> ProblemSet:
        """Give each problem an id that covers all its columns, since rows with one prompt may start differently."""
        posed = (replace(each, id=digest(each.id, each.columns)) for each in problems.problems)
        return replace(problems, problems=tuple(posed))

    def initial_state(self, problem: Problem) -> str:
        """Return a digest of the columns that `reset` reads, without the question or any row id that it ignores."""
        state = {}
        for name, value in {"answer": problem.answer, **problem.columns}.items():
            is_read = name in self._reset_names or (self._takes_any and not _BOOKKEEPING.fullmatch(name))
            is_question = plain_name(name) in ("prompt", "system") or value in (
                problem.prompt,
                *(message["content"] for message in problem.messages),
            )
            if is_read and not is_question and value is not None:
                state[name] = value
        return digest(state) if state else ""

    def open(self, problem: Problem, seed: int) -> Episode:
        return _Episode(self._make, problem, seed, self._threshold)

    def verifier_source(self, problem: Problem) -> str | None:
        return source_of(self._make)


class _Episode(Episode):
    def __init__(self, make: Callable[..., Any], problem: Problem, seed: int, threshold: float) -> None:
        self._name, self._origin, self._threshold = name_of(make), problem.origin, threshold
        self._instance = self._guarded("__init__", make)
        self._closed = False
        self._latest: str | None = None
        if hasattr(self._instance, "reset"):
            offered = {
                "answer": problem.answer,
                "prompt": problem.prompt,
                "seed": seed % 2**32,
                **problem.columns,
            }
            self.opening = self._text(
                "reset", lambda: call_with(self._instance.reset, copy.deepcopy(offered))
            )

    def step(self, reply: str) -> list[Message]:
        self._latest = reply.strip() or None
        observation = self._text("step", lambda: self._instance.step(reply))
        return [] if observation is None else from_user(observation)

    def verdict(self) -> Verdict | None:
        if not hasattr(self._instance, "score"):
            return None
        given = self._guarded("score", self._instance.score)
        try:
            score, fields = read_score(given)
        except ValueError:
            fault = f"returned {repr(given)[:80]}. It must give a finite number or None"
            raise self._error("score", fault) from None
        feedback = fields.get("feedback") and str(fields["feedback"])
        extra = other_fields(fields, "score", "feedback")
        if score is None:
            return Verdict(None, extra=extra)
        return Verdict(score >= self._threshold, self._latest, score, feedback, extra=extra)

    def close(self) -> None:
        if not self._closed and hasattr(self._instance, "close"):
            self._closed = True
            self._guarded("close", self._instance.close)

    def _text(self, method: str, call: Callable[[], Any]) -> str | None:
        if not isinstance(text := self._guarded(method, call), str | None):
            raise self._error(method, f"returned {repr(text)[:80]}. It must give text or None")
        return text

    def _guarded(self, method: str, call: Callable[[], Any]) -> Any:
        with running(f"On {self._origin}, {self._name}.{method}", _REMEDY):
            return awaited(call())

    def _error(self, method: str, what: str) -> OffleashError:
        return OffleashError(f"On {self._origin}, {self._name}.{method} {what}. {_REMEDY}")
