"""The base of environments and their episodes. They work with text, and never see tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from offleash.grading.verifiers.base import Attempt, Verdict, Verifier
from offleash.grading.verifiers.code import cores
from offleash.records.graded_by import rules_fingerprint
from offleash.records.problem import Message, Problem, ProblemSet, Schema
from offleash.sandbox.process import Sandbox


class Episode:
    """One attempt at a problem. By default the first reply ends it, and the verifier grades that."""

    opening: str | None = None
    """A first observation, in addition to the problem's prompt."""
    _verdict: Verdict | None = None

    def step(self, reply: str) -> list[Message]:
        """Return the observations after a full reply, given without reasoning. An empty list ends the episode."""
        return []

    def verdict(self) -> Verdict | None:
        """Called once, however the episode ended. None if the episode has no verdict of its own."""
        return self._verdict

    def close(self) -> None:
        """May be called twice, or from another thread during a step."""


class Environment:
    """Prepares problems and opens episodes for them. The base class has a single turn."""

    name: str | None = None
    max_turns = 1
    max_observation_tokens = 512
    tools: Sequence[Schema] = ()
    workers = 1
    """How many episodes may take a step at once. With 1, steps run on the main thread."""
    at_once = 65_536
    """How many episodes may be open at once."""
    opens = False
    """Whether an episode may start with an observation, `Episode.opening`."""
    judges = False
    """Whether episodes give their own verdicts."""
    uses_seed = False
    """Whether episodes draw their initial state from the seed, so that many rows may be identical."""
    rules_version = 1
    """Goes up with every change to a built-in environment that can change a verdict."""
    default_context: str | None = None
    """The name of the teacher's context."""
    default_features = "text"
    """The name of the features that a discriminator sees."""
    other_prompts: Sequence[str] = ()
    """Columns from which the environment can make a prompt, if a file has no prompt column."""
    own_columns: Sequence[str] = ()
    """Columns that the environment uses itself, and that are left out of the prompt."""

    @property
    def description(self) -> str:
        tools = "".join(f", {tool['function']['name']}" for tool in self.tools)
        return f"{self.name}{tools}, max turns {self.max_turns}"

    @property
    def fingerprint(self) -> str:
        return rules_fingerprint(str(self.name), self.rules_version)

    def pose(self, problems: ProblemSet) -> ProblemSet:
        return problems

    def initial_state(self, problem: Problem) -> str:
        """Return a digest of what an episode starts from besides its prompt, or "" where that is nothing."""
        return ""

    def open(self, problem: Problem, seed: int) -> Episode:
        """All episodes of a group get the same seed."""
        return _ONE_TURN

    def verifier_source(self, problem: Problem) -> str | None:
        """Return the code that grades the problem, if there is any to show to a teacher."""
        return None


_ONE_TURN = Episode()


class Sandboxed(Environment):
    """Its episodes run the model's code in the sandbox, and grade it."""

    judges = True
    own_columns: Sequence[str] = ("image",)  # Here this column names a container image, not a picture.

    def __init__(self, sandbox: Sandbox) -> None:
        sandbox.check()
        self._sandbox, self.workers = sandbox, cores()


@dataclass(frozen=True, kw_only=True)
class PosedProblems(ProblemSet):
    environment: Environment


class EpisodeVerifier(Verifier):
    """Passes on the verdict that each episode has already reached."""

    def __init__(self, environment: Environment) -> None:
        self.name, self._environment = str(environment.name), environment
        self.rules_version, self.reads_columns = environment.rules_version, True

    @property
    def fingerprint(self) -> str:
        return self._environment.fingerprint

    def verify_one(self, attempt: Attempt) -> Verdict:
        return attempt.verdict or Verdict(None)

    def source(self, problem: Problem) -> str | None:
        return self._environment.verifier_source(problem)


def from_user(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]
