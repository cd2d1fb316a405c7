"""Checking golds, and dropping the problems whose gold no answer could match, since they would teach nothing."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from offleash.answers.notation import unwrapped
from offleash.errors import OffleashError
from offleash.grading.verifiers.base import Verifier
from offleash.records.problem import AnyProblemSet, Problem, ProblemSet

_EXAMPLES, _LONGEST_EXAMPLE = 3, 60
_PLACEHOLDER = re.compile(
    r"\W*(?:proof|notfound|todo|tbd|(?:see|refer to) (?:the )?(?:solution|proof|explanation)"
    r"|略|(?:证明)?见解[析答])\W*",
    re.IGNORECASE,
)
IFEVAL_KEYS = ("instruction_id", "instruction_id_list", "func_name")
_CONSTRAINTS = re.compile(
    rf"""["'](?:{"|".join(IFEVAL_KEYS)}|constraint(?:s|_type)?)["']\s*:"""
    r"|\b(?:keywords|language|length_constraints|detectable_\w+|combination|startend|change_case|punctuation):[a-z_]{5}"
)


class UnmatchableGolds(OffleashError):
    """Most of a file's golds do not pass when they are given as the answer."""


def with_matchable_golds(problems: AnyProblemSet, verifier: Verifier) -> AnyProblemSet:
    """Drop the problems whose gold the verifier does not accept, and count them in the set's notes."""
    kept, rejected = [], []
    for problem in problems.problems:
        if problem.answer is None or verifier.accepts(problem.answer):
            kept.append(problem)
        else:
            rejected.append(problem)
    if not rejected:
        return problems
    finding = _finding(problems, rejected, verifier)
    # A placeholder says that its row has no gold, and not that the column or the verifier is the wrong one.
    unmatchable = sum(not is_placeholder(problem.answer) for problem in rejected)
    if max(unmatchable, 1) > sum(problem.answer is not None for problem in kept):
        raise UnmatchableGolds(finding)
    return replace(
        problems, problems=tuple(kept), notes=(*problems.notes, f"{finding} Those rows were skipped.")
    )


def is_placeholder(gold: Any) -> bool:
    """Return whether the gold stands in for an answer that the row lacks, as NuminaMath's `proof` does."""
    return isinstance(gold, str) and len(gold) < 99 and _PLACEHOLDER.fullmatch(unwrapped(gold)) is not None


def is_answer(gold: Any) -> bool:
    """Return False for a placeholder, and for IFEval's rules for a reply, which no reply that obeys them states."""
    text = str(gold).lstrip()
    return not (is_placeholder(gold) or (text.startswith(("[", "{")) and _CONSTRAINTS.search(text)))


def passes_only_itself(gold: str, passes: Callable[[str], bool | None]) -> bool:
    """Return whether the gold passes bare and after "The answer is", and does not with its numbers changed."""
    # Either end of "2 + 3 = 5" or "√2 ≈ 1.41" may be no part of the answer, but not both.
    numbers = [number.start() for number in re.finditer(r"\d[\d.,]*", gold)]
    others = [f"{gold[:at]}{int(gold[at]) % 9 + 1}{gold[at + 1 :]}" for at in numbers[:1] + numbers[-1:]]
    tells_apart = not others or not all(passes(f"The answer is {other}") for other in others)
    return bool(passes(gold) and passes(f"The answer is {gold}") and tells_apart)


def _finding(problems: ProblemSet, rejected: list[Problem], verifier: Verifier) -> str:
    golds = sum(problem.answer is not None for problem in problems.problems)
    examples = "; ".join(map(_example, rejected[:_EXAMPLES]))
    return (
        f"Of the {golds:,} golds of {problems.name}, {len(rejected):,} can match no answer "
        f"under the {verifier.name} verifier, such as {examples}."
    )


def _example(problem: Problem) -> str:
    text = repr(problem.answer)
    return f"{text[:_LONGEST_EXAMPLE]}{'…' * (len(text) > _LONGEST_EXAMPLE)} ({problem.origin})"
