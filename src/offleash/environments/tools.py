"""In `--env tools`, the model calls functions until it replies without a call. The verifier grades that reply."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from offleash.environments.base import Environment, Episode
from offleash.environments.toolbox import Result, Tool, calculator, python_runner
from offleash.errors import OffleashError
from offleash.grading.verifiers.code import cores
from offleash.records.problem import Message, Problem, ProblemSet
from offleash.replies.tool_calls import calls_in, tries_to_call
from offleash.sandbox.process import Sandbox
from offleash.user_code.calling import load

_UNREADABLE = "Error: the call could not be read. Write it in the format that you were given."
_LONGEST_LOGGED_RESULT = 16_384


class Tools(Environment):
    name, default_context, max_turns, at_once = "tools", "attempts", 8, 4096

    def __init__(self, choices: Sequence[str | Callable[..., Any]], sandbox: Sandbox) -> None:
        tools = [Tool(_function(choice, sandbox)) for choice in choices]
        self._calls, self.tools = _Calls({tool.name: tool for tool in tools}), [tool.schema for tool in tools]
        names = [tool.name for tool in tools]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise OffleashError(f"Two tools are called {repeated[0]}. Rename one, or leave it out.")
        chosen = {str(choice).lower() for choice in choices}
        self.workers = cores() if chosen - {"calculator"} == {"python"} else 1

    def pose(self, problems: ProblemSet) -> ProblemSet:
        posed = (replace(each, tools=self.tools) for each in problems.problems)
        return replace(problems, problems=tuple(posed))

    def open(self, problem: Problem, seed: int) -> Episode:
        return self._calls


class _Calls(Episode):
    def __init__(self, tools: dict[str, Tool]) -> None:
        self._tools = tools

    def step(self, reply: str) -> list[Message]:
        unknown = f"there is no such tool. Choose from {', '.join(self._tools)}."
        results = []
        for call in calls_in(reply):
            if call.name in self._tools:
                results.append((call.name, self._tools[call.name](call.arguments)))
            else:
                results.append(("unknown", Result.error(unknown, f"Tool {call.name} not found.")))
        if not results and tries_to_call(reply):
            results = [("unknown", Result(_UNREADABLE, _UNREADABLE))]
        return [_message(name, result) for name, result in results]


def _message(name: str, result: Result) -> Message:
    """Samples store the message, so that a reward function gets the same when they are graded again."""
    message = {"role": "tool", "name": name, "content": result.text}
    if result.returned != result.text and len(result.text) <= _LONGEST_LOGGED_RESULT:
        message["returned"] = result.returned
    return message


def _function(choice: str | Callable[..., Any], sandbox: Sandbox) -> Callable[..., Any]:
    if callable(choice):
        return choice
    if choice.lower() == "calculator":
        return calculator
    if choice.lower() == "python":
        return python_runner(sandbox)
    if ".py:" not in choice:
        raise OffleashError(
            f"There is no tool {choice!r}. Give --tool calculator, python or FILE.py:FUNCTION."
        )
    return load(choice)
