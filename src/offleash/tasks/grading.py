"""Grading completions that lie in rows, whoever wrote them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Self

from offleash.records.columns import Columns, cell, is_true
from offleash.records.problem import Problem
from offleash.records.tables import Row
from offleash.tasks.sources import ANSWER_NAMES, PROMPT_NAMES, as_prompt, as_text, read_gold
from offleash.tasks.verifiers.base import Attempt, Verdict, Verifier
from offleash.tasks.verifiers.builtin import is_built_in, make_verifier, verifier_for
from offleash.tasks.verifiers.functions import FunctionError
from offleash.text.reasoning import opens_reasoning

COMPLETION_NAMES = (
    ("completion", "completions"),
    ("response", "responses"),
    ("output", "outputs", "generation", "generations", "model_output"),
    ("prediction", "predictions"),
)


def completions_in(value: Any) -> list[str]:
    """A cell holds one completion, as text or as TRL's list of one message, or a list of completions."""
    several = isinstance(value, list) and not (value and isinstance(value[0], dict))
    return [as_text(each) or "" for each in (value if several else [value])]


class Grader:
    def __init__(
        self,
        columns: Columns,
        verifier: str | Callable[..., Any] | None = None,
        threshold: float = 1.0,
        completion_column: str | None = None,
        answer_column: str | None = None,
    ) -> None:
        self.completion = columns.find(COMPLETION_NAMES, completion_column, "--completion-column")
        self._answer = columns.find(ANSWER_NAMES, answer_column, "--answer-column")
        self._prompt = columns.find(PROMPT_NAMES)
        self._chosen = make_verifier(verifier, threshold) if verifier else None
        if self.completion is None:
            raise columns.missing("completion", "--completion-column")
        if self._answer is None and not (self._chosen and self._chosen.accepts(None)):
            raise columns.missing("answer", "--answer-column")
        self._by_name: dict[str, Verifier] = {}
        self.without_gold: list[str] = []
        self.failures: list[str] = []

    def __call__(self, rows: Sequence[Row]) -> list[list[Verdict]]:
        """For each row, a verdict on each of its completions."""
        attempts = [self._attempts(row) for row in rows]
        verdicts = [[Verdict(None)] * len(of_row) for of_row in attempts]
        places: defaultdict[Verifier, list[tuple[int, int]]] = defaultdict(list)
        for index, (row, of_row) in enumerate(zip(rows, attempts, strict=True)):
            gold = read_gold(row, self._answer)
            verifier = self._verifier(row, gold)
            if verifier.accepts(gold):
                places[verifier] += [(index, position) for position in range(len(of_row))]
            else:
                self.without_gold.append(row.origin)
        for verifier, wanted in places.items():
            results = self._verify(verifier, [attempts[index][position] for index, position in wanted])
            for (index, position), verdict in zip(wanted, results, strict=True):
                verdicts[index][position] = verdict
        return verdicts

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for verifier in filter(None, (self._chosen, *self._by_name.values())):
            verifier.close()

    def _verifier(self, row: Row, gold: Any) -> Verifier:
        """A row may name a built-in verifier. It can never name code to run."""
        if self._chosen:
            return self._chosen
        named = row.values.get("verifier")
        name = named if isinstance(named, str) and is_built_in(named) else verifier_for(gold)
        if name not in self._by_name:
            self._by_name[name] = make_verifier(name)
        return self._by_name[name]

    def _attempts(self, row: Row) -> list[Attempt]:
        values = row.values
        prompt = as_prompt(cell(values, self._prompt), row.origin)
        problem = Problem("", prompt, read_gold(row, self._answer), None, values, row.origin)
        in_reasoning = is_true(values.get("in_reasoning")) or opens_reasoning(problem.messages[-1]["content"])
        truncated = is_true(values.get("truncated")) or values.get("finish_reason") == "length"
        return [
            Attempt(problem, text, (), in_reasoning, truncated)
            for text in completions_in(cell(values, self.completion))
        ]

    def _verify(self, verifier: Verifier, attempts: Sequence[Attempt]) -> list[Verdict]:
        """A function that fails on one completion costs only that one its grade."""
        try:
            return verifier.verify(attempts) if attempts else []
        except FunctionError as error:
            if len(attempts) > 1:
                return [verdict for attempt in attempts for verdict in self._verify(verifier, [attempt])]
            self.failures.append(str(error))
            return [Verdict(None)]
