"""In `--env code`, the model writes Python to pass a problem's tests, and retries after seeing a failure."""

from dataclasses import replace

from offleash.data.problems import problem_id
from offleash.environments.base import Episode, Sandboxed, from_user
from offleash.grading.suites import Suite, reference_of, suite_of
from offleash.grading.suites.showing import example_test, suite_source
from offleash.grading.suites.trial import check_empty_solution_fails, with_tests
from offleash.grading.verifiers.base import Verdict
from offleash.grading.verifiers.code import CodeVerifier, judge_reply
from offleash.records.problem import Message, Problem, ProblemSet
from offleash.sandbox.process import Sandbox

_INSTRUCTION = "Reply with the code in one ```python block."


class Code(Sandboxed):
    name, default_context, max_turns = "code", "sibling", 2
    rules_version = CodeVerifier.rules_version

    def pose(self, problems: ProblemSet) -> ProblemSet:
        problems = check_empty_solution_fails(with_tests(problems), self._sandbox, self.workers)
        return replace(problems, problems=tuple(map(_posed, problems.problems)), instruction=_INSTRUCTION)

    def open(self, problem: Problem, seed: int) -> Episode:
        return Attempts(problem, self._sandbox, self.max_turns)

    def verifier_source(self, problem: Problem) -> str | None:
        return suite_source(suite_of(problem.columns, problem.prompt))


class Attempts(Episode):
    def __init__(self, problem: Problem, sandbox: Sandbox, allowed: int) -> None:
        self._problem, self._sandbox, self._left = problem, sandbox, allowed
        self._verdict: Verdict = Verdict(False)

    def step(self, reply: str) -> list[Message]:
        suite = suite_of(self._problem.columns, self._problem.prompt)
        assert suite
        self._verdict, self._left = judge_reply(reply, suite, self._sandbox), self._left - 1
        again = self._verdict.correct is False and self._left
        return from_user(f"{self._verdict.feedback}\nCorrect the code.") if again else []


def _posed(problem: Problem) -> Problem:
    suite, prompt = suite_of(problem.columns, problem.prompt), problem.prompt
    if isinstance(prompt, str) and suite:
        prompt = _question(prompt, suite)
    elif problem.was_text and suite:  # A system message or earlier turns precede the question.
        *earlier, question = problem.messages
        prompt = [*earlier, {**question, "content": _question(question["content"], suite)}]
    reference = reference_of(problem.columns)
    demonstration = f"```python\n{reference.strip()}\n```" if reference and "```" not in reference else None
    return replace(
        problem,
        id=problem_id(prompt),
        prompt=prompt,
        answer=None,
        demonstration=problem.demonstration
        if problem.earlier_replies
        else demonstration or problem.demonstration,
    )


def _question(prompt: str, suite: Suite) -> str:
    if suite.uses_stdin:
        return f"{prompt.rstrip()}\n\nRead from standard input, and print to standard output."
    if suite.stub and suite.stub.startswith(prompt.rstrip()):
        return f"Complete this function.\n\n```python\n{prompt.strip()}\n```"
    # MBPP's prompts do not say what the function is called or takes. Its first test does.
    if example := example_test(suite):
        return f"{prompt.rstrip()}\nIt must pass tests such as:\n{example}"
    owner, _, method = suite.entry_point.rpartition("().")
    if owner and not (owner in prompt and method in prompt):
        if suite.starter_code:
            return f"{prompt.rstrip()}\n\n```python\n{suite.starter_code.strip()}\n```"
        return f"{prompt.rstrip()}\nDefine the class {owner}, with the method {method}."
    unnamed = [name for name in suite.names if name not in prompt]
    return f"{prompt.rstrip()}\nDefine {', '.join(unnamed)}." if unnamed else prompt
