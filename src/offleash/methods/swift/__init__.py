"""Swift (UkisAI) finds the tokens that overthinking shares, fine-tunes against them, and wins accuracy back.

recipe.py        builds the stages: sampling, fine-tuning and recovery.
flags.py         marks the tokens that overthink, and unlikelihood.py is the loss against their markers.
penalty.py       is the reward of the recovery, which any recipe can add as `--reward overthinking`.

The detectors and the mining of markers are in `overthinking_audit/`, since the audit uses them too.
"""

from offleash.methods.base import Method, NamedReward, Recipe
from offleash.methods.gspo import SEQUENCE_CLIP
from offleash.methods.swift.penalty import Overthinking, penalty_summary
from offleash.methods.swift.recipe import swift
from offleash.methods.swift.settings import SwiftSettings
from offleash.methods.swift.unlikelihood import Unlikelihood
from offleash.settings import OverthinkingSettings

METHOD = Method(
    recipes=[
        Recipe(
            "swift",
            "Trains overthinking out, then recovers accuracy.",
            SwiftSettings,
            swift,
            defaults=SEQUENCE_CLIP,
            divides_steps=True,
        )
    ],
    rewards=[
        NamedReward(
            "overthinking",
            "Lowers a correct answer's reward for needless checks.",
            OverthinkingSettings,
            Overthinking.of,
        )
    ],
    losses=[Unlikelihood],
    metrics=["marker_probability"],
    summaries=[penalty_summary],
)
