"""ExpDis (arXiv 2610.10536) trains explorers on a novelty bonus, and distils what they find into a student.

recipe.py    builds each round's stages: the explorers, the filter with fine-tuning, and the student's RL.
             It divides the steps and the novelty weight among the rounds.
             The filter's rules are in `methods/filtering.py`, since Swift uses them too.
baseline.py  is the RL step of both, and by itself the paper's baseline.
novelty.py   is the reward, which any recipe can add as `--reward novelty`. bonuses.py computes it, and
             length_trend.py keeps it from paying for length.
report.py    shows the rounds and the novelty in the report.
"""

from functools import partial

from offleash.methods.base import Method, NamedReward, Recipe
from offleash.methods.expdis.baseline import expdis_dapo
from offleash.methods.expdis.novelty import novelty
from offleash.methods.expdis.recipe import expdis
from offleash.methods.expdis.report import (
    CORRELATION,
    RAW_CORRELATION,
    novelty_section,
    novelty_summary,
    rounds_section,
)
from offleash.methods.expdis.settings import ExpDisSettings
from offleash.settings import ClipSettings, Settings

_SHARED = {"clip_low": 0.2, "clip_high": 0.28, "adam_beta2": 0.95}

METHOD = Method(
    recipes=[
        Recipe(
            "expdis",
            "Explorers seek novelty; a student learns from them.",
            ExpDisSettings,
            expdis,
            defaults=_SHARED | {"finetune_batch": 1},
            nested=("student_recipe",),
            divides_steps=True,
        ),
        Recipe(
            "expdis-dapo",
            "The variant of dapo that is the ExpDis paper's baseline.",
            ClipSettings,
            expdis_dapo,
            defaults=_SHARED | {"lr": 5e-6},
        ),
    ],
    rewards=[
        NamedReward(
            "novelty",
            "Pays for new correct answers. Also novelty:knn, :elliptical.",
            Settings,
            partial(novelty, "rnd"),
        ),
        *(
            NamedReward(f"novelty:{kind}", "", Settings, partial(novelty, kind))
            for kind in ("rnd", "knn", "elliptical")
        ),
    ],
    metrics=[CORRELATION, RAW_CORRELATION],
    sections=[rounds_section, novelty_section],
    summaries=[novelty_summary],
)
