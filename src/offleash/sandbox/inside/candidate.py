"""Running a solution in its own process, which answers the test runner's requests and is not trusted."""

from __future__ import annotations

import builtins
import json
import sys
from io import BufferedReader, BufferedWriter, StringIO
from operator import getitem, setitem
from types import ModuleType

from .values import decode, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def serve(requests: BufferedReader, replies: BufferedWriter) -> None:
    server = _Server()
    for line in requests:
        replies.write(server.answer(json.loads(line)).encode() + b"\n")
        replies.flush()


class _Server:
    def __init__(self) -> None:
        module = sys.modules["solution"] = ModuleType("solution")
        self._names = vars(module)
        self._objects: dict[int, Any] = {}
        own = (self.prepare, self.run, self.find, self.call, self.call_by_name, error_names)
        built_in = (getattr, setattr, getitem, setitem, isinstance, bool, len, list, str)
        self._operations: dict[str, Any] = {each.__name__: each for each in (*own, *built_in)}

    def answer(self, request: dict[str, Any]) -> str:
        usual_output, printed = sys.stdout, StringIO()
        if request["capture"]:
            sys.stdout = printed
        try:
            return json.dumps({**self._result(request), "printed": printed.getvalue()})
        except Exception as error:
            failure = {"error": error_names(type(error)), "message": str(error)[:300]}
            return json.dumps({**failure, "printed": printed.getvalue()})
        finally:
            if request["capture"]:
                sys.stdout = usual_output

    def _result(self, request: dict[str, Any]) -> dict[str, Any]:
        operation = self._operations[request["operation"]]
        if "nodes" not in request:
            result = operation(*decode(request["arguments"], self._objects.__getitem__))
            return {"result": encode(result, self._number_of)}
        from .nodes import NodeTable

        classes = {name: self.find(name) for name in request["node_classes"]}
        table = NodeTable(classes, self._number_of, self._objects.__getitem__)
        table.restore(request["nodes"])
        result = operation(*decode(request["arguments"], table.object_of))
        return {"result": encode(result, table.number_of), "nodes": table.states()}

    def _number_of(self, value: Any) -> int:
        self._objects[id(value)] = value
        return id(value)

    def prepare(self, leetcode_imports: bool, preamble: str, wanted: list[str]) -> None:
        """Provide the imports and preamble that a solution may assume.

        The `wanted` names are removed afterwards, so that `operator.add` cannot pass for the solution's
        `add`.
        """
        if leetcode_imports:
            from .leetcode import RECURSION_LIMIT, usual_names

            self._names["__builtins__"] = {**usual_names(), **vars(builtins)}
            sys.setrecursionlimit(RECURSION_LIMIT)
        self.run(preamble)
        # After `from math import *`, `pow` would take no modulus.
        for name in (*wanted, "pow"):
            self._names.pop(name, None)

    def run(self, source: str) -> None:
        exec(compile(source, "solution.py", "exec"), self._names)

    def find(self, name: str) -> Any:
        if name not in self._names:
            raise NameError(f"the code does not define {name}")
        return self._names[name]

    def call(self, function: Any, arguments: Any, keywords: Any) -> Any:
        """Return the function's result and its arguments, since it may have changed them in place."""
        result = function(*arguments, **keywords)
        given = (*arguments, *keywords.values())
        return result, [each if isinstance(each, (list, dict, set)) else None for each in given]

    def call_by_name(self, name: str, arguments: Any, keywords: Any) -> Any:
        """Call the method of `Solution` with this name, or else the function."""
        owner = self._names.get("Solution")
        function = getattr(owner(), name) if owner and hasattr(owner, name) else self.find(name)
        return function(*arguments, **keywords)


def error_names(kind: Any) -> list[str]:
    """Return the names of an exception class and its bases, up to the first built-in one, or else an empty list."""
    names = []
    for base in kind.__mro__ if isinstance(kind, type) and issubclass(kind, Exception) else ():
        if issubclass(base, Exception):
            names.append(base.__name__)
            if base.__module__ == "builtins":
                break
    return names
