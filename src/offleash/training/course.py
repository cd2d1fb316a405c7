"""A course: problems, how they are put to a model, and how its completions are judged."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from offleash.engine.draws import Request, Sampler, Sampling
from offleash.engine.prompts import Prompter, Rendered
from offleash.records.problem import Problem
from offleash.records.rollout import Rollout, Turn
from offleash.records.seeds import derive_seed, digest
from offleash.rewards.judge import Judge


@dataclass(frozen=True)
class Order:
    """A request for some samples of one problem."""

    key: str
    """Starts each rollout's key and, with the seed, names its random stream."""
    problem: Problem
    samples: Sequence[int]


@dataclass(frozen=True)
class Course:
    name: str
    problems: tuple[Problem, ...]
    prompter: Prompter
    judge: Judge
    sampling: Sampling
    samples: int
    """For each problem."""
    longest: int
    """The most tokens that a prompt and its reply can have."""

    @property
    def digest(self) -> str:
        return digest(
            [
                digest(problem.id, problem.answer, problem.demonstration, problem.columns)
                for problem in self.problems
            ]
        )

    def shard(self, index: int, count: int) -> "Course":
        """One of `count` disjoint parts. Ids are hashes, so the order of the rows does not shape it."""
        if count == 1:
            return self
        return replace(self, problems=tuple(sorted(self.problems, key=lambda each: each.id)[index::count]))

    def requests(self, orders: Sequence[Order], seed: int) -> list[Request]:
        return [request for *_, request in self._wanted(orders, seed)]

    def roll_out(
        self, sampler: Sampler, orders: Sequence[Order], seed: int, policy_version: int = 0, **labels: Any
    ) -> Generator[Rollout, None, None]:
        """The rollouts in order, not yet judged."""
        wanted = list(self._wanted(orders, seed))
        with closing(sampler.sample([request for *_, request in wanted], self.sampling)) as draws:
            for (order, prompt, sample, _), draw in zip(wanted, draws, strict=True):
                assert draw.stop
                yield Rollout(
                    key=f"{order.key}-{sample}",
                    problem=order.problem,
                    sample=sample,
                    prompt_ids=prompt.ids,
                    turns=(Turn(tuple(draw.ids), logprobs=tuple(draw.logprobs)),),
                    text=self.prompter.decode(draw.ids),
                    stop=draw.stop,
                    in_reasoning=prompt.in_reasoning,
                    entropy=None if draw.total_entropy is None else draw.total_entropy / len(draw.ids),
                    policy_version=policy_version - draw.steps_behind,
                    **labels,
                )

    def scripted(self, key: str, problem: Problem, reply: str, **labels: Any) -> Rollout:
        """A rollout of a reply that was written rather than sampled."""
        prompt = self.prompter.render(problem)
        ids = self.prompter.encode_reply(reply, prompt)
        return Rollout(
            f"{key}-0",
            problem,
            0,
            prompt.ids,
            (Turn(ids),),
            self.prompter.decode(ids),
            "end",
            prompt.in_reasoning,
            **labels,
        )

    def _wanted(self, orders: Sequence[Order], seed: int) -> Iterator[tuple[Order, Rendered, int, Request]]:
        for order in orders:
            prompt = self.prompter.render(order.problem)
            for sample in order.samples:
                stream = derive_seed(seed, order.key, order.problem.id, sample)
                yield order, prompt, sample, Request(prompt.ids, stream)
