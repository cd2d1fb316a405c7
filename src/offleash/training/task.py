"""The task, which generates the rollouts for both training and evaluation."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

from offleash.engine.prompts import Prompter, Rendered
from offleash.engine.sampling.base import Request, Sampler, SamplingParams
from offleash.environments.base import Environment, Episode
from offleash.records.problem import Problem
from offleash.records.rollout import Group, Rollout
from offleash.records.seeds import derive_seed, digest
from offleash.training.episodes import EpisodeLimits, EpisodeState, run_episodes
from offleash.training.order import ProblemOrder
from offleash.training.rewards.pipeline import RewardPipeline


@dataclass(frozen=True)
class GroupRequest:
    key: str
    """The prefix of each rollout's key. The sampling seeds also derive from it."""
    problem: Problem
    samples: Sequence[int]
    env_seed: object = None
    """The environment's seed derives from this and the problem's id."""
    privileged: str | None = None
    hint: tuple[int, ...] = ()
    """Each reply is made to start with these tokens."""


@dataclass(frozen=True)
class Task:
    """A set of problems with their prompter, sampling settings, environment and reward pipeline."""

    name: str
    problems: tuple[Problem, ...]
    prompter: Prompter
    pipeline: RewardPipeline
    sampling: SamplingParams
    samples: int
    """For each problem."""
    longest: int
    """A prompt and everything that follows it have at most this many tokens."""
    environment: Environment
    parts: Mapping[str, "Task"] = field(default_factory=dict)
    """A mixture has a task for each source, by name. Its own prompter and environment are only the first one's."""
    weight: float | None = None
    """In a mixture, a source is drawn from in proportion to this. Without weights, every problem is as likely."""

    @property
    def sources(self) -> list["Task"]:
        return list(self.parts.values()) or [self]

    def of(self, problem: Problem) -> "Task":
        """Return the task whose prompter, environment and verifier are the problem's."""
        return self.parts.get(problem.source or "", self)

    @cached_property
    def order(self) -> ProblemOrder:
        return ProblemOrder(
            self.problems, {name: part.weight for name, part in self.parts.items() if part.weight}
        )

    @property
    def digest(self) -> str:
        return digest(
            [
                digest(
                    problem.id,
                    None if problem.gold_is_implied else problem.answer,
                    problem.demonstration
                    if problem.demonstration_cell is None
                    else problem.demonstration_cell or None,
                    problem.columns,
                )
                for problem in self.problems
            ]
        )

    def shard(self, index: int, count: int) -> "Task":
        """Return one of `count` disjoint shards. Ids are hashes, so the order of the rows has no effect."""
        if count == 1:
            return self
        return replace(self, problems=tuple(sorted(self.problems, key=lambda each: each.id)[index::count]))

    def first_requests(self, group_requests: Sequence[GroupRequest], seed: int) -> list[Request]:
        """Return the sampler's request for the first turn of each episode, without sampling anything."""
        requests = []
        for state in self._episodes(group_requests, seed):
            with closing(state.episode):
                requests.append(state.request)
        return requests

    def generate(
        self, sampler: Sampler, group_requests: Sequence[GroupRequest], seed: int, **labels: Any
    ) -> Generator[Rollout, None, None]:
        """Yield the rollouts in order. The reward pipeline has not scored them yet."""
        states = self._episodes(group_requests, seed, **labels)
        environments = [each.environment for each in self.sources if each.environment.name] or [
            self.environment
        ]
        at_once = min(each.at_once for each in environments)
        workers = min(each.workers for each in environments)
        with sampler.fixed_weights():
            while wave := deque(islice(states, at_once)):
                yield from run_episodes(wave, sampler, self.sampling, workers)

    def sample_groups(
        self,
        sampler: Sampler,
        group_requests: Sequence[GroupRequest],
        seed: int,
        report: Callable[[int, int], None],
        **labels: Any,
    ) -> list[Group]:
        """Return a scored group for each request. `report` hears how many rollouts are done, and of how many."""
        total, rollouts = sum(len(each.samples) for each in group_requests), []
        report(0, total)
        with closing(self.generate(sampler, group_requests, seed, **labels)) as stream:
            for rollout in stream:
                rollouts.append(rollout)
                report(len(rollouts), total)
        remaining = iter(rollouts)
        return self.pipeline([tuple(islice(remaining, len(each.samples))) for each in group_requests])

    def demonstration(self, problem: Problem) -> Rollout:
        """Return the problem's demonstration as a rollout. The environment answers its earlier replies."""
        encode = self.of(problem).prompter.encode_demonstration
        [state] = self._episodes([GroupRequest("", problem, [0])], 0)
        with closing(state.episode):
            for reply in problem.earlier_replies:
                state.take_written(reply, encode)
                observations = state.act()
                state.end_reply_before(observations)
                if not state.observe(observations):
                    return state.rollout(None)
            state.take_written(problem.demonstration or "", encode)
        return state.rollout(None)

    def scripted(self, problem: Problem, reply: str) -> Rollout:
        """Return a single-turn rollout with this very reply, which is not sent to any environment."""
        own = self.of(problem)
        state = EpisodeState(
            own._limits, Episode(), own.prompter.render(problem), 0, key="", problem=problem, sample=0
        )
        state.take_written(reply, own.prompter.encode_reply)
        return state.rollout(None)

    @property
    def _limits(self) -> EpisodeLimits:
        turns, tokens = self.environment.max_turns, self.sampling.max_new_tokens
        return EpisodeLimits(self.prompter, turns, tokens, self.environment.max_observation_tokens)

    def _episodes(
        self, group_requests: Sequence[GroupRequest], seed: int, **labels: Any
    ) -> Iterator[EpisodeState]:
        for group_request in group_requests:
            problem, own = group_request.problem, self.of(group_request.problem)
            env_seed, limits = derive_seed(group_request.env_seed, problem.id), own._limits
            prompts: dict[str | None, Rendered] = {}
            for sample in group_request.samples:
                episode = own.environment.open(problem, env_seed)
                opening = episode.opening and own.prompter.dialogue.as_text(
                    episode.opening, limits.max_observation_tokens
                )
                if opening not in prompts:
                    prompts[opening] = own.prompter.render(problem, opening, group_request.privileged)
                state = EpisodeState(
                    limits,
                    episode,
                    prompts[opening],
                    derive_seed(seed, group_request.key, problem.id, sample),
                    key=f"{group_request.key}-{sample}",
                    problem=problem,
                    sample=sample,
                    opening=opening,
                    privileged=group_request.privileged,
                    **labels,
                )
                if group_request.hint:
                    state.take_hint(group_request.hint)
                yield state
