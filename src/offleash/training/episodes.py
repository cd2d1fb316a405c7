"""Running multi-turn episodes. The next turns of all open episodes are sampled in one batch."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from offleash.engine.prompts import Prompter, Rendered
from offleash.engine.sampling.base import Completion, Request, Sampler, SamplingParams
from offleash.environments.base import Episode
from offleash.records.problem import Message
from offleash.records.rollout import Rollout, Stop, Turn, Verdict
from offleash.records.seeds import derive_seed
from offleash.replies.reasoning import reply_of
from offleash.training.executor import executor


@dataclass(frozen=True)
class EpisodeLimits:
    prompter: Prompter
    max_turns: int
    max_tokens: int
    """Limits everything that follows the prompt, including observations."""
    max_observation_tokens: int


class EpisodeState:
    def __init__(
        self, rules: EpisodeLimits, episode: Episode, prompt: Rendered, seed: int, **fields: Any
    ) -> None:
        """`fields` are those of the episode's `Rollout` that are known in advance."""
        self.episode = episode
        self._limits, self._prompt, self._seed, self._fields = rules, prompt, seed, fields
        self._turns: list[Turn] = []
        self._ids: tuple[int, ...] = ()
        self._history: list[Message] = []
        self._text, self._before_reply = "", prompt
        self._stop: Stop = "end"
        self._entropy: float | None = 0.0
        self._steps_behind = 0

    @property
    def request(self) -> Request:
        limits = self._limits
        may_go_on = sum(turn.by_policy for turn in self._turns) + 1 < limits.max_turns
        prompt = self._prompt.ids + self._ids
        request = Request(prompt, self._seed, may_go_on=may_go_on, stop_ids=limits.prompter.stop_ids)
        if not self._has_replied:
            return replace(request, max_tokens=limits.max_tokens - len(self._ids) if self._ids else None)
        return replace(
            request,
            seed=derive_seed(self._seed, len(self._turns)),
            max_tokens=limits.max_tokens - len(self._ids),
            earlier_tokens=len(prompt) - len(self._turns[-1].ids),
        )

    def take_hint(self, ids: tuple[int, ...]) -> None:
        """Start the first reply with these tokens, which count towards the length limit."""
        self._turns, self._ids = [Turn(ids, by_policy=False)], ids
        self._fields["hint"] = self._limits.prompter.decode(ids, given=len(ids))

    def take(self, completion: Completion) -> None:
        assert completion.stop
        self._add_reply(
            Turn(tuple(completion.ids), logprobs=tuple(completion.logprobs)), completion.total_entropy
        )
        self._stop, self._steps_behind = completion.stop, max(self._steps_behind, completion.steps_behind)

    def take_written(self, reply: str, encode: Callable[[str, Rendered], tuple[int, ...]]) -> None:
        """Append a reply that is given as text, such as a demonstration."""
        self._add_reply(Turn(encode(reply, self._before_reply)), None)

    def end_reply_before(self, observations: list[Message]) -> None:
        """End the last reply, a written one, with the stop token that the template puts before these observations."""
        if observations and (end := self._limits.prompter.dialogue.end_before(observations)):
            self._turns[-1], self._ids = Turn(self._turns[-1].ids[:-1] + end), self._ids[:-1] + end

    def act(self) -> list[Message]:
        """Send the last reply to the environment, unless it was truncated, and return the observations."""
        return self.episode.step(reply_of(self._text, self._in_reasoning)) if self._stop == "end" else []

    def observe(self, observations: list[Message]) -> bool:
        """Append the observations if the limits allow another turn, and return whether the episode goes on."""
        if not observations:
            return False
        rules, dialogue = self._limits, self._limits.prompter.dialogue
        observations = [
            {**each, "content": dialogue.as_text(each["content"], rules.max_observation_tokens)}
            for each in observations
        ]
        ids, opened = dialogue.between_turns(observations)
        replies = sum(turn.by_policy for turn in self._turns)
        if replies == rules.max_turns or len(self._ids) + len(ids) >= rules.max_tokens:
            self._stop = "length"
            return False
        self._history += [{"role": "assistant", "content": self._text}, *observations]
        self._turns.append(Turn(ids, by_policy=False))
        self._ids, self._before_reply = self._ids + ids, Rendered(opened, (), starts_turn=True)
        return True

    def conclude(self) -> Verdict | None:
        """Return the environment's verdict, and close the episode."""
        with closing(self.episode):
            return self.episode.verdict()

    def rollout(self, verdict: Verdict | None) -> Rollout:
        own = sum(len(turn.ids) for turn in self._turns if turn.by_policy)
        version = self._fields.get("policy_version", 0) - self._steps_behind
        return Rollout(
            **self._fields | {"policy_version": version},
            prompt_ids=self._prompt.ids,
            turns=tuple(self._turns),
            text=self._text,
            stop=self._stop,
            in_reasoning=self._in_reasoning,
            entropy=None if self._entropy is None else self._entropy / own,
            history=tuple(self._history),
            verdict=verdict,
        )

    @property
    def _in_reasoning(self) -> bool:
        return self._before_reply.in_reasoning

    @property
    def _has_replied(self) -> bool:
        return any(turn.by_policy for turn in self._turns)

    def _add_reply(self, turn: Turn, entropy: float | None) -> None:
        hint = () if self._has_replied else self._ids
        self._turns.append(turn)
        reply = hint + turn.ids
        given = len(reply) if turn.logprobs is None else len(hint)
        self._ids, self._text = self._ids + turn.ids, self._limits.prompter.decode(reply, given)
        self._entropy = None if entropy is None or self._entropy is None else self._entropy + entropy


def run_episodes(
    states: deque[EpisodeState], sampler: Sampler, sampling: SamplingParams, workers: int
) -> Generator[Rollout, None, None]:
    """Yield each episode's rollout, in order, as soon as it is over.

    Environments step while the sampler generates for other episodes.
    """
    waiting, acting = states.copy(), deque[tuple[EpisodeState, Future[list[Message]]]]()
    verdicts: dict[EpisodeState, Future[Verdict | None]] = {}

    def settle(*, wait_for_all: bool) -> Iterator[Rollout]:
        """Handle the environment steps that are done, or wait for all, and yield the finished rollouts."""
        while acting and (wait_for_all or acting[0][1].done()):
            state, observations = acting.popleft()
            if state.observe(observations.result()):
                waiting.append(state)
            else:
                verdicts[state] = submit(state.conclude)
        while states and states[0] in verdicts and (verdicts[states[0]].done() or not (waiting or acting)):
            verdict = verdicts.pop(states[0]).result()
            yield states.popleft().rollout(verdict)

    with executor(workers) as submit:
        try:
            while waiting:
                with closing(sampler.sample([state.request for state in waiting], sampling)) as completions:
                    for completion in completions:
                        state = waiting.popleft()
                        state.take(completion)
                        acting.append((state, submit(state.act)))
                        yield from settle(wait_for_all=False)
                yield from settle(wait_for_all=True)
        finally:
            for state in states:
                state.episode.close()
