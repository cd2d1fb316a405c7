"""Bringing what an earlier release stored up to today's format. No other file knows an old key.

To change the format, raise `FORMAT_VERSION`, and add a function from the former version to `_MIGRATIONS`. If you
change a method's algorithm instead, add a row to `run/changes.py`.
"""

from collections.abc import Callable, Mapping
from typing import Any

from offleash.records.config import FORMAT_VERSION
from offleash.settings import GIVEN, TASK, as_json
from offleash.settings.redaction import redacted_setting

Stored = dict[str, Any]
EndedAt = Callable[[int], bool]
"""Tells from a run's logs whether it finished at that step."""

_RECIPE_DEFAULTS_IN_1: list[tuple[set[str], dict[str, float]]] = [
    ({"grpo"}, {"kl": 0.04}),
    ({"grpo", "dr-grpo", "dapo-loss", "maxrl", "varl"}, {"clip_low": 0.2, "clip_high": 0.2}),
    ({"dapo", "expdis", "expdis-dapo"}, {"clip_low": 0.2, "clip_high": 0.28}),
    ({"gspo", "swift"}, {"clip_low": 3e-4, "clip_high": 4e-4}),
    ({"cispo"}, {"clip_high": 4.0}),
    ({"opd", "opsd"}, {"distill_weight": 1.0}),
    ({"jolt", "jolt-plus"}, {"distill_weight": 0.1}),
]
_ROUNDING = "bfloat16 rounding 1"


def _from_1(config: Stored, ended_at: EndedAt) -> Stored:
    """Version 1 has two forms. The earlier lacks `model_step` and all that is given a default here."""
    settings = _settings_from_1(config["settings"])
    # It does not say what the user gave. Whatever counts as given must be the same on resuming, and the rest is kept.
    origins = {name: GIVEN for name, value in config["settings"].items() if value is not None}
    origins |= dict.fromkeys(config.get("task_defaults", ()), TASK)

    changes = config.get("changes", [])
    if config.pop("bfloat16_rounding", None) or (settings["precision"], config["device"]) != (
        "bfloat16",
        "cpu",
    ):
        changes.append(_ROUNDING)
    if "model_step" not in config and ended_at(settings["steps"]):
        config["model_step"] = settings["steps"]
    config["reference_step"] = config.pop("anchor")
    config["files"] = {"demonstrations": config.pop("demonstrations", None)}
    return config | {
        "settings": settings,
        "origins": origins,
        "rules": config.get("rules", {}),
        "changes": changes,
    }


def _settings_from_1(stored: Mapping[str, Any]) -> Stored:
    """Version 1 may hold an API key, and has null where a recipe applied a default of its own."""
    settings: Stored = as_json(stored) | {"torch_compile": False}
    if settings.get("warmup_ratio") is not None:
        settings["warmup_steps"] = 0  # It has the task's, which was not used.
    if {settings.get("recipe"), settings.get("student_recipe")} & {"opsd", "jolt-plus"}:
        settings["sign_from_reward"] = False
    for recipes, defaults in _RECIPE_DEFAULTS_IN_1:
        if settings.get("recipe") in recipes and not settings.get("student_recipe"):
            settings |= {name: value for name, value in defaults.items() if settings.get(name) is None}
    return settings


_MIGRATIONS: dict[int, Callable[[Stored, EndedAt], Stored]] = {1: _from_1}


def run_config(config: Stored, ended_at: EndedAt) -> Stored:
    for version in range(config["format_version"], FORMAT_VERSION):
        config = _MIGRATIONS[version](config, ended_at) | {"format_version": version + 1}
    config.pop("task_defaults", None)  # It is derived from `origins`.
    return config


def study_record(record: Stored) -> Stored:
    """Version 1 of `study.json` may hold an API key."""
    return record | {"variants": as_json(record.get("variants", {}))}


def beginning_in_outcome(stored: Stored | None) -> Stored:
    """Return how a study's run began. An outcome of version 1 may not say: `math` was then every default."""
    if stored and "origins" in stored:
        return stored
    stored = stored or {"settings": {}, "changes": []}
    return {
        "settings": _settings_from_1(stored["settings"]),
        "origins": {},
        "changes": [*stored["changes"], _ROUNDING],
        "verifiers": stored.get("verifiers", [(None, "math")]),
    }


def sample(row: Stored, on_a_cpu: bool) -> Stored:
    """A sample of version 1 may hold a judge's key, and may lack its precision. On a CPU that was float32."""
    precision = row.get("precision", "float32" if on_a_cpu else None)
    return row | {"precision": precision, "judge": redacted_setting("judge", row.get("judge"))}
