"""The verifier interface, and the attempts that a verifier grades."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from offleash.records.graded_by import options_column, rules_fingerprint
from offleash.records.problem import AnyProblemSet, Message, Problem, question_in
from offleash.records.rollout import Verdict
from offleash.replies.reasoning import reply_of

__all__ = ["Attempt", "Verdict", "Verifier"]


@dataclass(frozen=True)
class Attempt:
    """One completion of a problem, with the context that a verifier needs to grade it."""

    problem: Problem
    completion: str
    token_ids: Sequence[int] = ()
    in_reasoning: bool = False
    """The prompt opened a reasoning block, so the completion starts inside it."""
    truncated: bool = False
    """The length limit cut the completion off."""
    history: Sequence[Message] = ()
    """The episode's replies and observations before the completion."""
    verdict: Verdict | None = None
    """The episode's own, if its environment gives one."""

    @property
    def reply(self) -> str:
        """The completion without its reasoning, which is what most verifiers grade."""
        return reply_of(self.completion, self.in_reasoning)

    @property
    def question(self) -> str:
        return question_in(self.problem.messages)


class Verifier:
    """Close it, or use it as a context manager, to stop its workers."""

    name: str
    rules_version = 1
    """Goes up with every change to a built-in verifier that can change a grade."""
    reads_columns = False
    """Whether grades depend on a problem's other columns as well as on its gold."""

    @property
    def fingerprint(self) -> str:
        """Two verifiers with the same fingerprint give the same grades."""
        return rules_fingerprint(self.name, self.rules_version)

    @property
    def options(self) -> dict[str, Any]:
        """What it was made with besides its name, which each sample carries: its `labels` or `json_schema`."""
        return {}

    @property
    def parts(self) -> Sequence["Verifier"]:
        """Return the verifiers that do this one's work."""
        return [self]

    def verify(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        """Return one verdict for each attempt, in order. A verifier overrides either this or `verify_one`."""
        return list(map(self.verify_one, attempts))

    def verify_one(self, attempt: Attempt) -> Verdict:
        raise NotImplementedError

    def accepts(self, gold: Any) -> bool:
        """Return whether answers can be graded against this gold. One that grades by other columns takes any."""
        return True

    def check(self, problems: AnyProblemSet) -> AnyProblemSet:
        """Try the verifier on problems as they load, and return those to use, with notes on any unsound ones."""
        return problems

    def with_demonstrations(self, problems: AnyProblemSet) -> AnyProblemSet:
        """Where a gold serves as the reply to imitate, write it in the form that this verifier reads."""
        return problems

    def source(self, problem: Problem) -> str | None:
        """Return the code that grades the problem, if there is any to show to a teacher."""
        return None

    def close(self) -> None:
        """Stop any worker processes."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def verifier_columns(verifier: Verifier | None) -> dict[str, Any]:
    """Return the columns from which a sample's verifier can be made again."""
    return {"verifier": verifier.name, **options_column(verifier.options)} if verifier else {"verifier": None}
