"""What a lab world is made of. Its texts are words separated by spaces, and each word is one token."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from random import Random
from typing import Any

from offleash.records.problem import Problem
from offleash.records.rollout import Verdict
from offleash.records.seeds import derive_seed

_PARTS = ("test", "dev", *["train"] * 6)

GENTLE_EXPDIS = {"explorer_lr_factor": 1, "finetune_lr_factor": 1, "finetune_batch": 8}
"""A world's learning rate is near the most that its model can bear, so no stage of ExpDis may multiply it."""


@dataclass(frozen=True)
class Pretraining:
    """The size of a world's model, and how it is pretrained."""

    layers: int = 4
    width: int = 96
    steps: int = 1600
    batch: int = 128
    lr: float = 3e-3


@dataclass(frozen=True)
class World:
    name: str
    words: tuple[str, ...]
    rows: Callable[..., Iterator[dict[str, Any]]]
    """Given a split, a seed and the task's options, yields rows with `question`, `answer` and `solution`."""
    solutions: Callable[[Any], Sequence[str]]
    """Given a gold, returns every correct completion, or just examples if the world has a `judge`."""
    corpus: Callable[[Random], Iterator[tuple[str, str]]]
    """Yields prompts and replies to pretrain on, without end, and never a held-out problem."""
    pretraining: Pretraining = Pretraining()
    privileged: str | None = None
    """The template of a teacher's context, in the world's vocabulary."""
    tools: tuple[Callable[..., Any], ...] = ()
    judge: Callable[[Problem, str], Verdict] | None = None
    """Grades a completion where the correct ones cannot all be listed. Metrics are then sampled."""
    features: str = "text"
    """The name of the features that a discriminator sees."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Settings with which the world's own model learns. Under "recipes" are those of single recipes, by name."""


@lru_cache(maxsize=2**14)
def part_of(*problem: object) -> str:
    """Assign a problem to "train", "dev" or "test" by its hash."""
    return _PARTS[derive_seed(*problem) % len(_PARTS)]


def held_out_part(split: str, held_out: str) -> str:
    """Return the part to draw a split from. `held_out="dev"` gives separate held-out problems for tuning."""
    if held_out not in ("test", "dev"):
        raise ValueError("held_out is test or dev")
    return held_out if split == "test" else "train"
