"""Running a function through `torch.compile`, which may compile only during a trial at the start of a run.

A later call that fits none of the trial's graphs runs eagerly. So no step waits for the compiler, and a resumed run
has the very kernels that it began with. torch keeps them on disk, in `TORCHINDUCTOR_CACHE_DIR`.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor

_in_trial = ContextVar("in_trial", default=False)

DynamicDimensions = Iterable[tuple[Tensor, dict[int, int]]]
"""The dimensions whose size changes from call to call, each with a usual size that the compiler lays its loops out for.

Sizes that may differ need usual sizes that differ, or the compiler may take them for one.
"""
USUAL_ROWS = 32


@contextmanager
def compiling() -> Iterator[None]:
    """Let `run_compiled` compile inside the block. Its graphs serve sizes of 1 where torch allows."""
    from torch.fx.experimental import _config as shapes

    token = _in_trial.set(True)
    try:
        with shapes.patch(backed_size_oblivious=True), warnings.catch_warnings(action="ignore"):  # type: ignore[attr-defined]
            yield
    finally:
        _in_trial.reset(token)


def run_compiled(function: Callable[..., Tensor], *arguments: Any, dynamic: DynamicDimensions) -> Tensor:
    mark_dynamic(dynamic)
    with torch.compiler.set_stance("default" if _in_trial.get() else "eager_on_recompile"):
        # Rounding as eager code does keeps an update's log-probabilities near those that were scored without it.
        return _compiled(function, rounds_as_eager=torch.is_grad_enabled())(*arguments)


def mark_dynamic(dynamic: DynamicDimensions) -> None:
    for tensor, sizes in dynamic if _in_trial.get() else ():
        for dimension, usual in sizes.items():
            torch._dynamo.mark_dynamic(tensor, dimension, hint_override=usual)


@cache
def _compiled(function: Callable[..., Tensor], rounds_as_eager: bool) -> Callable[..., Tensor]:
    options: dict[str, Any] = {"emulate_precision_casts": rounds_as_eager, "size_asserts": False}
    return torch.compile(function, dynamic=False, options=options)
