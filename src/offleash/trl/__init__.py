"""TRL's `GRPOConfig` and `GRPOTrainer`, as a front on `offleash.train`. It needs no TRL."""

from offleash.trl.config import GRPOConfig
from offleash.trl.trainer import GRPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer"]
