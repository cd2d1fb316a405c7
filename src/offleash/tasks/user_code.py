"""Users' own Python: loading it from a file, awaiting it, and saying where it failed."""

import asyncio
import importlib.util
import inspect
import math
import re
import sys
import traceback
from collections.abc import Awaitable, Callable, Mapping
from functools import cache
from pathlib import Path
from threading import Thread
from typing import Any

from offleash.errors import OffleashError
from offleash.records.seeds import digest

_PACKAGE = str(Path(__file__).parent)


def is_function(choice: object) -> bool:
    """Whether text that might be something else names one."""
    return bool(re.search(r"\.py:\w+$", str(choice)))


def load(location: str) -> Callable[..., Any]:
    """The function or class at `FILE.py:NAME`."""
    file, _, name = location.rpartition(":")
    path = Path(file).expanduser().resolve()
    module_name = f"offleash_user_{digest(str(path))}"
    specification = importlib.util.spec_from_file_location(module_name, path)
    if not path.is_file() or not specification or not specification.loader:
        raise OffleashError(f"{location} names no Python file. Give a function as FILE.py:FUNCTION.")
    module = sys.modules[module_name] = importlib.util.module_from_spec(specification)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # It may import the files beside it.
    try:
        specification.loader.exec_module(module)
    except Exception as error:
        raise OffleashError(f"Loading {file} raised {describe(error)}. Fix the file.") from error
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        defined = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module_name
        ]
        raise OffleashError(f"{file} has no function {name!r}. It has: {', '.join(defined) or 'none'}.")
    return function


def describe(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    outside = not frame.filename.startswith((_PACKAGE, "<frozen"))
    place = f" ({Path(frame.filename).name}, line {frame.lineno})" if outside else ""
    return f"{type(error).__name__}: {error}{place}"


def name_of(function: Callable[..., Any]) -> str:
    unwrapped = getattr(function, "func", function)
    return getattr(unwrapped, "__name__", type(unwrapped).__name__)


def source_of(code: Any) -> str | None:
    try:
        return inspect.getsource(getattr(code, "func", code))
    except (OSError, TypeError):
        return None


def call_with(function: Callable[..., Any], offered: Mapping[str, Any]) -> Any:
    """With those of the keyword arguments that it takes."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return function(**{name: value for name, value in offered.items() if takes_any or name in parameters})


def awaited(result: Any) -> Any:
    """On one loop in a thread: a notebook's loop is busy, and clients stay bound to their first."""

    async def wait(awaitable: Awaitable[Any]) -> Any:
        return await awaitable

    return (
        asyncio.run_coroutine_threadsafe(wait(result), _loop()).result()
        if inspect.isawaitable(result)
        else result
    )


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, daemon=True).start()
    return loop


def read_score(given: Any) -> tuple[float | None, Mapping[str, Any]]:
    """Of a finite number, None, NaN or a dictionary with `score`: the score and the fields. Else a ValueError."""
    fields = given if isinstance(given, Mapping) else {"score": given}
    try:
        score = math.nan if fields["score"] is None else float(fields["score"])
    except (KeyError, TypeError, OverflowError) as error:
        raise ValueError from error
    if math.isinf(score):
        raise ValueError
    return None if math.isnan(score) else score, fields
