"""Values pass between a solution and its tests as plain data, or as a number that stands for an object.

None of the solution's classes reaches the tests, so none of its `__eq__` methods can decide a test.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CONTAINERS: dict[str, Any] = {each.__name__: each for each in (list, tuple, set, frozenset, deque)}
_EXACT_NUMBERS = {"Decimal": "decimal", "Fraction": "fractions"}


def encode(value: Any, number_of: Callable[[Any], int]) -> Any:
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, (bool, float, str)):
        return value
    if isinstance(value, int):
        return value if -(2**64) < value < 2**64 else ["int", hex(value)]
    if isinstance(value, dict):
        return ["dict", [[encode(each, number_of) for each in item] for item in value.items()]]
    for name, kind in _CONTAINERS.items():
        if isinstance(value, kind):
            return [name, [encode(each, number_of) for each in value]]
    if isinstance(value, (bytes, bytearray)):
        return ["bytes", value.hex()]
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    if isinstance(value, range):
        return ["range", [value.start, value.stop, value.step]]
    for name, module in _EXACT_NUMBERS.items():
        if module in sys.modules and isinstance(value, getattr(sys.modules[module], name)):
            return [name, str(value)]
    return ["object", number_of(value)]


def decode(data: Any, object_of: Callable[[int], Any]) -> Any:
    if not isinstance(data, list):
        return data
    kind, content = data
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](decode(each, object_of) for each in content)
    if kind == "dict":
        return {decode(key, object_of): decode(value, object_of) for key, value in content}
    if kind in _EXACT_NUMBERS:
        return getattr(__import__(_EXACT_NUMBERS[kind]), kind)(content)
    makers: dict[str, Callable[[], Any]] = {
        "int": lambda: int(content, 16),
        "bytes": lambda: bytes.fromhex(content),
        "complex": lambda: complex(*content),
        "range": lambda: range(*content),
        "object": lambda: object_of(content),
    }
    return makers[kind]()
