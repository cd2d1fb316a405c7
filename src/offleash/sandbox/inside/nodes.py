"""The nodes of linked lists and trees are copied between the tests and the solution, with their links.

Each side makes its copies from its own class of that name, so that no method passes between the processes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from .values import decode, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class NodeTable:
    """Numbers the nodes of one request and its reply. It is flat, so a list may be long or cyclic."""

    def __init__(
        self, classes: Mapping[str, Any], number_of: Callable[[Any], Any], object_of: Callable[[Any], Any]
    ) -> None:
        self.classes, self._number_of_other, self._other_object_of = classes, number_of, object_of
        self._nodes: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}

    def number_of(self, value: Any) -> Any:
        name = type(value).__name__
        if name not in self.classes:
            return self._number_of_other(value)
        if id(value) not in self._numbers:
            self._add(len(self._nodes), value)
        return [name, self._numbers[id(value)]]

    def object_of(self, reference: Any) -> Any:
        if not isinstance(reference, list):
            return self._other_object_of(reference)
        name, number = reference
        if number not in self._nodes:
            self._add(number, object.__new__(self.classes[name]))
        return self._nodes[number]

    def states(self) -> list[Any]:
        """Encode the attributes of every node, including the nodes that are found along the way."""
        states: list[Any] = []
        while len(states) < len(self._nodes):
            node = self._nodes[len(states)]
            names = getattr(node, "__slots__", None) or vars(node)
            attributes = {name: getattr(node, name) for name in names if hasattr(node, name)}
            states.append([self.number_of(node), encode(attributes, self.number_of)])
        return states

    def restore(self, states: list[Any]) -> None:
        for reference, attributes in states:
            node = self.object_of(reference)
            for name, value in decode(attributes, self.object_of).items():
                # An attribute must not replace a method that a test relies on.
                if not name.startswith("__") and not callable(getattr(type(node), name, None)):
                    object.__setattr__(node, name, value)

    def _add(self, number: int, node: Any) -> None:
        self._nodes[number], self._numbers[id(node)] = node, number
