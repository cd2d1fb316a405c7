"""Every setting, defined once. Flags, TOML keys, keyword arguments and help all derive from these classes."""

from offleash.settings.base import Settings, Several, SomeSettings, flag, is_address, with_underscores
from offleash.settings.commands import (
    EvalSet,
    EvalSettings,
    HeldOutSettings,
    OptimiserSettings,
    TrainSettings,
)
from offleash.settings.machines import ModelSettings, ScaleSettings, ServerSettings
from offleash.settings.methods import (
    DiscriminatorSettings,
    ExpDisSettings,
    FineTuningSettings,
    MarkerSettings,
    OverthinkingSettings,
    SwiftSettings,
    TeacherSettings,
)
from offleash.settings.problems import EnvironmentSettings, ProblemSettings, PromptSettings
from offleash.settings.resolving import as_json, read_toml, resolve
from offleash.settings.tracing import PlantSettings, RankingSettings, TraceSettings

__all__ = [
    "DiscriminatorSettings",
    "EnvironmentSettings",
    "EvalSet",
    "EvalSettings",
    "ExpDisSettings",
    "FineTuningSettings",
    "HeldOutSettings",
    "MarkerSettings",
    "ModelSettings",
    "OptimiserSettings",
    "OverthinkingSettings",
    "PlantSettings",
    "ProblemSettings",
    "PromptSettings",
    "RankingSettings",
    "ScaleSettings",
    "ServerSettings",
    "Settings",
    "Several",
    "SomeSettings",
    "SwiftSettings",
    "TeacherSettings",
    "TraceSettings",
    "TrainSettings",
    "as_json",
    "flag",
    "is_address",
    "read_toml",
    "resolve",
    "with_underscores",
]
