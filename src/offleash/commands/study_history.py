"""Going on with a study after an upgrade: it keeps the defaults that it began with, and never mixes algorithms."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from offleash.commands import study_jobs
from offleash.errors import OffleashError
from offleash.plan.checks import used_settings
from offleash.plan.recipes import find_recipes
from offleash.plan.task_defaults import task_defaults
from offleash.settings import EvalSettings, HeldOutSettings, stored_defaults
from offleash.studies.design import Design, Variant
from offleash.studies.folder import StudyFolder

_SHARED_BY_ARMS = {*EvalSettings.model_fields, *HeldOutSettings.model_fields}


def check_changes(design: Design, variants: Sequence[Variant], folder: StudyFolder) -> None:
    """Refuse a study that would compare runs from before a change to a method with runs from after it."""
    origins = {each.name: [folder.origin(each, seed) for seed in design.seeds] for each in variants}
    if not any(any(of_variant) for of_variant in origins.values()):
        return
    before: dict[str, str] = {}
    after: set[str] = set()
    for variant in variants:
        steps = design.budget.steps_of(variant) or folder.steps.get(variant.name)
        for key, sentence in study_jobs.changes(variant, steps).items():
            for seed, origin in zip(design.seeds, origins[variant.name], strict=True):
                if origin is None or key in origin.changes:
                    after.add(key)
                else:
                    before.setdefault(
                        key, f"{variant.name}, seed {seed}, began before its method changed. {sentence}"
                    )
    if mixed := [fault for key, fault in before.items() if key in after]:
        raise OffleashError(
            f"In {folder.path}, {mixed[0]} Newer runs could not be compared with it. "
            "Finish the study with the Offleash that began it, or give another --out."
        )


def with_stored_defaults(design: Design, variants: Sequence[Variant], folder: StudyFolder) -> list[Variant]:
    """Return each variant with the defaults that its earlier runs had, where those may have changed since.

    A new arm takes from its model's other runs those defaults that are neither a method's nor tuned for one.
    """
    stored: dict[str, dict[str, Any]] = {}
    shared: dict[str, dict[str, Any]] = {}
    for variant in variants:
        origins = (folder.origin(variant, seed) for seed in design.seeds)
        earlier = next((each.settings for each in origins if each and each.settings), {})
        settings = study_jobs.settings_of(variant)
        stored[variant.name] = task_defaults(settings, earlier) | stored_defaults(settings, earlier)
        shared[variant.name] = {
            name: value for name, value in stored[variant.name].items() if name in _SHARED_BY_ARMS
        }

    def verifiers_of(variant: Variant) -> dict[str | None, str]:
        origins = (folder.origin(each, seed) for each in (variant, *variants) for seed in design.seeds)
        return next((dict(each.verifiers) for each in origins if each), {})

    def as_begun(variant: Variant) -> Variant:
        variant = replace(variant, verifiers=verifiers_of(variant))
        alike = [each for each in variants if each.options.get("model") == variant.options.get("model")]
        kept = {name: value for each in alike for name, value in shared[each.name].items()}
        kept |= stored[variant.name]
        if not kept:
            return variant
        settings = study_jobs.settings_of(variant)
        used = used_settings(settings, find_recipes(settings).values()) - settings.model_fields_set
        return replace(variant, options=variant.options | {name: kept[name] for name in used & kept.keys()})

    return list(map(as_begun, variants))
