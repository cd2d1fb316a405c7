"""What a world is. Its texts are words with a space between them, and each word is one token of its model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from random import Random
from typing import Any

from offleash.records.problem import Problem
from offleash.records.seeds import derive_seed
from offleash.tasks.verifiers.base import Attempt, Verdict, Verifier

_PARTS = ("test", "dev", *["train"] * 6)


@dataclass(frozen=True)
class Pretraining:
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
    """From a split, a seed and the task's options: rows with a `question`, an `answer` and a `solution`."""
    solutions: Callable[[Any], Sequence[str]]
    """From a gold, every completion that is correct."""
    corpus: Callable[[Random], Iterator[tuple[str, str]]]
    """Endless prompts and replies to pretrain on, with no held-out problem among them."""
    pretraining: Pretraining = Pretraining()
    privileged: str | None = None
    """The template of a teacher's context, in the world's own words."""
    tools: tuple[Callable[..., Any], ...] = ()
    judge: Callable[[Problem, str], Verdict] | None = None
    """For a world whose correct completions cannot all be listed. Its figures are then sampled."""
    features: str = "text"
    """What a discriminator sees."""


@lru_cache(maxsize=2**14)
def part_of(*problem: object) -> str:
    return _PARTS[derive_seed(*problem) % len(_PARTS)]


def held_out_part(split: str, held_out: str) -> str:
    """`held_out="dev"` gives other held-out problems, to tune on."""
    if held_out not in ("test", "dev"):
        raise ValueError("held_out is test or dev")
    return held_out if split == "test" else "train"


class WorldVerifier(Verifier):
    """Correct is a listed solution that ends by itself, and nothing else, so that the list is the whole truth."""

    def __init__(self, world: World) -> None:
        self.name, self.world = world.name, world

    def accepts(self, gold: Any) -> bool:
        return bool(self.world.solutions(gold))

    def verify(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        return list(map(self._verdict, attempts))

    def _verdict(self, attempt: Attempt) -> Verdict:
        if attempt.truncated:
            return Verdict(False)
        reply = attempt.completion
        if self.world.judge:
            return self.world.judge(attempt.problem, reply)
        return Verdict(reply in self.world.solutions(attempt.problem.answer), reply or None)
