"""Train language models with verifiable rewards, and see what the training really did."""

import gc
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from offleash.errors import OffleashError, StopTraining
from offleash.processes import is_own_process

__version__ = "0.1.0"
__all__ = [
    "OffleashError",
    "StopTraining",
    "audit",
    "chat",
    "demo",
    "evaluate",
    "export",
    "grade",
    "overthinking",
    "overthinking_reward",
    "plant",
    "report",
    "study",
    "trace",
    "train",
]

if TYPE_CHECKING:
    from offleash.commands.audit import audit
    from offleash.commands.chat import chat
    from offleash.commands.demo import demo
    from offleash.commands.evaluate import evaluate
    from offleash.commands.export import export
    from offleash.commands.grade import grade
    from offleash.commands.overthinking import overthinking
    from offleash.commands.overthinking_reward import overthinking_reward
    from offleash.commands.plant import plant
    from offleash.commands.report import report
    from offleash.commands.study import study
    from offleash.commands.trace import trace
    from offleash.commands.train import train
else:

    def __getattr__(name: str) -> object:
        """Each function loads on first use, so that those which need no torch do not wait for it."""
        if name not in __all__:
            raise AttributeError(f"module 'offleash' has no attribute {name!r}")
        module, collecting = f"offleash.commands.{name}", gc.isenabled()
        is_new = module not in sys.modules
        gc.disable()  # It would search torch's objects again and again as they are made.
        try:
            return getattr(import_module(module), name)
        finally:
            if is_new and is_own_process():
                gc.freeze()  # They last until the end, so no later collection need search them, nor the one at exit.
            if collecting:
                gc.enable()

    def __dir__() -> list[str]:
        return __all__
