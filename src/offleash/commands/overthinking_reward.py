"""The overthinking penalty as a reward function for TRL."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from offleash.errors import OffleashError
from offleash.grading.verifiers.base import Attempt, Verifier
from offleash.grading.verifiers.builtin import make_verifier
from offleash.overthinking_audit.markers import Markers, read_markers
from offleash.overthinking_audit.patterns import Patterns
from offleash.overthinking_audit.penalty import penalty
from offleash.overthinking_audit.trace import ReasoningTrace
from offleash.overthinking_audit.user_patterns import Choice, with_patterns
from offleash.records.messages import as_prompt
from offleash.records.problem import Problem, question_in
from offleash.replies.reasoning import opens_reasoning

_GOLD_COLUMNS = ("answer", "solution", "gold", "ground_truth")


def overthinking_reward(
    weight: float = 0.5,
    *,
    half: float = 500,
    markers: str | os.PathLike[str] | Iterable[str] | None = None,
    pattern: Choice | Iterable[Choice] = (),
    verifier: str | Callable[..., Any] = "math",
    answer_column: str | None = None,
) -> Callable[..., list[float]]:
    """Return a function for TRL's `reward_funcs`, to be used beside an accuracy reward of 1 or 0.

    It gives a correct completion with n flagged words −weight·n/(n + half), and any other completion 0. The gold is
    in `answer_column`, or else in `answer`, `solution`, `gold` or `ground_truth`. In `train`, give
    `reward="overthinking"` instead.

    Example:
        penalty = offleash.overthinking_reward(0.5, half=500)
        trainer = GRPOTrainer(model, reward_funcs=[accuracy_reward, penalty], train_dataset=problems)
    """
    if not (0 <= weight <= 1 and half > 0):
        raise OffleashError("Give overthinking_reward a weight of 0 to 1, and a `half` above 0.")
    columns = (answer_column,) if answer_column else _GOLD_COLUMNS
    return _Reward(
        weight, half, with_patterns(pattern), read_markers(markers), make_verifier(verifier), columns
    )


@dataclass
class _Reward:
    weight: float
    half: float
    patterns: Patterns
    markers: Markers
    verifier: Verifier
    gold_columns: Sequence[str]

    def __post_init__(self) -> None:
        self.__name__ = "overthinking"  # TRL names its metrics by this.

    def __call__(
        self, completions: Sequence[Any], prompts: Sequence[Any] = (), **columns: Any
    ) -> list[float]:
        lists = {
            name: each
            for name, each in columns.items()
            if isinstance(each, list) and len(each) == len(completions)
        }
        gold = next((name for name in self.gold_columns if name in lists), None)
        if gold is None and not self.verifier.accepts(None):
            raise OffleashError(
                "Only correct answers pay for overthinking, and no column has the gold. Give overthinking_reward "
                f"one of these as answer_column: {', '.join(lists)}."
            )
        attempts = []
        for index, completion in enumerate(completions):
            row = {name: values[index] for name, values in lists.items()}
            problem = Problem(
                "", as_prompt(prompts[index] if prompts else "", "a prompt"), row.get(gold or ""), None, row
            )
            attempts.append(
                Attempt(
                    problem, _replies(completion)[-1], (), opens_reasoning(problem.messages[-1]["content"])
                )
            )
        gradable = [
            index for index, each in enumerate(attempts) if self.verifier.accepts(each.problem.answer)
        ]
        verdicts = self.verifier.verify([attempts[index] for index in gradable]) if gradable else []
        correct = {index for index, verdict in zip(gradable, verdicts, strict=True) if verdict.correct}
        return [
            self._score(each, _replies(completions[index])[:-1]) if index in correct else 0.0
            for index, each in enumerate(attempts)
        ]

    def _score(self, attempt: Attempt, earlier_replies: Sequence[str]) -> float:
        question = question_in(attempt.problem.messages)
        trace = ReasoningTrace(
            attempt.completion, attempt.in_reasoning, question, None, True, markers=self.markers
        )
        return 0.0 - self.weight * penalty(trace.after(earlier_replies), self.patterns, self.half)


def _replies(completion: Any) -> list[str]:
    if isinstance(completion, str):
        return [completion]
    earlier = (each for each in completion[:-1] if each.get("role") == "assistant")
    return list(map(_text, (*earlier, completion[-1])))


def _text(message: Any) -> str:
    """Return a reply's full text. TRL passes the reasoning separately if the tokenizer parses replies."""
    reasoning, reply = message.get("reasoning_content"), message.get("content") or ""
    return f"<think>{reasoning}</think>{reply}" if reasoning else str(reply)
