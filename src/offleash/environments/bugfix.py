"""In `--env bugfix`, the model makes a buggy function pass its tests."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from offleash.data.problems import filter_problems
from offleash.environments.base import Episode
from offleash.environments.code import Attempts, Code
from offleash.grading.suites import reference_of, suite_of, whole_program
from offleash.grading.suites.submission import code_in
from offleash.grading.suites.trial import check_empty_solution_fails, with_tests
from offleash.grading.verifiers.base import Verdict
from offleash.records.columns import Columns, cell
from offleash.records.messages import as_text
from offleash.records.problem import Problem, ProblemSet
from offleash.records.seeds import digest
from offleash.replies.edits import edit_size

BUGGY_NAMES = ("buggy_solution", "buggy_code", "buggy")


class BugFix(Code):
    """Also measures the size of the edit, since tests cannot tell a patch from a rewrite."""

    name, max_turns, default_features, other_prompts = "bugfix", 1, "edit", BUGGY_NAMES

    def pose(self, problems: ProblemSet) -> ProblemSet:
        remedy = f"Call that column {' or '.join(BUGGY_NAMES)}."
        problems = filter_problems(
            with_tests(problems), lambda each: bool(buggy_code(each.columns)), "buggy code", remedy
        )
        problems = check_empty_solution_fails(problems, self._sandbox, self.workers)
        instruction = "Reply with the corrected code in one ```python block."
        return replace(problems, problems=tuple(map(_posed, problems.problems)), instruction=instruction)

    def open(self, problem: Problem, seed: int) -> Episode:
        return _Patches(problem, self._sandbox, self.max_turns)


class _Patches(Attempts):
    def verdict(self) -> Verdict:
        verdict, problem = self._verdict, self._problem
        if not verdict.correct:
            return verdict
        replies = {
            "edit_size": f"````python\n{verdict.extracted}\n````",
            "human_edit_size": problem.demonstration,
        }
        sizes = {
            name: edit_size(*edit_in(problem.columns, reply)) for name, reply in replies.items() if reply
        }
        return replace(verdict, measures=sizes)


def buggy_code(columns: Mapping[str, Any]) -> str | None:
    code = as_text(cell(columns, Columns("", [columns]).find([[name] for name in BUGGY_NAMES])))
    return code and whole_program(getattr(suite_of(columns), "stub", ""), code)


def edit_in(columns: Mapping[str, Any], reply: str) -> tuple[str, str]:
    """Return the program before and after the reply's edit."""
    suite = suite_of(columns)
    return buggy_code(columns) or "", whole_program(getattr(suite, "stub", ""), code_in(reply, suite))


def _posed(problem: Problem) -> Problem:
    buggy, fixed = (buggy_code(problem.columns) or "").strip(), reference_of(problem.columns)
    # The row's prompt may be the function's signature, or the code itself.
    statement = problem.prompt.strip() if isinstance(problem.prompt, str) else ""
    request = "" if statement in buggy else f"{statement}\n\n"
    question = f"{request}This code has a bug. Fix it.\n\n```python\n{buggy}\n```"
    prompt = (
        question
        if isinstance(problem.prompt, str)
        else [*problem.prompt, {"role": "user", "content": question}]
    )
    patch = f"```python\n{fixed.strip()}\n```" if fixed and "```" not in fixed else problem.demonstration
    return replace(problem, id=digest(prompt), prompt=prompt, answer=None, demonstration=patch)
