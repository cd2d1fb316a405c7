"""Sampling a task's problems at a chat endpoint, which takes messages and gives text."""

from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import replace
from itertools import islice
from threading import Lock
from typing import Any

from offleash.errors import OffleashError
from offleash.records.problem import Problem
from offleash.records.rollout import Rollout, Stop, Turn
from offleash.records.seeds import derive_seed
from offleash.replies.reasoning import reply_of
from offleash.servers.chat_client import (
    CONCURRENT_REQUESTS,
    TEST_PROMPT,
    ChatClient,
    ChatReply,
    Failure,
    RefusedFields,
)
from offleash.training.evaluation import Keep
from offleash.training.task import GroupRequest, Task

_REQUESTS_AHEAD = 4 * CONCURRENT_REQUESTS
_SECONDS_FOR_LAST_REPLIES = 1


class ChatSampler:
    """Each sample is a request of its own, since servers differ in what they do with `n`.

    A request that fails gives no sample, and the others go on for as long as the endpoint works.
    """

    def __init__(self, client: ChatClient, model: str, seed: int) -> None:
        self._client, self._model, self._seed = client, model, seed
        self._fields: dict[bool, RefusedFields] = {
            True: RefusedFields(seed=None, top_p=None),
            False: RefusedFields(seed=None),
        }
        """By whether `top_p` may go, as at 1 it may. Some providers refuse it beside a temperature."""
        self._failures: list[tuple[Problem, Failure]] = []
        self._failures_in_a_row, self._lock = 0, Lock()
        self._fatal: OffleashError | None = None

    def generate(
        self, task: Task, group_requests: Sequence[GroupRequest], keep: Keep
    ) -> Generator[list[Rollout], None, None]:
        """Yield the rollouts as they arrive. If anything interrupts that, `keep` gets those not yet saved."""
        wanted = ((request, sample) for request in group_requests for sample in request.samples)
        unsaved: dict[tuple[str, int], tuple[GroupRequest, Rollout]] = {}

        def fetch(request: GroupRequest, sample: int) -> None:
            if reply := self._reply(task, request.problem, sample):
                unsaved[request.problem.id, sample] = request, _rollout(request, sample, reply)

        threads = ThreadPoolExecutor(CONCURRENT_REQUESTS)
        running: set[Future[None]] = set()
        try:
            while True:
                room = 0 if self._fatal else _REQUESTS_AHEAD - len(running)
                running.update(threads.submit(fetch, *each) for each in islice(wanted, room))
                if not running:
                    break
                done, running = wait(running, return_when=FIRST_COMPLETED)
                for future in done:
                    future.result()
                arrived = unsaved.copy()
                yield [_played(task, *each) for each in arrived.values()]
                for key in arrived:
                    del unsaved[key]
        except BaseException:
            try:
                self._client.stop()
                wait(running, _SECONDS_FOR_LAST_REPLIES)
            finally:
                keep([rollout for _, rollout in unsaved.copy().values()])
            raise
        finally:
            threads.shutdown(wait=False)
        if self._fatal:
            raise self._fatal

    def shortfall(self, has_samples: bool) -> list[str]:
        """Return a warning about the refused requests. Raise if others failed, or if nothing was answered."""
        for problem, failure in self._failures:
            if not (failure.refused and has_samples):
                raise self._error(problem, failure)
        if not self._failures:
            return []
        problem, failure = self._failures[0]
        problems = len({problem.id for problem, _ in self._failures})
        return [
            f"Samples that the endpoint refused, and that the figures leave out: {len(self._failures):,}, "
            f"of {problems:,} of the problems (first: {problem.origin}): {failure}"
        ]

    def _reply(self, task: Task, problem: Problem, sample: int) -> ChatReply | None:
        try:
            outcome = self._ask(self._client.ask, task, problem, sample)
            if isinstance(outcome, ChatReply):
                self._failures_in_a_row = 0
                return outcome
            with self._lock:
                self._failures.append((problem, outcome))
                self._failures_in_a_row += 1
                if not self._may_go_on(task, problem, outcome):
                    raise self._error(problem, outcome)
        except OffleashError as error:
            self._fatal = self._fatal or error
            self._client.stop()
        return None

    def _may_go_on(self, task: Task, problem: Problem, failure: Failure) -> bool:
        """Return whether the fault may be the prompt's. After 8, 16, 32… in a row, a harmless one is tried."""
        if not (failure.refused or failure.retryable):
            return False
        if self._failures_in_a_row < CONCURRENT_REQUESTS or self._failures_in_a_row.bit_count() > 1:
            return True
        messages = [{**each, "content": TEST_PROMPT} for each in problem.messages]
        harmless = replace(problem, prompt=messages, tools=())
        send = self._client.ask if failure.refused else self._client.ask_once
        return isinstance(self._ask(send, task, harmless, 0), ChatReply)

    def _ask(
        self,
        send: Callable[[Mapping[str, Any]], ChatReply | Failure],
        task: Task,
        problem: Problem,
        sample: int,
    ) -> ChatReply | Failure:
        return self._fields[task.sampling.top_p == 1].ask(send, self._body(task, problem, sample))

    def _error(self, problem: Problem, failure: Failure) -> OffleashError:
        remedy = (
            "Repeat the command once it is back, and it goes on from what was saved"
            if failure.retryable or failure.status == 429
            else f"Check --server, --model, the sampling flags and the key in {self._client.key_variable}"
        )
        return OffleashError(
            f"The endpoint {self._client.name} failed on {problem.origin}: {failure} {remedy}."
        )

    def _body(self, task: Task, problem: Problem, sample: int) -> dict[str, Any]:
        sampling, style = task.sampling, task.prompter.style
        return {
            "model": self._model,
            "messages": task.prompter.messages_of(problem),
            "tools": list(problem.tools) or None,
            "max_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": derive_seed(self._seed, problem.id, sample) % 2**31,
            # Not every server knows these three, so they are sent only where the user has asked for them.
            "top_k": sampling.top_k or None,
            "stop": style.get("stop"),
            "chat_template_kwargs": style.get("template_option"),
        }


def _rollout(request: GroupRequest, sample: int, reply: ChatReply) -> Rollout:
    text = "\n".join(filter(None, (reply.content, reply.calls)))
    if reply.reasoning:
        # Reasoning that was cut off stays open, so that nothing in it is taken for an answer.
        text = f"<think>{reply.reasoning}" + f"</think>{text}" * (bool(text) or not reply.truncated)
    turn = Turn((0,) * reply.tokens)  # Only their number is known.
    stop: Stop = "length" if reply.truncated else "end"
    key = f"{request.key}-{sample}"
    return Rollout(key, request.problem, sample, (), (turn,), text, stop, finish_reason=reply.finish_reason)


def _played(task: Task, request: GroupRequest, rollout: Rollout) -> Rollout:
    problem = request.problem
    with closing(task.environment.open(problem, derive_seed(request.env_seed, problem.id))) as episode:
        if not rollout.truncated:
            episode.step(reply_of(rollout.text))
        return replace(rollout, verdict=episode.verdict())
