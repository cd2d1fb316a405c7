"""This module defines environments and their episodes. They work with text, and never see tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from offleash.grading.verifiers.base import Attempt, Verdict, Verifier
from offleash.grading.verifiers.code import cores
from offleash.records.graded_by import rules_fingerprint
from offleash.records.problem import Message, Problem, ProblemSet, Schema
from offleash.sandbox.bubblewrap import Sandbox


class Episode:
    """An episode is one attempt at a problem. By default the first reply ends it, and the verifier grades that."""

    opening: str | None = None
    """This is the first observation, if there is one in addition to the problem's prompt."""

    def step(self, reply: str) -> list[Message]:
        """Return the observations after a full reply, given without reasoning. An empty list ends the episode."""
        return []

    def verdict(self) -> Verdict | None:
        """Return the episode's own verdict, if it has one. This is called once, however the episode ended."""
        return None

    def close(self) -> None:
        """Release the episode's resources. This may be called twice, or from another thread during a step."""


class Environment:
    """An environment prepares problems and opens episodes for them. This base class has a single turn."""

    name: str | None = None
    max_turns = 1
    max_observation_tokens = 512
    tools: Sequence[Schema] = ()
    workers = 1
    """This many episodes may take a step at once. With 1, steps run on the main thread."""
    at_once = 65_536
    """This many episodes may be open at once."""
    opens = False
    """This is true if an episode may start with an observation, `Episode.opening`."""
    judges = False
    """This is true if episodes give their own verdicts."""
    uses_seed = False
    """This is true if episodes draw their initial state from the seed, so many rows may be identical."""
    rules_version = 1
    """This goes up with every change to a built-in environment that can change a verdict."""
    default_context: str | None = None
    """This names the teacher's context, unless the user chooses another."""
    default_features = "text"
    """This names the features that a discriminator sees, unless the user chooses others."""
    other_prompts: Sequence[str] = ()
    """The environment can make a prompt from these columns, if a file has no prompt column."""
    own_columns: Sequence[str] = ()
    """The environment uses these columns itself, so they are left out of the prompt."""

    @property
    def description(self) -> str:
        tools = "".join(f", {tool['function']['name']}" for tool in self.tools)
        return f"{self.name}{tools}, max turns {self.max_turns}"

    @property
    def fingerprint(self) -> str:
        return rules_fingerprint(str(self.name), self.rules_version)

    def pose(self, problems: ProblemSet) -> ProblemSet:
        """Return the problems as this environment presents them to the model."""
        return problems

    def initial_state(self, problem: Problem) -> str:
        """Return a digest of what an episode starts from besides its prompt, or "" where that is nothing."""
        return ""

    def open(self, problem: Problem, seed: int) -> Episode:
        """Start an episode. All episodes of a group get the same seed."""
        return _ONE_TURN

    def verifier_source(self, problem: Problem) -> str | None:
        """Return the code that grades the problem, if there is any to show to a teacher."""
        return None


_ONE_TURN = Episode()


class Sandboxed(Environment):
    """The episodes of such an environment run the model's code in the sandbox, and grade it."""

    judges = True
    own_columns: Sequence[str] = ("image",)  # Here this column names a container image, not a picture.

    def __init__(self, sandbox: Sandbox) -> None:
        sandbox.check()
        self._sandbox, self.workers = sandbox, cores()


@dataclass(frozen=True, kw_only=True)
class PosedProblems(ProblemSet):
    """This problem set has been prepared by an environment, and keeps a reference to it."""

    environment: Environment


class EpisodeVerifier(Verifier):
    """This verifier returns the verdict that each episode has already reached."""

    def __init__(self, environment: Environment) -> None:
        self.name, self._environment = str(environment.name), environment
        self.rules_version, self.reads_columns = environment.rules_version, True

    @property
    def fingerprint(self) -> str:
        return self._environment.fingerprint

    def accepts(self, gold: Any) -> bool:
        return True

    def verify(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        return [attempt.verdict or Verdict(None) for attempt in attempts]

    def source(self, problem: Problem) -> str | None:
        return self._environment.verifier_source(problem)


def from_user(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]
