"""The settings of `offleash train swift`."""

from typing import Annotated, Literal

from offleash.settings import ClipSettings, FineTuningSettings, OverthinkingSettings
from offleash.settings.base import Name, about


class SwiftSettings(ClipSettings, FineTuningSettings, OverthinkingSettings):
    sampling_share: float = about(
        "The share of the steps, fine-tuning apart, that sample the starting "
        "model. The rest recover accuracy.",
        0.25,
        gt=0,
        le=1,
    )
    unlikelihood: float = about("Weight of the loss on markers where a flagged span starts.", 1.0, ge=0)
    recovery: Annotated[Literal["gspo", "opd"], Name] = about(
        "How accuracy is won back: gspo, or opd, which distils the starting model.", "gspo"
    )
    recovery_penalty: float = about(
        "The largest share of a correct answer's reward that overthinking can cost in recovery.",
        0.5,
        ge=0,
        le=1,
    )
