"""What every verifier is given, and what it answers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from offleash.records.problem import Problem


@dataclass(frozen=True)
class Attempt:
    problem: Problem
    completion: str
    token_ids: Sequence[int] = ()
    in_reasoning: bool = False
    """The prompt opened a reasoning block, so the completion starts inside it."""
    truncated: bool = False
    """The length limit cut the completion off."""


@dataclass(frozen=True)
class Verdict:
    correct: bool | None
    """None where the verifier itself failed, which is not a wrong answer."""
    extracted: str | None = None
    """The answer that the completion gives, or None where it gives none."""
    score: float | None = None
    """A reward of the verifier's own. Without one, the recipe says what right and wrong earn."""


class Verifier(ABC):
    name: str

    @abstractmethod
    def verify(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        """One verdict for each attempt, in order."""

    @abstractmethod
    def accepts(self, gold: Any) -> bool:
        """Whether answers can be judged against this gold."""

    def close(self) -> None:  # noqa: B027 (most verifiers hold nothing)
        """Stop any worker processes."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
