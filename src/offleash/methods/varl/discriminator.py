"""Scaling a correct answer's reward by the probability that a human wrote it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from offleash.errors import OffleashError
from offleash.methods.varl.settings import DiscriminatorSettings
from offleash.training.setup import Setup

if TYPE_CHECKING:
    from offleash.engine.learner import Learner
    from offleash.methods.varl.learning import DiscriminatorInputs, LearningDiscriminator


@dataclass(eq=False)
class Discriminator:
    """One discriminator serves all stages of a run, and keeps learning through them."""

    settings: DiscriminatorSettings
    weight: float = 1.0
    inputs: DiscriminatorInputs | None = None
    name: str = "discriminator"
    holds_policy_back: bool = False
    """The policy waits until the discriminator has warmed up, as in VARL itself."""
    lasts = True

    def __post_init__(self) -> None:
        if not (self.settings.discriminator_adds or 0 <= self.weight <= 1):
            raise OffleashError(
                f"The discriminator scales a reward, so its weight cannot be {self.weight:g}. Give 0 to 1."
            )

    @property
    def factor(self) -> str | None:
        if self.settings.discriminator_adds:
            return None
        return self.name if self.weight == 1 else f"({1 - self.weight:g} + {self.weight:g} × {self.name})"

    def prepare(self, setup: Setup) -> None:
        from offleash.methods.varl.preparation import find_materials  # It imports torch.

        self.inputs = find_materials(self.settings, setup)

    def start(self, learner: Learner, seed: int) -> LearningDiscriminator:
        from offleash.methods.varl.learning import LearningDiscriminator  # It imports torch.

        assert self.inputs
        return LearningDiscriminator(self, self.inputs, self.inputs.classifier(learner.policy.device), seed)
