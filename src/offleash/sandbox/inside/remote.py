"""How the tests reach the solution, which runs in another process."""

from __future__ import annotations

import builtins
import json
import os
import sys

from .candidate import serve
from .confinement import give_verdict
from .values import decode, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LONGEST_REPLY, _LONGEST_SHOWN = 1 << 24, 200


class Solution:
    """Forks the solution's process, and forwards the tests' requests to it."""

    def __init__(self) -> None:
        (read_requests, write_requests), (read_replies, write_replies) = os.pipe(), os.pipe()
        if not os.fork():
            try:
                for standard in range(3):
                    os.dup2(os.open(os.devnull, os.O_RDWR), standard)
                os.close(write_requests)
                os.close(read_replies)
                serve(open(read_requests, "rb"), open(write_replies, "wb"))  # noqa: SIM115
            finally:
                os._exit(0)
        os.close(read_requests)
        os.close(write_replies)
        self._requests, self._replies = open(write_requests, "wb"), open(read_replies, "rb")  # noqa: SIM115
        self.discarded_output = open(os.devnull, "w")  # noqa: SIM115
        self.node_classes: list[str] = []
        self.calls = 0
        self._result: Any = None
        self._remotes: dict[int, _Remote] = {}
        self._error_classes: dict[str, Any] = {}

    def ask(self, operation: str, *arguments: Any) -> Any:
        # A test that has replaced standard output wants to see what the solution prints.
        request: dict[str, Any] = {"operation": operation, "capture": sys.stdout is not self.discarded_output}
        table = self._node_table()
        request["arguments"] = encode(arguments, table.number_of if table else _number_of)
        if table:
            request.update(nodes=table.states(), node_classes=list(table.classes))
        try:
            self._requests.write(json.dumps(request).encode() + b"\n")
            self._requests.flush()
            reply = json.loads(self._replies.readline(_LONGEST_REPLY))
            sys.stdout.write(reply["printed"])
            if "error" not in reply:
                if table:
                    table.restore(reply["nodes"])
                return decode(reply["result"], table.object_of if table else self._object_of)
            error = self._error_class(reply["error"])(str(reply["message"]))
        except Exception:
            give_verdict(False, "The program exited before the tests were over, or returned too much.")
        error.from_solution = True
        raise error

    def find(self, name: str) -> Any:
        """Return what the solution defines under a name. An exception class is mirrored, so it can be caught."""
        found = self.ask("find", name)
        if isinstance(found, _Remote) and name[0].isupper():
            names = self.ask("error_names", found)
            if names:
                return self._error_class(names)
        return found

    def call(self, function: _Remote, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        self.calls += 1
        self._result, afterwards = self.ask("call", function, arguments, keywords)
        for ours, theirs in zip((*arguments, *keywords.values()), afterwards):  # noqa: B905
            if type(ours) is type(theirs) and isinstance(ours, (list, dict, set)) and ours != theirs:
                ours.clear()
                if isinstance(ours, list):
                    ours.extend(theirs)
                else:
                    ours.update(theirs)
        return self._result

    def call_by_name(self, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        self.calls += 1
        self._result = self.ask("call_by_name", name, arguments, keywords)
        return self._result

    def last_result(self) -> str:
        try:
            return f"The last call returned {repr(self._result)[:_LONGEST_SHOWN]}."
        except (ValueError, RecursionError):
            return "The last call returned something too large to show."

    def _object_of(self, number: int) -> _Remote:
        if number not in self._remotes:
            self._remotes[number] = _Remote(self, number)
        return self._remotes[number]

    def _node_table(self) -> Any:
        if not self.node_classes:
            return None
        from .nodes import NodeTable

        tests = vars(sys.modules["__main__"])
        classes = {name: tests[name] for name in self.node_classes if isinstance(tests.get(name), type)}
        return NodeTable(classes, _number_of, self._object_of)

    def _error_class(self, names: list[str]) -> Any:
        """Return a local class that mirrors a solution's exception, from the names of its class and bases."""
        kind: Any = getattr(builtins, names[-1], None)
        # A StopIteration could end a test's loop early. Some other errors take more than a message.
        is_error = isinstance(kind, type) and issubclass(kind, Exception)
        if not is_error or issubclass(kind, (StopIteration, UnicodeError)):
            kind = ValueError
        for name in reversed(names[:-1]):
            kind = self._error_classes.setdefault(name, type(name, (kind,), {}))
        return kind


class _Remote:
    """A proxy for an object in the solution's process. It equals nothing but itself."""

    _solution: Solution
    _number: int

    def __init__(self, solution: Solution, number: int) -> None:
        vars(self).update(_solution=solution, _number=number)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._solution.call(self, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._solution.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._solution.ask("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._solution.ask("getitem", self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._solution.ask("setitem", self, key, value)

    def __iter__(self) -> Any:
        return iter(self._solution.ask("list", self))

    def __len__(self) -> Any:
        return self._solution.ask("len", self)

    def __bool__(self) -> Any:
        return self._solution.ask("bool", self)

    def __instancecheck__(self, value: Any) -> Any:
        return isinstance(value, _Remote) and self._solution.ask("isinstance", value, self)

    def __str__(self) -> Any:
        return self._solution.ask("str", self)

    def __repr__(self) -> str:
        return "an object"


def _number_of(value: Any) -> int:
    if not isinstance(value, _Remote):
        give_verdict(None, f"A test passes a {type(value).__name__}, and only data can reach the solution.")
    return value._number
