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

# The compiler lays out its loops for this size, whatever the trial's.
_USUAL_SIZE = 32
# Rounding as eager code does keeps the update's log-probabilities near those that were scored without it.
OPTIONS: dict[str, Any] = {"emulate_precision_casts": True, "size_asserts": False}
_in_trial = ContextVar("in_trial", default=False)

DynamicDimensions = Iterable[tuple[Tensor, tuple[int, ...]]]


@contextmanager
def compiling() -> Iterator[None]:
    """Let `run_compiled` compile inside the block. Its graphs also serve sizes of 1."""
    from torch.fx.experimental import _config as shapes

    token = _in_trial.set(True)
    try:
        with shapes.patch(backed_size_oblivious=True), warnings.catch_warnings(action="ignore"):  # type: ignore[attr-defined]
            yield
    finally:
        _in_trial.reset(token)


def run_compiled(function: Callable[..., Tensor], *arguments: Any, dynamic: DynamicDimensions) -> Tensor:
    """`dynamic` names the dimensions whose size changes from call to call. It is read only during the trial."""
    if not _in_trial.get():
        with torch.compiler.set_stance("eager_on_recompile"):
            return _compiled(function)(*arguments)
    for tensor, dimensions in dynamic:
        for dimension in dimensions:
            torch._dynamo.mark_dynamic(tensor, dimension, hint_override=_USUAL_SIZE)
    return _compiled(function)(*arguments)


@cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, dynamic=False, options=OPTIONS)
