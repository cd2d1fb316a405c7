"""Loading a user's Python from a file, calling or awaiting it, and reporting where it failed."""

import asyncio
import importlib
import inspect
import math
import re
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from threading import Event, Thread
from typing import Any

from offleash.errors import OffleashError
from offleash.user_code.modules import run_file
from offleash.user_code.time_limit import timed

_PACKAGE, _IMPORTLIB = f"{Path(__file__).parents[1]}/", str(Path(importlib.__file__).parent)


def is_function(choice: object) -> bool:
    """Return whether a setting's value names a function, in the form `FILE.py:NAME`."""
    return bool(re.search(r"\.py:\w+$", str(choice)))


def load(location: str) -> Callable[..., Any]:
    file, _, name = location.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not path.is_file() or path.suffix != ".py":
        raise OffleashError(f"{location} names no Python file. Give a function as FILE.py:FUNCTION.")
    with running(f"Loading {file}", "Fix the file."):
        module = run_file(path)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        defined = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        raise OffleashError(f"{file} has no function {name!r}. It has: {', '.join(defined) or 'none'}.")
    return function


@contextmanager
def running(name: str, remedy: str | None = None) -> Iterator[None]:
    """Run user code in this block under the time limit, and turn its `sys.exit` into an error.

    With a `remedy`, any exception becomes an error that ends with it.
    """
    with timed(name):
        try:
            yield
        except SystemExit as error:
            raise OffleashError(
                f"{name} tried to end the program, with {describe(error)}. Have it return instead."
            ) from error
        except Exception as error:
            if remedy is None:
                raise
            raise OffleashError(f"{name} raised {describe(error)}. {remedy}") from error


def describe(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if not frame.filename.startswith((_PACKAGE, "<frozen", _IMPORTLIB))]
    # The user's own line says more than that of a library which it called.
    outside = [frame for frame in outside if "site-packages" not in frame.filename] or outside
    place = f" ({Path(outside[-1].filename).name}, line {outside[-1].lineno})" if outside else ""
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
    """Passes only the keyword arguments that the function accepts."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return function(**{name: value for name, value in offered.items() if takes_any or name in parameters})


def awaited(result: Any) -> Any:
    """Return the result, after awaiting it if it is awaitable.

    All coroutines share one event loop on a background thread, because a notebook's own loop is already
    running, and an async client stays bound to the first loop that it used.
    """

    async def wait(awaitable: Awaitable[Any]) -> Any:
        return await awaitable

    if not inspect.isawaitable(result):
        return result
    loop = _loop()
    future = asyncio.run_coroutine_threadsafe(wait(result), loop)
    try:
        return future.result()
    finally:
        if future.cancel():
            responded = Event()
            loop.call_soon_threadsafe(responded.set)
            if not responded.wait(0.5):
                _loop.cache_clear()  # The coroutine blocks this loop, so later ones need another.


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            # These two exceptions stop the loop before they reach the waiting caller, so it must restart.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    Thread(target=run, daemon=True).start()
    return loop


def read_score(given: Any) -> tuple[float | None, Mapping[str, Any]]:
    """Return the score and the other fields of a reward function's result.

    The result may be a finite number, None, NaN (read as None), or a dictionary with `score`. Anything else
    raises ValueError.
    """
    fields = given if isinstance(given, Mapping) else {"score": given}
    try:
        score = math.nan if fields["score"] is None else float(fields["score"])
    except (KeyError, TypeError, OverflowError) as error:
        raise ValueError from error
    if math.isinf(score):
        raise ValueError
    return None if math.isnan(score) else score, fields
