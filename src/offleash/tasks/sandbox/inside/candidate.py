"""The process in which a solution runs. It answers the referee's requests, and is trusted with nothing."""

from __future__ import annotations

import json
import sys
from io import BufferedReader, BufferedWriter
from operator import getitem
from types import ModuleType

from .values import decode, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def serve(requests: BufferedReader, replies: BufferedWriter) -> None:
    module = sys.modules["solution"] = ModuleType("solution")
    objects: list[Any] = []

    def number_of(value: Any) -> int:
        objects.append(value)
        return len(objects) - 1

    def find(name: str) -> Any:
        if name not in vars(module):
            raise NameError(f"the code does not define {name}")
        return vars(module)[name]

    def call(function: Any, arguments: Any, keywords: Any) -> Any:
        """With the arguments as they are afterwards, since it may have changed them in place."""
        return function(*arguments, **keywords), [
            each if isinstance(each, (list, dict, set)) else None for each in arguments
        ]

    operations: dict[str, Any] = {
        "run": lambda source: exec(compile(source, "solution.py", "exec"), vars(module)),
        "find": find,
        "call": call,
        **{each.__name__: each for each in (getattr, setattr, getitem, bool, len, list)},
    }
    for line in requests:
        operation, arguments = json.loads(line)
        try:
            reply = json.dumps(
                [None, encode(operations[operation](*decode(arguments, objects.__getitem__)), number_of)]
            )
        except Exception as error:
            kind = next(each.__name__ for each in type(error).__mro__ if each.__module__ == "builtins")
            reply = json.dumps([kind, str(error)[:300]])
        replies.write(reply.encode() + b"\n")
        replies.flush()
