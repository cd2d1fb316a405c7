"""Digesting a user's function or class, so that an edit to it, or to anything it uses, shows."""

import re
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from offleash.records.seeds import digest
from offleash.user_code.modules import is_loaded_from_file

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_MAX_DEPTH = 30


def fingerprint_of(code: Any) -> str:
    """Digest the compiled code, so that comments, line numbers and the file's location do not count."""
    return digest(list(_parts(code, with_data=True, seen={})))


def _parts(value: Any, with_data: bool, seen: dict[int, Any], depth: int = 0) -> Iterator[object]:
    """Yield what identifies the value.

    A list, set or dict may be state that changes during a run, so its items count only if `with_data` is set.
    """
    if isinstance(value, _PLAIN):
        yield repr(value)
    elif isinstance(value, re.Pattern):
        yield repr(value.pattern), value.flags
    elif id(value) not in seen and depth < _MAX_DEPTH:
        seen[id(value)] = value
        for inner, inner_with_data in _contents(value, with_data):
            yield from _parts(inner, inner_with_data, seen, depth + 1)


def _contents(value: Any, with_data: bool) -> Iterator[tuple[Any, bool]]:
    if isinstance(value, tuple) or (with_data and isinstance(value, list)):
        yield from ((item, with_data) for item in value)
    elif isinstance(value, frozenset) or (with_data and isinstance(value, set)):
        yield tuple(sorted(repr(item) for item in value if isinstance(item, _PLAIN))), False
    elif isinstance(value, Mapping):
        yield from ((item, True) for item in (value.items() if with_data else ()))
    elif isinstance(value, partial):
        yield (value.func, value.args, tuple(sorted(value.keywords.items()))), True
    elif isinstance(value, MethodType):
        yield (value.__func__, value.__self__), False
    elif isinstance(value, staticmethod | classmethod | property):
        yield getattr(value, "__func__", None) or getattr(value, "fget", None), False
    elif isinstance(value, CodeType):
        yield (value.co_code, value.co_names, value.co_consts), False
    elif isinstance(value, FunctionType | type) and _is_installed(value.__module__):
        yield (value.__qualname__, getattr(value, "__wrapped__", None)), False
        yield _closure(value), False
    elif isinstance(value, FunctionType):
        yield from _function_contents(value)
    elif isinstance(value, type):
        yield from (
            (each, True) for name, each in vars(value).items() if callable(each) or not name.startswith("__")
        )
        yield value.__bases__, False
    elif not isinstance(value, ModuleType | list | set):
        attributes = {} if _is_installed(type(value).__module__) else getattr(value, "__dict__", {})
        yield (type(value), getattr(value, "__wrapped__", None), *attributes.items()), False


def _function_contents(function: FunctionType) -> Iterator[tuple[Any, bool]]:
    yield (function.__code__, function.__defaults__, function.__kwdefaults__), True
    yield _closure(function), False
    names = sorted(_names_in(function.__code__))
    is_from_file = is_loaded_from_file(function.__module__)
    # The loop appends to this list, since `helper.score` is looked up in the module that `helper` names.
    namespaces = [function.__globals__]
    for namespace in namespaces:
        for name in names:
            used = namespace.get(name)
            if not isinstance(used, ModuleType):
                yield used, is_from_file or name.isupper()
            elif not _is_installed(used.__name__) and not any(vars(used) is each for each in namespaces):
                namespaces.append(vars(used))
    # A module that the function imports when it is called has no name among its globals.
    folder = Path(function.__code__.co_filename).parent
    for name in names:
        if name not in function.__globals__ and (file := folder / f"{name}.py").is_file():
            yield file.read_bytes(), False


def _closure(function: Any) -> tuple[Any, ...]:
    cells = getattr(function, "__closure__", None) or ()
    return tuple(cell.cell_contents for cell in cells if "empty" not in repr(cell))


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _is_installed(module: str | None) -> bool:
    """Return whether the module is Python's, ours or a library's, whose code is not the user's to edit."""
    package = (module or "").partition(".")[0]
    if package in sys.stdlib_module_names or package == "offleash":
        return True
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return "site-packages" in file or "dist-packages" in file
