"""VARL (arXiv 2607.01181) pays a correct answer by how human a discriminator finds it, so that hacks earn little.

recipe.py         builds the stage.
discriminator.py  is the reward, which any recipe can add as `--reward discriminator`.
preparation.py    finds its model and its demonstrations, and features.py decides what it sees of a reply.
learning.py       scores rollouts and trains classifier.py on earlier outputs, which encoder.py reads.
report.py         shows the discriminator in the report.
"""

from offleash.methods.base import Method, NamedReward, Recipe
from offleash.methods.varl.discriminator import Discriminator
from offleash.methods.varl.recipe import varl
from offleash.methods.varl.report import discriminator_section, discriminator_summary, length_warning
from offleash.methods.varl.settings import DiscriminatorSettings, VarlSettings
from offleash.reports.terminal import ProgressColumn

METHOD = Method(
    recipes=[
        Recipe(
            "varl",
            "GRPO with a discriminator against reward hacking.",
            VarlSettings,
            varl,
            defaults={"clip_low": 0.2, "clip_high": 0.2},
        )
    ],
    rewards=[
        NamedReward(
            "discriminator",
            "Scales a correct answer's reward by how human it looks.",
            DiscriminatorSettings,
            Discriminator,
        )
    ],
    metrics=[f"discriminator/{name}" for name in ("accuracy", "length_accuracy", "loss", "updates")],
    progress=[ProgressColumn("discriminator", "discriminator/accuracy", "4.0%")],
    sections=[discriminator_section],
    warnings=[length_warning],
    summaries=[discriminator_summary],
)
