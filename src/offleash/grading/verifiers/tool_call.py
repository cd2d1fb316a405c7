"""Grading a reply's tool calls against a row's, without running any."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from offleash.answers.json_values import same_json
from offleash.grading.verifiers.base import Attempt, Verdict, Verifier
from offleash.records.tool_use import without_nulls
from offleash.replies.call_formats import value_of
from offleash.replies.reasoning import reply_of
from offleash.replies.tool_calls import Call, calls_in_gold, every_call

_MOST_BLOCKS = 64


class ToolCallVerifier(Verifier):
    """A reply is correct if it makes the gold's calls, in any order, and no others."""

    name = "tool-call"

    def accepts(self, gold: Any) -> bool:
        return calls_in_gold(gold) is not None

    def verify_one(self, attempt: Attempt) -> Verdict:
        wanted, reply = calls_in_gold(attempt.problem.answer), _outside_reasoning(attempt)
        if wanted is None:
            return Verdict(None)
        if not reply.strip():
            return Verdict(False, feedback="There was no reply.")
        if (made := every_call(reply)) is not None:
            # An argument may be nested too deeply, or be too long a number.
            with suppress(RecursionError, ValueError):
                # A reply that was cut off may have been about to make another call.
                fault = _fault(made, wanted) or attempt.truncated * "The reply was cut off."
                return Verdict(not fault, _described(made), feedback=fault or None)
        return Verdict(False, feedback="A tool call could not be read.")


def _outside_reasoning(attempt: Attempt) -> str:
    """Return all such text, since a server would also run a call that comes before a reasoning block."""
    text, parts = attempt.completion, list[str]()
    while (part := reply_of(text, attempt.in_reasoning)).strip():
        if len(parts) == _MOST_BLOCKS:
            return ""
        parts.append(part)
        text = text[: text.rfind(part)]
    return "\n".join(reversed(parts))


def _fault(made: list[Call], wanted: list[Call]) -> str | None:
    """Say what is wrong without giving the gold away, since a model may be shown it."""
    if not (made and wanted):
        return "No tool should be called." if made else "A tool should be called." if wanted else None
    missing, extra = list(wanted), []
    for call in made:
        if match := next((each for each in missing if _is_same(call, each)), None):
            missing = [each for each in missing if each is not match]
        else:
            extra.append(call.name)
    if not extra:
        return "A call is missing." if missing else None
    if any(each.name == extra[0] for each in missing):
        return f"The arguments of {extra[0]} are wrong."
    return f"A call of {extra[0]} should not be made."


def _is_same(first: Call, second: Call) -> bool:
    return first.name == second.name and same_json(_arguments(first, second), _arguments(second, first))


def _arguments(call: Call, other: Call) -> Any:
    """Return a call's arguments. Where its format has no types, a value is text only if the other call's is."""
    arguments = {
        key: value_of(value) if call.is_untyped and not isinstance(other.arguments.get(key), str) else value
        for key, value in call.arguments.items()
    }
    return without_nulls(arguments)


def _described(calls: Sequence[Call]) -> str:
    """Write the calls so that their order, and that of their arguments, makes no difference."""
    texts = (
        f"{call.name}({json.dumps(call.arguments, ensure_ascii=False, sort_keys=True)})" for call in calls
    )
    return "; ".join(sorted(texts)) or "no call"
