"""Each setting is defined once. Flags, TOML keys, keyword arguments and help all derive from these classes."""

from offleash.settings.base import (
    DEFAULT,
    GIVEN,
    RECIPE,
    TASK,
    Layer,
    Resolved,
    Settings,
    Several,
    SomeSettings,
    flag,
    is_address,
    with_underscores,
)
from offleash.settings.commands import (
    EvalSet,
    EvalSettings,
    HeldOutSettings,
    OptimiserSettings,
    SelectionSettings,
    TrainSettings,
)
from offleash.settings.machines import ModelSettings, ScaleSettings, ServerSettings
from offleash.settings.problems import EnvironmentSettings, ProblemSettings, PromptSettings
from offleash.settings.recipes import (
    ClipSettings,
    FineTuningSettings,
    MarkerSettings,
    OverthinkingSettings,
    RecipeSettings,
    UpperClipSettings,
)
from offleash.settings.resolving import layer, read_settings, read_toml, resolve, values_of
from offleash.settings.sources import DataSource, Mixture
from offleash.settings.stored import as_flags, as_json, plain_defaults, with_later_settings
from offleash.settings.tracing import PlantSettings, RankingSettings, TraceSettings

__all__ = [
    "DEFAULT",
    "GIVEN",
    "RECIPE",
    "TASK",
    "ClipSettings",
    "DataSource",
    "EnvironmentSettings",
    "EvalSet",
    "EvalSettings",
    "FineTuningSettings",
    "HeldOutSettings",
    "Layer",
    "MarkerSettings",
    "Mixture",
    "ModelSettings",
    "OptimiserSettings",
    "OverthinkingSettings",
    "PlantSettings",
    "ProblemSettings",
    "PromptSettings",
    "RankingSettings",
    "RecipeSettings",
    "Resolved",
    "ScaleSettings",
    "SelectionSettings",
    "ServerSettings",
    "Settings",
    "Several",
    "SomeSettings",
    "TraceSettings",
    "TrainSettings",
    "UpperClipSettings",
    "as_flags",
    "as_json",
    "flag",
    "is_address",
    "layer",
    "plain_defaults",
    "read_settings",
    "read_toml",
    "resolve",
    "values_of",
    "with_later_settings",
    "with_underscores",
]
