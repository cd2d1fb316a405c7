"""Rank 0 of a torchrun job runs the program, and the other ranks only carry out its commands.

Recipes, rewards and files therefore exist once, and cannot disagree between ranks.
"""

import atexit
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
from torch import distributed

from offleash.engine.distributed.heartbeat import Heartbeat, lost_contact
from offleash.errors import ALREADY_REPORTED, OffleashError
from offleash.processes import handling_stops, process_count

_Member = TypeVar("_Member")
_Result = TypeVar("_Result")

# Sampling on a server can keep the other ranks waiting for hours. The heartbeat notices a rank that has died.
_COMMAND_TIMEOUT = timedelta(days=30)


class WorkerGroup:
    """Runs commands on every rank. Without a process group, each command is a plain call."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank = distributed.get_rank() if group else 0
        self.count = distributed.get_world_size() if group else 1
        self._members: list[Any] = [self] if group else []
        self._failure: BaseException | None = None

    def register(self, member: object) -> None:
        """Let commands refer to this object. Every rank must register its own, in the same order."""
        if self._group:
            self._members.append(member)

    @contextmanager
    def temporary_members(self) -> Iterator[None]:
        """Have every rank drop what is registered inside the block, so that its memory is freed."""
        count = len(self._members)
        yield
        self.all(self, WorkerGroup._keep_members, count)

    def _keep_members(self, count: int) -> None:
        del self._members[count:]

    def each(
        self, member: _Member, function: Callable[..., _Result], shares: Sequence[tuple[Any, ...]]
    ) -> list[_Result]:
        """Call `function(member, *share)` on every rank, with its own member and share. Return all results."""
        return self._command(member, function, shares, reports=True)

    def all(self, member: _Member, function: Callable[..., _Result], *arguments: Any) -> list[_Result]:
        return self.each(member, function, [arguments] * self.count)

    def first(
        self, member: _Member, function: Callable[..., _Result], shares: Sequence[tuple[Any, ...]]
    ) -> _Result:
        """Run a command as `each` does, but return only rank 0's result. The others' are not sent."""
        return self._command(member, function, shares, reports=False)[0]

    def most(self, value: int) -> int:
        """Return the largest of the ranks' values. Every rank must call this from within a command."""
        largest = torch.tensor(value)
        if self._group:
            distributed.all_reduce(largest, distributed.ReduceOp.MAX, group=self._group)
        return int(largest)

    def lead(self, program: Callable[["WorkerGroup"], _Result]) -> _Result:
        """Run the program on rank 0, and then send its result or its error to the other ranks."""
        try:
            result = program(self)
        except (OffleashError, KeyboardInterrupt) as stop:
            self._send_ending(type(stop)(*stop.args))
            raise
        self._send_ending(result)
        return result

    def serve(self) -> Any:
        """Carry out rank 0's commands until its program ends, and then return its result or raise its error."""
        # torchrun signals every rank. Rank 0 decides when to stop, and needs the others to save a checkpoint.
        with handling_stops(signal.SIG_IGN), self._remembering_failure():
            while (command := self._scatter(None))[0] is not None:
                index, function, share, reports = command
                result = function(self._members[index], *share)
                self._gather(result if reports else None)
        if isinstance(ending := command[1], BaseException):
            ending.add_note(ALREADY_REPORTED)
            raise ending
        return ending

    def _command(
        self,
        member: object,
        function: Callable[..., _Result],
        shares: Sequence[tuple[Any, ...]],
        reports: bool,
    ) -> list[_Result]:
        if not self._group:
            return [function(member, *shares[0])]
        index = next(index for index, each in enumerate(self._members) if each is member)
        with _deferring_stops(), self._remembering_failure():
            self._scatter([None, *((index, function, share, reports) for share in shares[1:])])
            own = function(member, *shares[0])
            return [own, *self._gather(None)[1:]]

    def _send_ending(self, ending: object) -> None:
        with self._remembering_failure():
            self._scatter([(None, ending)] * self.count)

    def _scatter(self, commands: list[Any] | None) -> Any:
        received = [None]
        distributed.scatter_object_list(received, commands, src=0, group=self._group)
        return received[0]

    def _gather(self, result: Any) -> list[Any]:
        results = [None] * self.count
        distributed.gather_object(result, None if self.rank else results, dst=0, group=self._group)
        return results

    @contextmanager
    def _remembering_failure(self) -> Iterator[None]:
        """Remember a failure and raise it again for every later command, since the ranks are then out of sync."""
        if self._failure:
            raise self._failure
        try:
            yield
        except BaseException as error:
            disconnected = isinstance(error, distributed.DistError) or "gloo" in str(error).lower()
            self._failure = lost_contact(self.rank, error) if disconnected else error
            raise self._failure from error.__cause__


def in_worker_group(program: Callable[[WorkerGroup], _Result]) -> _Result:
    """Run the program once, however many ranks torchrun has started, and return its result on every rank."""
    if process_count() == 1:
        return program(WorkerGroup())
    group, heartbeat_group = _process_groups()
    workers = WorkerGroup(group)
    with Heartbeat(heartbeat_group):
        result: _Result = workers.serve() if workers.rank else workers.lead(program)
    return result


@cache
def _process_groups() -> tuple[Any, Any]:
    """Return the process groups for commands and for the heartbeat.

    They are made only once, because torchrun's store remembers the addresses of a destroyed group.
    """
    if not distributed.is_initialized():
        distributed.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        atexit.register(distributed.destroy_process_group)
    commands = distributed.new_group(backend="gloo", timeout=_COMMAND_TIMEOUT)
    return commands, distributed.new_group(backend="gloo")


@contextmanager
def _deferring_stops() -> Iterator[None]:
    """Defer stop signals until the block ends. Ctrl-C halfway through a command would prevent saving."""
    received: list[int] = []
    with handling_stops(lambda number, frame: received.append(number)):
        yield
    for number in received:
        signal.raise_signal(number)
