"""Making a verifier from its name."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from offleash.errors import OffleashError
from offleash.grading.verifiers.base import Verifier
from offleash.grading.verifiers.code import CodeVerifier
from offleash.grading.verifiers.countdown import CountdownVerifier
from offleash.grading.verifiers.exact import ExactVerifier
from offleash.grading.verifiers.functions import FunctionVerifier, UserFunction
from offleash.grading.verifiers.gym import GymVerifier
from offleash.grading.verifiers.json_value import JsonVerifier
from offleash.grading.verifiers.label import LabelVerifier
from offleash.grading.verifiers.maths import MathVerifier
from offleash.grading.verifiers.tool_call import ToolCallVerifier
from offleash.grading.verifiers.verbatim import VerbatimVerifier
from offleash.grading.verifiers.world import WorldVerifier
from offleash.lab.worlds import WORLDS, world_named
from offleash.sandbox.process import Sandbox
from offleash.settings.base import plain_name

_BUILT_IN: dict[str, Callable[[], Verifier]] = {
    "math": MathVerifier,
    "countdown": CountdownVerifier,
    "exact": ExactVerifier,
    "verbatim": VerbatimVerifier,
    "tool-call": ToolCallVerifier,
}
NAMES = (*_BUILT_IN, LabelVerifier.name, JsonVerifier.name)


def make_verifier(
    choice: str | Callable[..., Any],
    threshold: float = 1.0,
    sandbox: Sandbox | None = None,
    *,
    labels: Iterable[str] = (),
    json_schema: Any = None,
) -> Verifier:
    """A user's function is wrapped, and its score is correct at `threshold` or above."""
    if isinstance(choice, str):
        name = plain_name(choice)
        if name in _BUILT_IN:
            return _BUILT_IN[name]()
        if name == LabelVerifier.name:
            return LabelVerifier(labels)
        if name == JsonVerifier.name:
            return JsonVerifier(json_schema)
        if choice.lower() == "code":
            return CodeVerifier(sandbox or Sandbox())
        if choice.startswith("gym:"):
            return GymVerifier(choice.removeprefix("gym:"))
        if world := world_named(choice):
            return WorldVerifier(world)
        if ":" not in choice and not choice.endswith(".py"):
            raise OffleashError(
                f"There is no verifier called {choice!r}. "
                f"Give --verifier one of {', '.join(NAMES)}, code, gym:NAME or FILE.py:FUNCTION."
            )
    return FunctionVerifier(UserFunction(choice), threshold)


def named_verifier(verifier: Any, labels: Collection[str], json_schema: Any) -> Any:
    """Return the verifier that the user named, or that --labels or --json-schema implies, or else None."""
    for flag, is_given, name in (("--labels", labels, "label"), ("--json-schema", json_schema, "json")):
        if is_given and plain_name(verifier := verifier or name) != name:
            raise OffleashError(f"{flag} is for --verifier {name}. Leave it out.")
    return verifier


def is_built_in(name: str) -> bool:
    """Return whether a row of a samples file may choose this verifier. It may not choose `code`, which runs it."""
    return name in NAMES or name in WORLDS or name.startswith("gym:")
