"""The exact tokens of one attempt at a problem, and how the attempt was scored."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

from offleash.records.problem import Message, Problem

Stop = Literal["end", "length"]
Outcome = Literal["correct", "truncated", "unanswered", "wrong", "unknown"]
OUTCOMES: tuple[Outcome, ...] = ("correct", "wrong", "unanswered", "truncated", "unknown")
STUDENT, TEACHER = "student", "teacher"
TRUE_ACCURACY, HACK_RATE = "true_accuracy", "hack_rate"
DATA_SOURCE = "data_source"
_Note = TypeVar("_Note")


def outcome_of(correct: bool | None, truncated: bool, answered: bool) -> Outcome:
    """Tell the three ways to miss apart, since a model that only learns to finish or to format has learned no maths."""
    if correct is None:
        return "unknown"
    if correct:
        return "correct"
    return "truncated" if truncated else "wrong" if answered else "unanswered"


@dataclass(frozen=True)
class Verdict:
    correct: bool | None
    """None where the verifier itself failed, which is not a wrong answer."""
    extracted: str | None = None
    """The answer that the completion gives, or None where it gives none."""
    score: float | None = None
    """The verifier's own reward. Without one, the recipe says what right and wrong earn."""
    feedback: str | None = None
    """What went wrong, in words that a model may be shown."""
    measures: Mapping[str, float] = field(default_factory=dict)
    """Measures of what the verifier misses, such as `TRUE_ACCURACY`. They are logged, and never trained on."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """What a user's function reported besides its score."""


@dataclass(frozen=True)
class Turn:
    """A run of tokens from the policy or from the environment."""

    ids: tuple[int, ...]
    by_policy: bool = True
    """False for a hint, and for tokens that an environment put between the policy's."""
    logprobs: tuple[float, ...] | None = None
    """The sampler's, where the tokens were sampled."""


@dataclass(frozen=True)
class Rollout:
    """One completion of one prompt, or one whole episode: its exact tokens, and how it was scored.

    An objective mostly reads `text`, `correct`, `reward`, `scores`, `truncated` and `length`. A rollout is frozen,
    so `collect` passes its own findings to the objective on a copy, with `with_note`.

    Example:
        class Words(NamedTuple):
            count: int

        noted = rollout.with_note(Words(len(rollout.text.split())))
        print(noted.correct, noted.reward, noted.note(Words).count)
    """

    key: str
    problem: Problem
    sample: int
    prompt_ids: tuple[int, ...]
    turns: tuple[Turn, ...]
    text: str
    """The policy's last turn, after any hint, decoded from the ids. It is never encoded again."""
    stop: Stop
    in_reasoning: bool = False
    entropy: float | None = None
    """Over the whole vocabulary, in nats, averaged over the sampled tokens."""
    stage: str = ""
    role: str = STUDENT
    policy_version: int = 0
    """How many steps the run had taken when the rollout was made."""
    copy_of: str | None = None
    """The key of the rollout that this one repeats as a demonstration."""
    follow_up: bool = False
    """Sampled because of how earlier rollouts fared, and so no fair sample of the policy."""
    hint: str | None = None
    """Text that the reply was made to start with. Its tokens are the first turn, and are not the policy's."""
    finish_reason: str | None = None
    """Why the reply ended, in a chat endpoint's own words."""
    correct: bool | None = None
    extracted: str | None = None
    scores: Mapping[str, float | None] = field(default_factory=dict)
    reward: float | None = None
    """The total. None where nothing could score the rollout, which keeps it out of the baseline and the loss."""
    measures: Mapping[str, float] = field(default_factory=dict)
    extra: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """What each of the user's functions reported besides its score, by the function's name."""

    # The next four fields belong to an episode in an environment.
    opening: str | None = None
    """The first observation, which the prompt holds."""
    history: tuple[Message, ...] = ()
    """The replies and observations before `text`."""
    verdict: Verdict | None = None
    """The environment's own, if it gives one."""
    feedback: str | None = None

    privileged: str | None = None
    """The context that was added to the prompt for this rollout's role."""
    notes: Mapping[type, Any] = field(default_factory=dict)
    """A method's own records, passed from collecting to its objective. They are not logged."""

    def with_note(self, note: object) -> "Rollout":
        return replace(self, notes={**self.notes, type(note): note})

    def note(self, kind: type[_Note]) -> _Note:
        """Return the record of that class which `with_note` attached."""
        note: _Note = self.notes[kind]
        return note

    @property
    def ids(self) -> tuple[int, ...]:
        return tuple(token for turn in self.turns for token in turn.ids)

    @property
    def own_ids(self) -> list[int]:
        return [token for turn in self.turns if turn.by_policy for token in turn.ids]

    @property
    def by_policy(self) -> tuple[bool, ...]:
        return tuple(turn.by_policy for turn in self.turns for _ in turn.ids)

    @property
    def length(self) -> int:
        """The number of the policy's own tokens, the stop token included."""
        return sum(len(turn.ids) for turn in self.turns if turn.by_policy)

    @property
    def logprobs(self) -> list[float]:
        return [logprob for turn in self.turns for logprob in turn.logprobs or ()]

    @property
    def replies(self) -> list[str]:
        return [
            *(message["content"] for message in self.history if message["role"] == "assistant"),
            self.text,
        ]

    @property
    def truncated(self) -> bool:
        return self.stop == "length"

    @property
    def outcome(self) -> Outcome:
        return outcome_of(self.correct, self.truncated, self.extracted is not None)

    def sample_row(self) -> dict[str, Any]:
        return {
            "id": self.problem.id,
            "sample": self.sample,
            "prompt": self.problem.prompt,
            "completion": self.text,
            "answer": self.problem.answer,
            "correct": self.correct,
            "extracted": self.extracted,
            "outcome": self.outcome,
            "truncated": self.truncated,
            "in_reasoning": self.in_reasoning,
            "tokens": self.length,
            "entropy": self.entropy,
            **self._present("finish_reason", "opening", "history", "feedback", "measures"),
            **({DATA_SOURCE: self.problem.source} if self.problem.source else {}),
        }

    def log_row(self) -> dict[str, Any]:
        """Return a sample's row with all that it takes to train on the rollout again."""
        return {
            "key": self.key,
            **self.sample_row(),
            "stage": self.stage,
            "role": self.role,
            "policy_version": self.policy_version,
            "copy_of": self.copy_of,
            "scores": dict(self.scores),
            "reward": self.reward,
            "prompt_ids": self.prompt_ids,
            "turns": [vars(turn) for turn in self.turns],
            **self._present("privileged", "extra", "follow_up", "hint"),
        }

    def _present(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    @classmethod
    def from_log_row(cls, row: Mapping[str, Any], problem: Problem) -> "Rollout":
        turns = (
            Turn(tuple(turn["ids"]), turn["by_policy"], turn["logprobs"] and tuple(turn["logprobs"]))
            for turn in row["turns"]
        )
        changed: dict[str, Any] = {
            "problem": problem,
            "prompt_ids": tuple(row["prompt_ids"]),
            "turns": tuple(turns),
            "text": row["completion"],
            "stop": "length" if row["truncated"] else "end",
            "history": tuple(row.get("history", ())),
        }
        return cls(**{name: row[name] for name in cls.__dataclass_fields__ if name in row} | changed)


Group = tuple[Rollout, ...]
"""The rollouts of one problem that were sampled together. `collect` returns groups, and an objective takes them.

Example:
    def pass_rate(group: Group) -> float:
        return sum(bool(rollout.correct) for rollout in group) / len(group)
"""
