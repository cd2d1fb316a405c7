"""Grading a reply's tool calls against a row's, without running any."""

from collections.abc import Mapping, Sequence
from typing import Any

from offleash.records.columns import structured
from offleash.tasks.verifiers.base import Attempt, Verdict, Verifier
from offleash.text.json_values import same_json
from offleash.text.reasoning import reply_of
from offleash.text.tool_calls import Call, calls_in, tries_to_call


class ToolCallVerifier(Verifier):
    """A reply is correct if it makes the gold's calls, in any order, and no others."""

    name = "tool-call"

    def accepts(self, gold: Any) -> bool:
        return calls_in_gold(gold) is not None

    def verify(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        return [_verdict(attempt) for attempt in attempts]


def calls_in_gold(gold: Any) -> list[Call] | None:
    """Return the gold's calls, or None if it is something else. An empty list says that no call is right."""
    held = structured(gold)
    if isinstance(held, str):
        reply = reply_of(held)
        return (calls_in(reply) or None) if tries_to_call(reply) else None
    calls = []
    for each in held if isinstance(held, list) else [held]:
        each = each.get("function", each) if isinstance(each, Mapping) else None
        if not isinstance(each, Mapping) or not isinstance(each.get("name"), str):
            return None
        if not isinstance(arguments := structured(each.get("arguments", each.get("parameters"))), dict):
            return None
        calls.append(Call(each["name"], arguments))
    return calls


def _verdict(attempt: Attempt) -> Verdict:
    made, wanted = calls_in(attempt.reply), calls_in_gold(attempt.problem.answer) or []
    for call in made:
        same = [
            each for each in wanted if each.name == call.name and same_json(each.arguments, call.arguments)
        ]
        if not same:
            return Verdict(False)
        wanted.remove(same[0])
    return Verdict(not wanted)
