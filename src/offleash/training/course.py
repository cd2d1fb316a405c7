"""A course: problems, how they are put to a model, what answers it, and how its completions are judged."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from offleash.engine.draws import Request, Sampler, Sampling
from offleash.engine.prompts import Prompter, Rendered
from offleash.records.problem import Problem
from offleash.records.rollout import Rollout
from offleash.records.seeds import derive_seed, digest
from offleash.rewards.judge import Judge
from offleash.tasks.environments.base import Environment, Episode
from offleash.training.episodes import Play, Rules, play_out


@dataclass(frozen=True)
class Order:
    """A request for some samples of one problem."""

    key: str
    """Starts each rollout's key and, with the seed, names its random stream."""
    problem: Problem
    samples: Sequence[int]
    scene: object = None
    """With the problem, it seeds the environment."""
    privileged: str | None = None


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
    """The most tokens that a prompt and all that follows it can have."""
    environment: Environment

    @property
    def digest(self) -> str:
        return digest(
            [
                digest(
                    problem.id,
                    problem.answer,
                    problem.demonstration_cell or problem.demonstration,
                    problem.columns,
                )
                for problem in self.problems
            ]
        )

    def shard(self, index: int, count: int) -> "Course":
        """One of `count` disjoint parts. Ids are hashes, so the order of the rows does not shape it."""
        if count == 1:
            return self
        return replace(self, problems=tuple(sorted(self.problems, key=lambda each: each.id)[index::count]))

    def first_requests(self, orders: Sequence[Order], seed: int) -> list[Request]:
        requests = []
        for play in self._plays(orders, seed):
            with closing(play.episode):
                requests.append(play.request)
        return requests

    def roll_out(
        self, sampler: Sampler, orders: Sequence[Order], seed: int, **labels: Any
    ) -> Generator[Rollout, None, None]:
        """The rollouts in order, not yet judged."""
        plays = self._plays(orders, seed, **labels)
        while wave := deque(islice(plays, self.environment.at_once)):
            yield from play_out(wave, sampler, self.sampling, self.environment.workers)

    def demonstration(self, problem: Problem) -> Rollout:
        """The environment answers its earlier replies."""
        [play] = self._plays([Order("", problem, [0])], 0)
        with closing(play.episode):
            for reply in problem.lead_up:
                play.take_written(reply)
                if not play.observe(play.act()):
                    return play.rollout(None)
            play.take_written(problem.demonstration or "")
        return play.rollout(None)

    def scripted(self, problem: Problem, reply: str) -> Rollout:
        """A rollout of one reply, which no environment sees."""
        play = Play(
            self._rules, Episode(), self.prompter.render(problem), 0, key="", problem=problem, sample=0
        )
        play.take_written(reply)
        return play.rollout(None)

    @property
    def _rules(self) -> Rules:
        turns, tokens = self.environment.max_turns, self.sampling.max_new_tokens
        return Rules(self.prompter, turns, tokens, self.environment.max_observation_tokens)

    def _plays(self, orders: Sequence[Order], seed: int, **labels: Any) -> Iterator[Play]:
        rules = self._rules
        for order in orders:
            problem, scene = order.problem, derive_seed(order.scene, order.problem.id)
            prompts: dict[str | None, Rendered] = {}
            for sample in order.samples:
                episode = self.environment.open(problem, scene)
                opening = episode.opening and self.prompter.dialogue.as_text(
                    episode.opening, self.environment.max_observation_tokens
                )
                if opening not in prompts:
                    prompts[opening] = self.prompter.render(problem, opening, order.privileged)
                yield Play(
                    rules,
                    episode,
                    prompts[opening],
                    derive_seed(seed, order.key, problem.id, sample),
                    key=f"{order.key}-{sample}",
                    problem=problem,
                    sample=sample,
                    opening=opening,
                    privileged=order.privileged,
                    **labels,
                )
