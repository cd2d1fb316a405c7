"""`code`: write Python that passes a problem's tests, and try again after seeing how it failed."""

import ast
from dataclasses import replace

from offleash.records.problem import Message, Problem, ProblemSet
from offleash.tasks.environments.base import Episode, Sandboxed, from_user
from offleash.tasks.sandbox.cell import Sandbox
from offleash.tasks.sources import problem_id, with_what_is_needed
from offleash.tasks.suites import LAYOUTS, Asserts, Pairs, reference_of, suite_of
from offleash.tasks.verifiers.base import Verdict
from offleash.tasks.verifiers.code import judge_reply, suite_source

_INSTRUCTION = "Reply with the code in one ```python block."


class Code(Sandboxed):
    name, usual_context, max_turns = "code", "sibling", 2

    def pose(self, problems: ProblemSet) -> ProblemSet:
        problems = with_tests(problems)
        return replace(problems, problems=tuple(map(_posed, problems.problems)), instruction=_INSTRUCTION)

    def open(self, problem: Problem, seed: int) -> Episode:
        return Attempts(problem, self._sandbox, self.max_turns)

    def verifier_source(self, problem: Problem) -> str | None:
        return suite_source(suite_of(problem.columns))


class Attempts(Episode):
    def __init__(self, problem: Problem, sandbox: Sandbox, allowed: int) -> None:
        self._problem, self._sandbox, self._left = problem, sandbox, allowed
        self._verdict = Verdict(False)

    def step(self, reply: str) -> list[Message]:
        suite = suite_of(self._problem.columns)
        assert suite
        self._verdict, self._left = judge_reply(reply, suite, self._sandbox), self._left - 1
        again = self._verdict.correct is False and self._left
        return from_user(f"{self._verdict.feedback}\nCorrect the code.") if again else []

    def verdict(self) -> Verdict:
        return self._verdict


def with_tests(problems: ProblemSet) -> ProblemSet:
    remedy = f"Give each row {LAYOUTS}."
    return with_what_is_needed(problems, lambda each: bool(suite_of(each.columns)), "tests", remedy)


def _posed(problem: Problem) -> Problem:
    suite, prompt = suite_of(problem.columns), problem.prompt
    if isinstance(prompt, str) and suite:
        prompt = _question(prompt, suite)
    reference = reference_of(problem.columns)
    demonstration = f"```python\n{reference.strip()}\n```" if reference and "```" not in reference else None
    return replace(
        problem,
        id=problem_id(prompt),
        prompt=prompt,
        answer=None,
        demonstration=problem.demonstration if problem.lead_up else demonstration or problem.demonstration,
    )


def _question(prompt: str, suite: Asserts | Pairs) -> str:
    if isinstance(suite, Pairs):
        return f"{prompt.rstrip()}\n\nRead from standard input, and print to standard output."
    if suite.stub and suite.stub.startswith(prompt.rstrip()):
        return f"Complete this function.\n\n```python\n{prompt.strip()}\n```"
    # MBPP's prompts do not say what the function is called or takes. Its first test does.
    checks = suite.checks()
    if len(checks) > 1 and checks[0].col_offset == 0:
        return f"{prompt.rstrip()}\nIt must pass tests such as:\n{ast.get_source_segment(suite.tests, checks[0])}"
    unnamed = [name for name in suite.names if name not in prompt]
    return f"{prompt.rstrip()}\nDefine {', '.join(unnamed)}." if unnamed else prompt
