"""Problems and problem sets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

Message = dict[str, Any]
Prompt = str | list[Message]
Schema = dict[str, Any]
"""A function's name, description and parameters, as chat templates take them."""


def prompt_text(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    if len(prompt) == 1:
        return str(prompt[0]["content"])
    return "\n\n".join(f"{message['role']}: {message['content']}" for message in prompt)


def question_in(messages: Sequence[Message]) -> str:
    """Return the last user message, since a system prompt or a few-shot example has numbers of its own."""
    for message in reversed(messages):
        if message["role"] == "user":
            return str(message["content"])
    return str(messages[-1]["content"])


@dataclass(frozen=True)
class Problem:
    id: str
    """Derived from the content, so duplicates share it."""
    prompt: Prompt
    """Text or messages, as the source gave it, since TRL's reward functions tell the two apart."""
    answer: Any = None
    """The gold, as it was written."""
    demonstration: str | None = None
    """A reply for the model to imitate."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The source's whole row, under its own column names."""
    origin: str = ""
    """Where the row is, for the user, as in "train.jsonl, line 12"."""
    earlier_replies: tuple[str, ...] = ()
    """In a multi-turn demonstration, the replies before the last one, which is `demonstration`."""
    demonstration_cell: str | None = None
    """Stored runs identify their problems by this, where it is not None: the demonstration as plain text, or ""."""
    ground_truth: Any = None
    """The gold's cell exactly as the file has it, which is what verl gives a reward function."""
    was_text: bool = False
    """The file has the question as text, so TRL's functions get text even if a system message was added."""
    source: str | None = None
    """The name of the problem's source, where there are several."""
    tools: Sequence[Schema] = ()
    """What the model is shown: the row's own tools, or the environment's."""
    gold_is_implied: bool = False
    """The row has no column of golds, so its calls are the gold. Stored runs identify it without one."""
    demonstration_is_composed: bool = False
    """The demonstration has reasoning or calls that `demonstration_cell` lacks, or writes in another way."""

    @property
    def messages(self) -> list[Message]:
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt


@dataclass(frozen=True)
class ProblemSet:
    """The problems of one source, and how they should be asked and graded."""

    name: str
    problems: tuple[Problem, ...]
    """No two problems share an id."""
    verifier: str | None = None
    """A task names its own. For a file, the golds decide."""
    instruction: str | None = None
    """Tells the model how to give its answer, if the source determines that."""
    notes: tuple[str, ...] = ()
    """Sentences that tell the user what was merged or skipped, with counts."""


AnyProblemSet = TypeVar("AnyProblemSet", bound=ProblemSet)
