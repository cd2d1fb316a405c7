"""One step's collecting: the order of the problems, and the rollouts that a stage asks for."""

from collections.abc import Sequence
from contextlib import closing
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from offleash.engine.draws import Sampler
from offleash.records.problem import Problem
from offleash.records.rollout import Group, Rollout
from offleash.records.seeds import derive_seed
from offleash.training.course import Course, Order
from offleash.training.progress import Progress


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng(derive_seed(seed, "order", epoch)).permutation(count)


class Collection:
    def __init__(
        self,
        course: Course,
        sampler: Sampler,
        progress: Progress,
        *,
        stage: str,
        seed: int,
        step: int,
        cursor: int,
        prompts: int,
    ) -> None:
        self._course, self._sampler, self._progress = course, sampler, progress
        self._seed, self._step, self._prompts = seed, step, prompts
        self._labels = {"stage": stage, "policy_version": step - 1}
        self.cursor = cursor
        """How many problems the run has drawn."""
        self.groups: list[Group] = []
        """All that was made, whether or not the stage trains on it."""

    def next_problems(self) -> list[Problem]:
        problems = self._course.problems
        places = [divmod(place, len(problems)) for place in range(self.cursor, self.cursor + self._prompts)]
        self.cursor += self._prompts
        return [problems[_shuffled(len(problems), self._seed, epoch)[index]] for epoch, index in places]

    def sample(self, problems: Sequence[Problem]) -> list[Group]:
        size = self._course.samples
        orders = [Order(self._key(index), problem, range(size)) for index, problem in enumerate(problems)]
        rollouts: list[Rollout] = []
        self._progress.working("sampling", 0, size * len(orders))
        with closing(self._course.roll_out(self._sampler, orders, self._seed, **self._labels)) as stream:
            for rollout in stream:
                rollouts.append(rollout)
                self._progress.working("sampling", len(rollouts), size * len(orders))
        groups = self._course.judge(
            [tuple(rollouts[start : start + size]) for start in range(0, len(rollouts), size)]
        )
        self.groups += groups
        return groups

    def demonstrations(self, problems: Sequence[Problem]) -> list[Group]:
        groups: list[Group] = [
            (
                self._course.scripted(
                    self._key(index),
                    problem,
                    problem.demonstration or "",
                    role="demonstration",
                    **self._labels,
                ),
            )
            for index, problem in enumerate(problems)
        ]
        self.groups += groups
        return groups

    def note(self, text: str) -> None:
        self._progress.note(text)

    def _key(self, index: int) -> str:
        return f"{self._step}-{len(self.groups) + index}"
